"""A launch that does not start holds its job or its pool. The job says so, and the hold can be lifted."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.backends.errors import NeedsAdmin, NoCapacity
from fleet.backends.interface import Finding
from fleet.models import Backend, Pool, Tenancy
from fleet.services.backends import backend_save
from planner.dispatch.alarms import active_alarms
from planner.models import Job
from tests.company import fresh
from tests.planner.dispatch.launching import submit


@pytest.fixture
def slurm(company, cloud):
    company.stop_renting()
    backend = Backend(name="Lab", kind="slurm", root=company.backend.root)
    backend_save(backend, by=None, pools=[company.add_pool(company.north, "H100", 64)])
    for team in (company.language, company.vision):
        Tenancy.objects.create(backend=backend, team=team, name="typo", unix_user=team.slug)
    return backend


def refused(company, cloud, refusal, **fields):
    cloud.refusals = [refusal]
    company.start(job := submit(company, **fields))
    company.run_for(20)
    return fresh(job)


def holds(company, job, user=None):
    return company.api(user or company.lead).get(f"/api/v1/jobs/{job.pk}/holds/").json()["holds"]


def starts_by_next_slot(company, job):
    before = timezone.now()
    return not company.start(job).ending and timezone.now() - before <= timedelta(minutes=15)


@pytest.mark.parametrize("is_api", [False, True])
def test_a_hold_is_named_with_its_cause_and_its_end_and_can_be_lifted(company, cloud, slurm, is_api):
    job, browser = refused(company, cloud, NeedsAdmin("Invalid account.")), company.browser(company.lead)
    page = browser.get(job.get_absolute_url()).text
    assert "This job is on hold until today 09:45" in page and "Invalid account" in page
    assert "Planning is restricted" not in page
    assert "Invalid account" in company.browser(company.planner).get(slurm.get_absolute_url()).text
    (hold,) = holds(company, job)
    assert hold["pool"] is None and "Invalid account" in hold["cause"]
    why = company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/explanation/").json()["text"]
    assert "It is held until today 09:45" in why and "Invalid account" in why
    path = f"/jobs/{job.pk}/lift-hold/"
    company.api(company.lead).post(f"/api/v1{path}") if is_api else browser.post(path)
    assert holds(company, job) == []
    assert company.api(company.lead).post(f"/api/v1{path}").status_code == 409
    assert starts_by_next_slot(company, job)


def test_a_start_that_was_put_off_is_no_hold(company, cloud, slurm):
    job = refused(company, cloud, NeedsAdmin("Invalid account."))
    Job.objects.update(held_until=job.held_until + timedelta(hours=1))
    assert holds(company, job) == []


def test_mending_a_mapping_lifts_the_holds_of_that_team_only(company, cloud, slurm):
    job, api = refused(company, cloud, NeedsAdmin("Invalid account.")), company.api(company.admin)
    for team, is_held in ((company.vision, True), (company.language, False)):
        api.patch(f"/api/v1/team-mappings/{slurm.tenancies.get(team=team).pk}/", {"name": team.slug})
        assert (bool(holds(company, job)), active_alarms().exists()) == (is_held, is_held)
    assert starts_by_next_slot(company, job)


@pytest.mark.parametrize(
    ("refusal", "passes", "is_held"),
    [(NeedsAdmin, True, False), (NeedsAdmin, False, True), (NoCapacity, True, True)],
)
def test_a_passing_test_lifts_what_the_set_up_has_caused(company, cloud, slurm, refusal, passes, is_held):
    job = refused(company, cloud, refusal("No."))
    cloud.diagnose = lambda: [Finding(passes, "Checked.")]
    company.api(company.admin).post(f"/api/v1/backends/{slurm.pk}/test/")
    assert bool(holds(company, job)) == is_held


@pytest.mark.parametrize("fix", ["template", "resume"])
def test_a_faulty_launch_template_holds_the_pool_with_an_alarm_and_never_fails_the_job(company, cloud, fix):
    Pool.objects.filter(purchase="spot").delete()
    job, pool = refused(company, cloud, NeedsAdmin("No template gpu.")), Pool.objects.get()
    for _ in range(3):
        cloud.refusals = [NeedsAdmin("No template gpu.")]
        company.start(job)
        company.run_for(20)
    assert (fresh(job).state, job.launches.count()) == ("waiting", 4)
    assert "No template gpu" in active_alarms().get().text
    assert [(each["pool"], "No template gpu" in each["cause"]) for each in holds(company, job)] == [
        (pool.slug, True)
    ]
    assert "A planner can lift it" in company.browser(company.lead).get(job.get_absolute_url()).text
    if fix == "template":
        company.api(company.admin).patch(
            f"/api/v1/backends/{company.backend.pk}/", {"launch_template": "new"}
        )
        assert not active_alarms().exists()
    else:
        company.api(company.planner).post(f"/api/v1/pools/{pool.pk}/resume/")
    assert holds(company, job) == []
    assert starts_by_next_slot(company, job)


def test_another_teams_refusal_is_named_without_its_details(company, cloud):
    Pool.objects.filter(purchase="spot").delete()
    refused(company, cloud, NeedsAdmin("The profile of vision is wrong."), team=company.vision)
    job = submit(company)
    company.plan()
    assert [each["cause"] for each in holds(company, job)] == ["It was refused, and needs an admin"]
    assert "vision" in holds(company, job, company.planner)[0]["cause"]
