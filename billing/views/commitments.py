from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from billing.selectors.commitments import commitment_uses
from core.models import Role
from core.web.access import SignedIn, needs


@needs(Role.PLANNER)
def commitment_list(request: SignedIn) -> HttpResponse:
    return render(request, "billing/commitments.html", {"uses": commitment_uses(timezone.now())})
