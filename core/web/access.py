from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST

from core.errors import Conflict
from core.models import Role, User
from core.web.confirmation import NeedsConfirmation, confirmation_page

View = Callable[..., HttpResponse]


class SignedIn(HttpRequest):
    """The type of a request that has passed the sign-in middleware."""

    user: User


def require(user: User, role: str) -> None:
    if not user.has_role(role):
        raise PermissionDenied(f"This needs the role {Role(role).label.lower()}.")


def needs(role: str) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(request: SignedIn, **arguments: Any) -> HttpResponse:
            require(request.user, role)
            return view(request, **arguments)

        return guarded

    return decorate


def button(role: str) -> Callable[[Callable[..., str]], View]:
    """Make a POST view of a function that returns a message. The user is sent back to their page."""

    def decorate(act: Callable[..., str]) -> View:
        @wraps(act)
        def view(request: SignedIn, **arguments: Any) -> HttpResponse:
            try:
                messages.success(request, act(request, **arguments))  # An empty message is not shown.
            except NeedsConfirmation as asked:
                return confirmation_page(request, asked, previous_page(request))
            except Conflict as conflict:
                messages.error(request, str(conflict))
            except ValidationError as error:
                messages.error(request, " ".join(error.messages))
            return redirect(previous_page(request))

        return require_POST(needs(role)(view))

    return decorate


def previous_page(request: HttpRequest) -> str:
    back = request.POST.get("next") or request.headers.get("Referer", "")
    is_ours = back.startswith(("/", "http")) and url_has_allowed_host_and_scheme(back, request.get_host())
    return back if is_ours else "/"
