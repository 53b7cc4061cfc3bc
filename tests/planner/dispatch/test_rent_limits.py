"""Nothing is rented until an admin has set a limit, and no planner can lift it."""

from decimal import Decimal

import pytest
from django.forms.models import model_to_dict
from django.utils import timezone

from planner.dispatch.alarms import active_alarms
from planner.dispatch.create import create_due_launches
from planner.models import Launch, LaunchRules, PlanningRules
from planner.plans.forms import PlanningRulesForm
from planner.runs.tick import follow_clock
from tests.company import fresh
from tests.planner.dispatch.cloud import Program
from tests.planner.dispatch.test_life import submit

LIMITS = ["daily_rent_budget", "approval_above"]
BANNER = "Nothing is launched on rented GPUs"


@pytest.fixture(autouse=True)
def no_limit(company, cloud):
    set_rules(company, company.admin, approval_above=None)


def set_rules(company, user, **values):
    return company.api(user).patch("/api/v1/rules/", values, format="json")


def post_rules(company, user, **changed):
    values = model_to_dict(PlanningRules.load(), PlanningRulesForm.Meta.fields) | changed
    form = {name: value for name, value in values.items() if value is not None and value is not False}
    return company.browser(user).post("/settings/rules/", form)


def train(company, **fields):
    return company.submit("training", 64, 120, image="x", command="train", **fields)


def test_an_ordinary_training_job_is_not_rented_and_the_pages_say_why(company, cloud):
    company.rules(training_value=Decimal(5))
    company.start(job := train(company))
    company.run_for(40)
    assert (cloud.machines, fresh(job).state, Launch.objects.count()) == ([], "waiting", 0)
    company.plan()
    assert "until an admin sets" in company.why(job).text
    for path in ("/", job.get_absolute_url(), company.backend.get_absolute_url()):
        assert BANNER in company.browser(company.planner).get(path).text


@pytest.mark.parametrize("limit", LIMITS)
def test_only_an_admins_limit_allows_renting(company, cloud, limit):
    assert set_rules(company, company.planner, **{limit: "999999"}).status_code == 200
    set_rules(company, company.admin, max_pauses=2)
    assert company.start(job := submit(company, cloud)) is None
    set_rules(company, company.admin, **{limit: "999999"})
    assert company.start(job).sends == 1 and BANNER not in company.browser(company.admin).get("/").text


def test_an_admin_adopts_a_planners_limit_by_saving_the_form(company):
    for user, is_allowed in ((company.planner, False), (company.admin, True)):
        assert post_rules(company, user, approval_above=500).status_code == 302
        assert LaunchRules.load().has_rent_limit == is_allowed


@pytest.mark.parametrize("limit", LIMITS)
def test_a_planner_may_tighten_an_admins_limit_and_never_lift_it(company, limit):
    set_rules(company, company.admin, **{limit: "500"})
    for value in ("501", None):
        refused = set_rules(company, company.planner, **{limit: value}, max_pauses=9)
        assert refused.status_code == 400 and "Only an admin" in refused.text
        assert (
            "Only an admin can raise or remove it"
            in post_rules(company, company.planner, **{limit: value}).text
        )
    assert (getattr(PlanningRules.load(), limit), PlanningRules.load().max_pauses) == (500, 1)
    for value in ("100", "500"):
        assert set_rules(company, company.planner, **{limit: value}).status_code == 200


def test_a_machine_that_runs_is_followed_without_a_limit(company, cloud):
    set_rules(company, company.admin, approval_above="500")
    company.start(job := submit(company, cloud, Program(100)))
    set_rules(company, company.admin, approval_above=None)
    company.run_for(200)
    assert (fresh(job).state, cloud.billed()) == ("completed", [])


def test_a_launch_that_is_about_to_be_sent_is_withdrawn_when_the_limit_goes(company, cloud):
    set_rules(company, company.admin, approval_above="500")
    job = submit(company, cloud)
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    follow_clock(now=timezone.now())
    create_due_launches(timezone.now())
    set_rules(company, company.admin, approval_above=None)
    company.run_for(40)
    assert (cloud.machines, Launch.objects.get().ending) == ([], "withdrawn")


@pytest.mark.parametrize(
    ("limit", "amount", "is_sent"),
    [
        ("approval_above", 8000, False),  # The days inside the horizon cost less than that.
        ("approval_above", 30_000, True),
        ("daily_rent_budget", 1500, False),  # The rest of the first day costs less than that.
        ("daily_rent_budget", 5000, True),
    ],
)
def test_a_limit_that_is_newer_than_the_plan_is_checked_at_launch(company, cloud, limit, amount, is_sent):
    set_rules(company, company.admin, approval_above="999999")
    job = train(company, checkpointable=True)
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    follow_clock(now=timezone.now())
    assert fresh(job).state == "provisioning" and 8000 < job.runs.get().cost < 30_000
    set_rules(company, company.admin, **{limit: amount})
    company.run_for(20)
    assert bool(cloud.machines) == is_sent


def test_the_price_tolerance_does_not_carry_a_job_over_the_threshold(company, cloud):
    set_rules(company, company.admin, approval_above="24.5")
    cloud.prices["on_demand"] = Decimal("24.80")
    assert company.start(submit(company, cloud)).ending == "price"


@pytest.mark.parametrize("limit", LIMITS)
def test_a_run_that_outlasts_what_was_agreed_raises_an_alarm(company, cloud, limit):
    set_rules(company, company.admin, **{limit: "30"})
    company.start(submit(company, cloud, Program(end="hang")))
    overspent = active_alarms().filter(text__contains="$30")
    company.run_for(3600, step=900)
    assert not overspent.exists()
    company.run_for(2700, step=900)
    assert overspent.count() == 1 and cloud.billed()
