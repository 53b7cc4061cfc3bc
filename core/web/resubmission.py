"""A form that is sent twice, by a double click or a reload, acts once.

Django masks the CSRF token anew for each page that it renders. The same mask with the same values at
the same address is therefore the same submission, and no form needs a field of its own.
"""

from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils.cache import add_never_cache_headers
from django.utils.deprecation import MiddlewareMixin

from core.errors import Conflict
from core.services.idempotency import Answer, digest, once
from core.web.access import View, previous_page

# Previews change nothing, and the others change the session, which a stored answer would not.
UNGUARDED = {"job-preview", "sign-in", "demo-sign-in", "sign-out", "password-reset-confirm"}
# A page that answers a form may show a new token, which must neither turn up hours later nor stay stored.
PAGE_SHOWN_AGAIN_FOR = timedelta(minutes=2)
ALREADY_SENT = "This form had already been sent, so nothing was done a second time."


class ResubmissionMiddleware(MiddlewareMixin):
    """It calls the view itself, so it comes after all other middleware that has `process_view`."""

    def process_view(self, request: HttpRequest, view: View, args: Any, kwargs: Any) -> HttpResponse | None:
        if not _is_guarded(request, view):
            return None
        outcome: HttpResponse | Exception | None = None

        def act() -> Answer:
            nonlocal outcome
            earlier = len(_pending_messages(request))
            try:
                outcome = view(request, *args, **kwargs)
            except (Http404, PermissionDenied, Conflict) as refusal:
                outcome = refusal
                return Answer(400, None, is_kept=False)
            return _answer_to_store(outcome, _pending_messages(request)[earlier:])

        key = digest(request.user.pk, request.get_full_path(), request.POST, request.FILES)
        try:
            answer = once(key, key, act)
        except Conflict as conflict:
            messages.error(request, str(conflict))
            return HttpResponseRedirect(previous_page(request))
        if isinstance(outcome, Exception):
            raise outcome
        return _answer_again(request, answer.content or {}) if answer.is_repeat else outcome


def _is_guarded(request: HttpRequest, view: View) -> bool:
    is_api = getattr(view, "csrf_exempt", False)
    if request.method != "POST" or is_api or request.resolver_match is None:
        return False
    is_masked = len(request.POST.get("csrfmiddlewaretoken", "")) == CSRF_TOKEN_LENGTH
    return is_masked and request.resolver_match.url_name not in UNGUARDED


def _answer_to_store(response: HttpResponse, new_messages: list[tuple[int, str]]) -> Answer:
    if isinstance(response, HttpResponseRedirect):
        is_refused = any(level == messages.ERROR for level, _ in new_messages)
        return Answer(302, {"location": response.url, "messages": new_messages}, is_kept=not is_refused)
    if response.status_code != 200 or not response.get("Content-Type", "").startswith("text/html"):
        return Answer(response.status_code, None, is_kept=False)
    add_never_cache_headers(response)
    return Answer(200, {"page": response.text}, lifetime=PAGE_SHOWN_AGAIN_FOR)


def _answer_again(request: HttpRequest, first: dict[str, Any]) -> HttpResponse:
    if "page" in first:
        response = HttpResponse(first["page"])
        add_never_cache_headers(response)
        return response
    # After a double click, the browser may or may not have received the first answer's messages.
    pending = _pending_messages(request)
    for level, text in [*first.get("messages", ()), (messages.INFO, ALREADY_SENT)]:
        if (level, text) not in pending:
            messages.add_message(request, level, text)
    return HttpResponseRedirect(first.get("location") or previous_page(request))


def _pending_messages(request: HttpRequest) -> list[tuple[int, str]]:
    storage: Any = messages.get_messages(request)
    pending = [(message.level, str(message)) for message in storage]
    storage.used = False  # Looking at them here does not count as showing them.
    return pending
