"""Runs that an earlier release stored get what they keep for themselves."""

from datetime import UTC, datetime

from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from planner.models import Job, Plan, Run
from tests.upgrades.make_dump import OLDEST

RELEASED = ("planner", "0007_members_index")


def test_runs_take_their_jobs_team_and_disks_and_lose_an_endless_planned_end(restored):
    place = restored(OLDEST, "sqlite")
    with place.opened():
        old = MigrationExecutor(connections["default"]).migrate([RELEASED]).apps
        old.get_model("planner", "Job").objects.update(volume_disk_gb=70)
        old.get_model("planner", "Run").objects.update(planned_end=datetime(2230, 1, 1, tzinfo=UTC))
    place.run("migrate")
    with place.opened():
        runs = list(Run.objects.select_related("job"))
    assert len({run.team_id for run in runs}) > 1
    for run in runs:
        assert (run.team_id, run.volume_disk_gb, run.planned_end) == (run.job.team_id, 70, run.ends_at)


def test_stored_plans_get_the_rent_of_their_placements(restored):
    with restored(OLDEST, "sqlite").opened():
        rents = [
            (plan.rent, sum(each.cost for each in plan.placements.values())) for plan in Plan.objects.all()
        ]
    assert any(stored for stored, _ in rents)
    assert all(stored == round(booked, 2) for stored, booked in rents)


def test_open_jobs_get_a_spread_unless_they_are_inference(restored):
    with restored(OLDEST, "sqlite").opened():
        jobs = list(Job.objects.all())
    assert {job.spread for job in jobs if job.is_open and job.kind != "inference"} == {0.4}
    assert {job.spread for job in jobs if not job.is_open or job.kind == "inference"} == {0}
