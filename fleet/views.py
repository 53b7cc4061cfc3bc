from django.shortcuts import get_object_or_404
from django.utils import timezone

from core.models import Role
from core.web.access import SignedIn, button
from fleet.selectors import active_racks
from fleet.services.outages import rack_fail, rack_repair


@button(Role.PLANNER)
def fail_rack(request: SignedIn, pk: int) -> str:
    rack = get_object_or_404(active_racks(), pk=pk)
    rack_fail(rack, by=request.user, now=timezone.now())
    return f"{rack} is marked as failed. Its jobs are being planned again."


@button(Role.PLANNER)
def repair_rack(request: SignedIn, pk: int) -> str:
    rack = get_object_or_404(active_racks(), pk=pk)
    rack_repair(rack, by=request.user, now=timezone.now())
    return f"{rack} is back in service."
