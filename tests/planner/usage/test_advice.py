"""What measurements are turned into: costs, alarms, right-sizing and speeds."""

from dataclasses import replace
from decimal import Decimal

import pytest
from django.utils import timezone

from core.models import User
from fleet.models import SharedNodes
from fleet.services.sharing import shared_nodes_save
from fleet.tariff import Tariff
from gpuplan.demo.efficiency import add_measured_use
from gpuplan.demo.reference_day import lay_out_reference_day
from planner.models import Alarm, IdleCost, Job, Rental, Run
from planner.tasks import poll_metrics
from planner.usage.sizing import advice_on, recent_advice
from planner.usage.speeds import speed_corrections
from tests.company import ZONE, fresh, local
from tests.planner.usage.measuring import ran, rented_pool, scrapes, use_for

POD = {"namespace": "ml", "pod": "train-abcde"}
KNOWN = {"scheduler_id": "ml/train"}


def test_sixteen_h100_at_six_an_hour_and_40_percent_idle_waste_28000_a_month(company, take):
    ran(company, gpus=16, **KNOWN)
    take("metrics", scrapes("06:00", "09:00", [0.6] * 16, **POD))
    assert (use_for(company.lead).total.idle_cost, use_for(company.lead).monthly_idle_cost) == (None, None)
    cost = {"gpu_type": "H100", "ownership": "5.50", "power": "0.50"}
    company.api(company.planner).post("/api/v1/idle-costs/", cost)
    use = company.api(company.lead).get("/api/v1/use/summary/").json()
    assert (use["total"]["idle_cost"], use["monthly_idle_cost"], use["idle_rent"]) == (
        "115.20",
        "28032.00",
        None,
    )


def test_what_is_not_measured_is_not_zero_and_a_lead_sees_only_their_teams(company, take):
    quiet = ran(company, name="quiet")
    secret = ran(company, gpus=2, name="secret", team=company.vision, pool=rented_pool(), **KNOWN)
    take("metrics", scrapes("06:00", "07:00", [0, 1], **POD))
    company.submit()
    company.plan()
    theirs, everyones = use_for(company.lead), use_for(company.planner)
    assert (theirs.total.used_share, theirs.total.idle_hours, len(theirs.jobs)) == (None, None, 1)
    assert (everyones.total.coverage, everyones.idle_rent) == (pytest.approx(2 / 9), Decimal(3))
    lead = company.browser(company.lead)
    assert "secret" not in lead.get("/efficiency/").text
    assert lead.get(f"/api/v1/use/{secret.job_id}/").status_code == 404
    for path in ("/", "/efficiency/", quiet.job.get_absolute_url()):
        assert "not measured" in lead.get(path).text.lower()
    load = company.browser(company.planner).get("/").context["charts"]["use"]
    assert (load["used"][23:29], load["measured"][24]) == ([None, 1, 1, 1, 1, None], 2)


def test_a_rented_gpu_that_idles_raises_one_alarm_until_it_works(company, take):
    ran(company, "08:00", "15:00", 4, pool=rented_pool(), state="running", **KNOWN)
    for start, end, computes, ringing in [
        ("08:40", "09:05", [0, 0, 0, 0.9], 0),
        ("09:05", "09:10", [0, 0.9, 0, 0.9], 1),
        ("09:10", "09:15", [0, 0, 0, 0], 1),
        ("09:15", "10:00", [], 1),
        ("10:00", "10:05", [0.9] * 4, 0),
    ]:
        company.clock.move_to(local(end))
        take("metrics", scrapes(start, end, computes, **POD))
        poll_metrics()
        assert Alarm.objects.filter(cleared_at=None).count() == ringing, end
    assert company.news() == ["2 rented GPUs of job have idled for 30 min, at €6.00 an hour."]


def test_a_rented_machine_without_a_run_raises_the_alarm_until_it_is_released(company, take):
    bought = {"gpu_type": company.h100, "purchase": "spot", "started_at": local("05:00")}
    Rental.objects.create(provider=company.cloud.provider, resource_id="vm-1", **bought)
    take("metrics", scrapes("08:00", "09:05", [0], Hostname="vm-1"))
    poll_metrics()
    assert Alarm.objects.get().text.endswith("vm-1 has idled for 30 min, at €1.20 an hour.")
    Rental.objects.update(released_at=timezone.now())
    poll_metrics()
    assert Alarm.objects.get().cleared_at


def test_a_small_short_job_is_submitted_again_right_sized(company, take):
    IdleCost.objects.create(gpu_type=company.h100, ownership=7)
    job = ran(company, hours=8, **KNOWN).job
    Job.objects.update(kind="batch", deadline=local("09:00"))
    take("metrics", scrapes("06:00", "09:00", [0.12], **POD))
    (advice,) = company.api(company.lead).get("/api/v1/right-sizing/").json()["results"]
    assert advice["findings"] == [
        "Peaked at 9 GB and 12 % compute: a 1g.10gb slice would do, saving €18.00.",
        "Took 3 h, not the 8 h you estimated.",
    ]
    browser = company.browser(company.lead)
    assert all("1g.10gb" in browser.get(path).text for path in ("/efficiency/", job.get_absolute_url()))
    form = browser.get(advice["submit_url"]).context["form"]
    with timezone.override(ZONE):
        browser.post(advice["submit_url"], {field.name: field.value() for field in form if field.value()})
    again = Job.objects.exclude(pk=job.pk).get()
    assert (again.gpu_share, again.min_memory_gb, again.hours, again.scheduler_id) == (0.14, 10, 3, "")
    assert again.deadline == local("12:05")
    assert not recent_advice(company.lead, local("00:00"), timezone.now())


@pytest.mark.parametrize(
    ("until", "computes", "memory_gb", "changes"),
    [
        ("09:00", [0.9, 0.9, 0, 0], 60, {"gpus": 2}),
        ("09:00", [0.1], 70, None),
        ("09:00", [0.9], 2, None),
        ("07:00", [0.1], 2, None),
    ],
)
def test_a_smaller_size_is_suggested_only_on_evidence(company, take, until, computes, memory_gb, changes):
    job = ran(company, gpus=len(computes), hours=8, trust="assumed", **KNOWN).job
    take("metrics", scrapes("06:00", until, computes, memory_gb, **POD))
    advice = advice_on(job, timezone.now())
    assert (advice and advice.changes) == changes


def test_the_slice_that_is_suggested_is_the_one_that_the_planner_then_takes(company, take):
    shared_nodes_save(
        SharedNodes(pool=company.pool, layout={"2g.20gb": 2, "3g.40gb": 1}), num_nodes=1, by=None
    )
    job = ran(company, hours=3, **KNOWN).job
    take("metrics", scrapes("06:00", "09:00", [0.12], **POD))
    advice = advice_on(job, timezone.now())
    again = company.submit("finetune", 1, 3, **advice.changes)
    assert company.plan().placements[again.pk].slice == "2g.20gb"
    assert "a 2g.20gb slice would do" in advice.findings[0]


def test_fewer_gpus_on_the_same_rented_machine_save_nothing(company, take):
    run = ran(company, gpus=8, hours=3, pool=rented_pool(), **KNOWN)
    take("metrics", scrapes("06:00", "09:00", [0.9, 0.9, *[0] * 6], 60, **POD))
    assert advice_on(run.job, timezone.now()).changes == {"gpus": 2}
    tariff = Tariff.from_json(fresh(run).tariff)
    Run.objects.update(
        tariff=Tariff(tuple(replace(each, instance_gpus=8) for each in tariff.offers)).to_json()
    )
    assert advice_on(run.job, timezone.now()) is None


def test_the_same_job_on_two_types_corrects_a_speed(company):
    same = {"hours": 3, "gpu_type": company.h100}
    ran(company, "03:00", "09:00", pool=company.add_pool(company.north, "A100", 8), **same)
    ran(company, "05:00", "09:00", **same)
    ran(company, "08:00", "09:00", name="another", **same)
    ran(company, "08:00", "09:00", trust="assumed", **same)
    api = company.api(company.planner)
    (found,) = api.get("/api/v1/speed-corrections/").json()["results"]
    assert (found["gpu_type"], found["speed"]) == ("H100", 1.5)
    answers = [api.post(f"/api/v1/speed-corrections/{found['id']}/apply/").status_code for _ in range(2)]
    assert (answers, fresh(company.h100).speed) == ([200, 409], 1.5)


def test_the_demo_has_something_to_act_on_and_leaves_its_day_alone(db, clock):
    lay_out_reference_day(now=(now := timezone.now()), zone=ZONE.key)
    add_measured_use(now=now)
    lead = User.objects.get(username="lead")
    assert len(recent_advice(lead, use_for(lead).since, now)) >= 2
    assert len(speed_corrections(now)) == 1
    assert not Run.objects.filter(ends_at__gt=local("00:00")).exists()
