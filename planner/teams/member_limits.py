"""Setting and removing what one member may use of their team's GPUs and money."""

from datetime import datetime

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from core.models import Installation, Role, User
from core.money import format_money
from core.services import audit
from core.services.notifications import Message, notify
from core.text import count
from planner.models import MemberLimit


@transaction.atomic
def limit_save(limit: MemberLimit, *, by: User | None) -> MemberLimit:
    """Raises PermissionDenied or ValidationError."""
    _require_lead(by, limit)
    stored = MemberLimit.objects.filter(pk=limit.pk or 0).first()
    if stored and (stored.team_id, stored.user_id) != (limit.team_id, limit.user_id):
        raise ValidationError("Limits cannot move to another member or team. Delete them, and add new ones.")
    if not limit.team.people.filter(pk=limit.user_id, role=Role.MEMBER).exists():
        raise ValidationError({"user": f"{limit.team} has no member {limit.user}."})
    if not stored and limit.team.member_limits.filter(user=limit.user).exists():
        raise ValidationError({"user": f"{limit.user} has limits in {limit.team} already. Change those."})
    audit.save(limit, by=by)
    if not stored or (stored.max_gpus, stored.monthly_rent) != (limit.max_gpus, limit.monthly_rent):
        _tell_member(limit, "changed", _in_words(limit), by=by)
    return limit


@transaction.atomic
def limit_remove(limit: MemberLimit, *, by: User | None) -> None:
    _require_lead(by, limit)
    audit.delete(limit, by=by)
    _tell_member(limit, "removed", "", by=by)


def limits_follow_user(user: User, *, by: User | None, now: datetime) -> None:
    """Removes the limits of someone who is no longer a member of that team: no page would show them."""
    teams = user.teams.all() if user.role == Role.MEMBER else ()
    for limit in user.limits.exclude(team__in=teams):
        audit.delete(limit, by=by, now=now)


def _require_lead(by: User | None, limit: MemberLimit) -> None:
    if by and not by.manages_team(limit.team_id):
        raise PermissionDenied(f"Only a lead of {limit.team} can set its members' limits.")


def _in_words(limit: MemberLimit) -> str:
    gpus = count(limit.max_gpus, "GPU") if limit.max_gpus else "no limit"
    rent = "no limit"
    if limit.monthly_rent is not None:
        rent = format_money(limit.monthly_rent, Installation.load().currency)
    return f"In use at once: {gpus}. Rent a month: {rent}."


def _tell_member(limit: MemberLimit, verb: str, body: str, *, by: User | None) -> None:
    title = f"Your limits in {limit.team} were {verb}{f' by {by}' if by else ''}"
    path = reverse("team", args=[limit.team_id])
    message = Message(title, path, body, limit.team_id, limit.user_id, is_for_owner_only=True)
    notify([message], now=timezone.now())
