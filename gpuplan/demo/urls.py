"""The usual routes, and the two that exist only in the demo."""

from typing import Any

from django.conf import settings
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path
from django.views.decorators.http import require_POST

from core.models import Role, User
from core.web.access import needs
from gpuplan import home, urls
from gpuplan.demo.past_month import SECOND_BILL
from gpuplan.demo.people import PEOPLE
from gpuplan.demo.reference_day import USERS


@login_not_required
@require_POST
def sign_in(request: HttpRequest, username: str) -> HttpResponse:
    """Signs in without a password, so only a local caller, and only to a database that the demo made."""
    is_local = request.META.get("REMOTE_ADDR") in ("127.0.0.1", "::1")
    if not (is_local and username in USERS | PEOPLE and home.is_demo(settings.DATA_FOLDER)):
        raise Http404
    user = get_object_or_404(User, username=username, is_active=True)
    login(request, user, backend="django.contrib.auth.backends.ModelBackend")
    return redirect(settings.LOGIN_REDIRECT_URL)


@needs(Role.PLANNER)
def second_invoice(request: HttpRequest) -> Any:
    path = settings.DATA_FOLDER / SECOND_BILL
    if not path.is_file():
        raise Http404
    return FileResponse(path.open("rb"), as_attachment=True)


handler500 = urls.handler500

urlpatterns = [
    path("sign-in/demo/<slug:username>/", sign_in, name="demo-sign-in"),
    path("bills/demo/", second_invoice, name="demo-bill"),
    *urls.urlpatterns,
]
