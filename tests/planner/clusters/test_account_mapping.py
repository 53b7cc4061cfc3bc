"""Outside jobs follow the team that their account or namespace is mapped to."""

from datetime import date
from decimal import Decimal
from importlib import import_module

import pytest
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from billing.models import InternalRate
from billing.services.months import month_close
from core.models import Team, User
from core.services import audit
from fleet.models import Account, Cluster
from planner.models import Job, Run, SchedulerJob
from tests.planner.clusters.test_sync import Slurm

NAMES = ["done-job", "running-job", "waiting-job"]


@pytest.fixture
def slurm(company):
    """The account `speech` has a job in each state, and `other` one. The default team is Vision."""
    company.stop_renting()
    slurm = Slurm(company)
    slurm.sync()
    slurm.show("1", Name="done-job", Account="speech")
    slurm.show("2", nodes="n01", Name="running-job", Account="speech", TimeLimit="8:00:00")
    slurm.show("3", "PENDING", "", Name="waiting-job", Account="speech", StartTime="N/A")
    slurm.show("4", nodes="n02", Name="other-job", Account="other")
    slurm.sync()
    company.go_to("10:05")
    slurm.show("1", "COMPLETED", end="10:05")
    slurm.sync()
    return slurm


def map_to(company, team):
    values = {"cluster": "Slurm", "name": "speech", "team": team.slug}
    answer = company.api(company.admin).post("/api/v1/accounts/", values, format="json")
    return f"/api/v1/accounts/{answer.json()['id']}/"


def jobs_of(team):
    return sorted(Job.objects.filter(team=team).values_list("name", flat=True))


def runs_of(team):
    return sorted(Run.objects.filter(team=team).values_list("job__name", flat=True))


def test_a_first_mapping_takes_jobs_and_runs_out_of_the_default_teams_sight(company, slurm):
    lead = User.objects.create_user("vera")
    lead.teams.add(company.vision)
    paths = ["/jobs/", "/runs/", "/api/v1/jobs/", "/api/v1/runs/", "/plan.csv"]

    def seen_by(user):
        company.refresh()
        pages = [(company.api if "api" in path else company.browser)(user).get(path).text for path in paths]
        return [name for name in NAMES if any(name in page for page in pages)]

    assert (seen_by(lead), seen_by(company.lead)) == (NAMES, [])
    map_to(company, company.language)
    assert (seen_by(lead), seen_by(company.lead)) == ([], NAMES)
    assert jobs_of(company.vision) == runs_of(company.vision) == ["other-job"]
    assert runs_of(company.language) == ["done-job", "running-job"]


def test_they_move_again_but_a_run_that_ended_under_a_mapping_keeps_its_payer(company, slurm):
    path, api = map_to(company, company.language), company.api(company.admin)
    company.go_to("11:00")
    slurm.show("2", "COMPLETED", end="11:00")
    slurm.show("3", nodes="n03", start="11:00")
    slurm.sync()
    audio = audit.save(Team(name="Audio", home_site=company.north), by=None)
    assert api.patch(path, {"team": "audio"}, format="json").status_code == 200
    assert (jobs_of(audio), runs_of(audio)) == (NAMES, ["done-job", "waiting-job"])
    assert api.delete(path).status_code == 204
    assert (jobs_of(audio), runs_of(audio), runs_of(company.language)) == ([], [], ["running-job"])
    assert set(NAMES) < set(jobs_of(company.vision))


def test_a_team_with_the_accounts_name_and_another_default_team_move_them_too(company, slurm):
    speech = audit.save(Team(name="Speech", home_site=company.north), by=None)
    path = f"/api/v1/clusters/{slurm.cluster.pk}/"
    company.api(company.admin).patch(path, {"default_team": "language"}, format="json")
    assert (jobs_of(speech), jobs_of(company.language), jobs_of(company.vision)) == (NAMES, ["other-job"], [])


def test_a_job_follows_when_the_scheduler_gives_it_another_account(company, slurm):
    slurm.jobs["3"]["Account"] = "language"
    slurm.sync()
    assert jobs_of(company.language) == ["waiting-job"]


def test_a_job_that_was_submitted_to_gpuplan_keeps_its_team(company, slurm):
    ours = company.submit(gpus=8, name="ours", team=company.vision)
    slurm.show("5", nodes="n05", Comment=f"gpuplan:{ours.pk}", Account="speech")
    slurm.sync()
    map_to(company, company.language)
    assert ours.scheduler_jobs.exists()
    assert jobs_of(company.vision) == runs_of(company.vision) == ["other-job", "ours"]


def test_a_closed_month_stays_as_it_is(company, slurm):
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal(2))
    for key in "234":
        slurm.show(key, "CANCELLED", end="10:05")
    slurm.sync()
    company.go_to("2026-04-02 09:00")
    closed = month_close(date(2026, 3, 1), by=company.admin, now=timezone.now())
    entries = list(closed.entries.values_list("team", "amount"))
    assert (company.vision.pk, 48) in entries
    map_to(company, company.language)
    assert "done-job" in runs_of(company.language)
    assert list(closed.entries.values_list("team", "amount")) == entries
    page = company.browser(company.admin).get("/reports/chargeback/?month=2026-03").text
    tables = page[page.index("<table") :]  # The filter above them offers every team.
    assert "Vision" in tables and "Language" not in tables


def test_open_jobs_from_an_earlier_release_move_with_the_next_sync(company, slurm):
    SchedulerJob.objects.update(account="", team=None)
    Account.objects.create(cluster=slurm.cluster, name="speech", team=company.language)
    slurm.sync()
    assert jobs_of(company.language) == ["running-job", "waiting-job"]


def test_the_upgrade_finds_a_kubernetes_jobs_namespace_in_its_key(company, slurm):
    Cluster.objects.update(kind="kubernetes")
    SchedulerJob.objects.update(account="", team=None)
    SchedulerJob.objects.filter(key="1").update(key="speech/done-job")
    apps = MigrationLoader(None).project_state(("planner", "0011_sightings_accounts")).apps
    import_module("planner.migrations.0011_sightings_accounts").read_namespaces(apps, None)
    map_to(company, company.language)
    assert jobs_of(company.language) == runs_of(company.language) == ["done-job"]
