from operator import attrgetter
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.cache import never_cache

from core.auth.passwords import ChangeForm
from core.auth.throttling import remember_device
from core.errors import Conflict
from core.exports import csv_response
from core.forms import AuditFilter, TokenForm
from core.models import ApiToken, Channel, Role, User
from core.services.channels import channel_test
from core.services.tokens import token_create, token_revoke
from core.services.users import password_set
from core.tables import ChangeTable, NotificationTable, TokenTable
from core.web.access import SignedIn, button, needs
from core.web.pages import list_page, posted, searched
from core.web.proxy import client_address

AUDIT_SEARCH = ["label", "object_type", "action", "user__username", "address"]


class SignIn(LoginView):
    template_name = "core/sign_in.html"

    def get_redirect_url(self, request: HttpRequest | None = None) -> str:
        """Someone who opened the bare address goes to their role's first page."""
        return "" if (url := super().get_redirect_url()) == "/" else url

    def form_valid(self, form: Any) -> HttpResponse:
        return remember_device(super().form_valid(form), form.get_user())

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(
            **context,
            provider=settings.OIDC_NAME if settings.OIDC_ISSUER else "",
            no_admin=not User.objects.filter(role=Role.ADMIN, is_active=True).exists(),
        )


@never_cache
def account(request: SignedIn) -> HttpResponse:
    form, secret = TokenForm(posted(request)), ""
    if form.is_valid():
        name, expires_at = form.cleaned_data["name"], form.expires_at(timezone.now())
        form, secret = TokenForm(), token_create(request.user, name=name, expires_at=expires_at)
    return render(request, "core/account.html", {"form": form, "secret": secret})


@button(Role.VIEWER)
def revoke_token(request: SignedIn, pk: int) -> str:
    token = get_object_or_404(request.user.tokens, pk=pk)
    token_revoke(token, by=request.user)
    return f"The token {token} no longer works."


@needs(Role.ADMIN)
def all_tokens(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        ApiToken.objects.select_related("user"),
        TokenTable,
        search=["name", "user__username"],
        title="Tokens",
        about="Everyone's tokens. Each user makes their own, on their account page.",
    )


@button(Role.ADMIN)
def revoke_any_token(request: SignedIn, pk: int) -> str:
    token_revoke(token := get_object_or_404(ApiToken, pk=pk), by=request.user)
    return f"The token {token} of {token.user} no longer works."


@button(Role.ADMIN)
def send_test(request: SignedIn, pk: int) -> str:
    if error := channel_test(channel := get_object_or_404(Channel, pk=pk)):
        raise Conflict(f"The test did not reach {channel}. {error}", code="not_sent")
    return f"A test message was sent to {channel}."


def change_password(request: SignedIn) -> HttpResponse:
    form = ChangeForm(request)
    if form.is_valid():
        password, address = form.cleaned_data["new_password1"], client_address(request)
        password_set(request.user, password, action="password changed", address=address)
        update_session_auth_hash(request, request.user)
        messages.success(request, "Your password is changed.")
        return remember_device(redirect("account"), request.user)
    return render(request, "core/form.html", {"form": form, "title": "Change password"})


def notifications(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        request.user.notifications.all(),
        NotificationTable,
        search=["title", "body"],
        template="core/notifications.html",
        title="Notifications",
        about="Sent when a job will be late, is moved, is interrupted, fails or finishes. "
        "Its owner and its team's leads are told, and the owner also when someone else changes it.",
    )


@button(Role.VIEWER)
def mark_read(request: SignedIn) -> str:
    request.user.notifications.filter(read_at=None).update(read_at=timezone.now())
    return "All are marked as read."


@needs(Role.ADMIN)
def change_log(request: SignedIn) -> HttpResponse:
    form = AuditFilter(request.GET)
    return list_page(
        request,
        form.records(),
        ChangeTable,
        search=AUDIT_SEARCH,
        template="core/audit_log.html",
        filter=form,
        title="Audit log",
        about="Who changed what, through pages, the API or commands, and who signed in.",
    )


@needs(Role.ADMIN)
def change_log_csv(request: SignedIn) -> HttpResponse:
    records = searched(AuditFilter(request.GET).records(), request, AUDIT_SEARCH)
    header = ["at", "who", "address", "action", "type", "id", "name", "changes"]
    cells = attrgetter("address", "action", "object_type", "object_id", "label", "summary")
    rows = ([record.at, str(record.user or ""), *cells(record)] for record in records.iterator())
    return csv_response("audit-log.csv", header, rows)
