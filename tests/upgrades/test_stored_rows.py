"""What migrations make of rows that the released database lacks. The cases share one upgrade."""

from decimal import Decimal

import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.models import F

from billing.models import ClosedMonth, Invoice, Reconciliation
from core.models import Team
from core.services import audit
from fleet.isolation import prefixes_of_others, team_prefixes
from fleet.models import Quote
from planner.models import Launch, LaunchRules, Run


def change_rent_limits(rows):
    both = {"daily_rent_budget": "900", "approval_above": "50"}
    for role, after in (("admin", both), ("planner", {"daily_rent_budget": "9000"})):
        user = rows("core.User").filter(role=role).first()
        rows("core.ChangeRecord").create(user=user, object_type="planning rules", object_id=1, after=after)
    rows("planner.PlanningRules").update(daily_rent_budget=Decimal(9000), approval_above=Decimal(50))


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def upgraded(released, request):
    """`owner` and `spend` are as before the upgrade."""
    place = released(request.param)
    with place.opened():
        loader = MigrationExecutor(connection).loader
        old = loader.project_state(list(loader.applied_migrations)).apps

        def rows(model):
            return old.get_model(model).objects

        change_rent_limits(rows)
        rows("fleet.Quote").update(instance_gpus=4 + 4 * (F("pk") % 2), product="p3.16xlarge")
        rows("core.Team").filter(slug="language").update(slug="renamed")
        place.owner = rows("core.User").first().pk
        rows("planner.Job").update(submitted_by=place.owner)
        rows("billing.Invoice").update(is_frozen=False, stale_marks=0)
        place.spend = dict(rows("billing.Reconciliation").values_list("pk", "spend"))
    place.run("migrate")
    return place


def test_only_the_rent_limit_that_an_admin_changed_last_is_adopted(upgraded):
    with upgraded.opened():
        rules = LaunchRules.load()
    assert (rules.admin_daily_rent_budget, rules.admin_approval_above, rules.is_copy) == (None, 50, False)


def test_only_stored_servers_get_an_interconnect(upgraded):
    """So machines of 8 GPUs go on taking jobs of any size."""
    with upgraded.opened():
        assert set(Quote.objects.values_list("instance_gpus", "interconnect")) == {(4, None), (8, True)}


def test_runs_take_their_jobs_owner_and_invoices_keep_their_spend(upgraded):
    with upgraded.opened():
        assert set(Run.objects.values_list("owner", "project")) == {(upgraded.owner, "")}
        before, after = upgraded.spend, dict(Reconciliation.objects.values_list("pk", "spend"))
        assert set(Invoice.objects.current().values_list("stale_marks", flat=True)) == {1}
        assert set(ClosedMonth.objects.values_list("is_itemized", flat=True)) == {False}
    assert sum(Decimal(row[-2]) for rows in before.values() for row in rows) > 0
    assert after == {pk: [[*row[:2], None, "", *row[2:]] for row in rows] for pk, rows in before.items()}


def test_a_short_name_that_was_launched_with_is_given_to_no_other_team(upgraded):
    """Teams keep their folders and secrets."""
    with upgraded.opened():
        launch = Launch.objects.get(job__name="invented-launched", job__team__slug="renamed")
        assert team_prefixes() == dict(Team.objects.values_list("pk", "slug"))
        site = Team.objects.first().home_site
        new = audit.save(Team(name="New", slug=launch.order.team, home_site=site), by=None)
        assert team_prefixes()[new.pk] == f"{launch.order.team}-2"
        assert launch.order.team in prefixes_of_others(new.pk) - prefixes_of_others(launch.job.team_id)
