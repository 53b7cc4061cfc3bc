"""The pages for a forgotten password, and the form that changes a known one."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib.auth import authenticate
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.views import INTERNAL_RESET_SESSION_TOKEN, PasswordResetConfirmView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone

from core.auth.throttling import remember_device
from core.queues import enqueue_on_commit
from core.services.users import ResetTokens, password_reset_request, password_set
from core.web.access import SignedIn
from core.web.pages import posted, submitted
from core.web.proxy import client_address

PASSWORD_HINT = "At least 8 characters, and neither a common one nor like your name."


class ResetRequestForm(forms.Form):
    email = forms.EmailField(label="E-mail", widget=forms.EmailInput({"autocomplete": "email"}))


class ChangeForm(PasswordChangeForm):
    def __init__(self, request: SignedIn) -> None:
        super().__init__(request.user, posted(request))
        self.request = request
        self.fields["new_password1"].help_text = PASSWORD_HINT

    def clean_old_password(self) -> str:
        """Checked as at signing in, so that the same limits on guessing hold."""
        password: str = self.cleaned_data["old_password"]
        if not authenticate(self.request, username=self.request.user.username, password=password):
            raise forms.ValidationError(self.error_messages["password_incorrect"], code="password_incorrect")
        return password


@login_not_required
def request_reset(request: HttpRequest) -> HttpResponse:
    form, address = ResetRequestForm(posted(request)), client_address(request)
    context = {"form": form, "sends_email": settings.SENDS_EMAIL, "is_sent": "sent" in request.GET}
    if settings.SENDS_EMAIL and submitted(
        form, lambda: password_reset_request(form.cleaned_data["email"], address=address, now=timezone.now())
    ):
        enqueue_on_commit("core.tasks.deliver")
        return redirect(f"{request.path}?sent")
    status = 429 if form.non_field_errors() else 200
    return render(request, "core/password_forgotten.html", context, status=status)


class ResetView(PasswordResetConfirmView):
    template_name = "core/password_reset.html"
    token_generator = ResetTokens()

    def get_user(self, uidb64: str) -> Any:
        user = super().get_user(uidb64)
        return user if user and user.is_active else None

    def get_form(self, form_class: Any = None) -> Any:
        form = super().get_form(form_class)
        form.fields["new_password1"].help_text = PASSWORD_HINT
        return form

    def form_valid(self, form: Any) -> HttpResponse:
        password, address = form.cleaned_data["new_password1"], client_address(self.request)
        password_set(form.user, password, action="password reset", address=address)
        del self.request.session[INTERNAL_RESET_SESSION_TOKEN]
        return remember_device(redirect(f"{reverse('sign-in')}?reset"), form.user)
