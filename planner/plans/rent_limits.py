"""The daily rent budget and the approval threshold as an admin set them. Planners may only tighten them."""

from collections.abc import Collection

from django.core.exceptions import ValidationError

from core.locks import writing
from core.models import Installation, User
from core.money import format_money
from core.services import audit
from planner.models import LaunchRules, PlanningRules

LIMITS = ("daily_rent_budget", "approval_above")


def rent_limits_record(rules: PlanningRules, fields: Collection[str], *, by: User | None) -> None:
    """Record the limits that an admin has just saved. Raises ValidationError if a planner has lifted one."""
    if not (names := [name for name in LIMITS if name in fields]):
        return
    with writing(LaunchRules, 1):
        launch_rules = LaunchRules.load()
        if by is not None and not by.is_admin:
            _refuse_lifting(rules, launch_rules, names)
            return
        had_limit = launch_rules.has_rent_limit
        for name in names:
            setattr(launch_rules, f"admin_{name}", getattr(rules, name))
        launch_rules.save(update_fields=[f"admin_{name}" for name in names])
        if launch_rules.has_rent_limit != had_limit:
            audit.log(launch_rules, "renting forbidden" if had_limit else "renting allowed", by=by)
            audit.announce(launch_rules, by=by, now=None)


def planning_rules_save(rules: PlanningRules, *, by: User | None, fields: Collection[str] = LIMITS) -> None:
    """Save the rules. If no admin has set a limit yet, one who sends `fields` unchanged adopts them."""
    with writing(PlanningRules, rules.pk):
        audit.save(rules, by=by)
        if by is not None and by.is_admin and not LaunchRules.load().has_rent_limit:
            rent_limits_record(rules, fields, by=by)


def _refuse_lifting(rules: PlanningRules, launch_rules: LaunchRules, names: list[str]) -> None:
    errors = {}
    for name in names:
        most, value = getattr(launch_rules, f"admin_{name}"), getattr(rules, name)
        if most is not None and (value is None or value > most):
            amount = format_money(most, Installation.load().currency)
            errors[name] = f"An admin has set this to {amount}. Only an admin can raise or remove it."
    if errors:
        raise ValidationError(errors)
