"""Slurm's advance reservations, and what counts as in service. All output is invented."""

from datetime import date
from zoneinfo import ZoneInfo

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from core.slots import DAY, HOUR, SLOT, instant
from fleet.backends.cluster_state import ObservedReservation
from fleet.backends.slurm.collect import packed
from fleet.backends.slurm.parse import view_from
from fleet.backends.slurm.reservations import occurrences
from fleet.models import Outage
from fleet.services.clusters import cluster_remove
from planner.advice.refresh import advise
from planner.clusters.sync import cluster_sync
from planner.models import Advice
from planner.plans.snapshots import live_snapshot
from planner.scheduling.kpis import period_of
from tests.company import local
from tests.fleet.backends.test_slurm_reports import job, node, running
from tests.offline_pages import serve_pages
from tests.planner.clusters import test_sync
from tests.planner.clusters.test_history import counts, row, sacct

slurm = test_sync.slurm
NONE = "No reservations in the system\n"


def reservation(name, nodes, start, end, flags="SPEC_NODES", tres="cpu=32", cores=""):
    start, end = instant(local(start)), instant(local(end))
    state = "ACTIVE" if start <= instant(timezone.now()) else "INACTIVE"
    return (
        f"ReservationName={name} StartTime={start} EndTime={end} Duration=01:00:00 Nodes={nodes} NodeCnt=2 "
        f"CoreCnt=32 Features=(null) PartitionName=(null) Flags={flags}{cores} TRES={tres} Users=(null) "
        f"Accounts=vision Licenses=(null) State={state} BurstBuffer=(null) MaxStartDelay=(null)\n"
    )


def report(slurm, reservations, jobs=(), **states):
    nodes = [node(name, StateLong=states.get(name, "idle")) for name in slurm.nodes]
    view = view_from(packed(list(jobs)), "", packed(nodes), reservations=reservations)
    cluster_sync(slurm.cluster, lambda: view, timezone.now)


def plannable(company, *times):
    company.submit("training", 8, 1)
    plan = company.plan()
    gpus = next(pool["gpus"] for pool in plan.scenario["pools"] if pool["purchase"] == "own")
    slots = ((instant(local(at)) - instant(plan.starts_at)) // SLOT for at in times)
    return [gpus[slot] if isinstance(gpus, list) else gpus for slot in slots]


def in_service(start, end):
    snapshot = live_snapshot(local(start))
    return period_of(snapshot, instant(local(start)), instant(local(end))).own_capacity()


def test_reserved_gpus_are_not_planned_and_only_maintenance_takes_them_out_of_service(company, slurm):
    listed = reservation("team <b>", "n[00-01]", "08:00", "12:00")
    listed += reservation("cores", "n02", "08:00", "12:00", cores="   NodeName=n02 CoreIDs=0-1")
    listed += reservation("cards", "n03", "08:00", "12:00", tres="cpu=2,gres/gpu=3")
    listed += reservation("firmware", "n[00-07],login", "11:00", "14:00", "MAINT,IGNORE_JOBS")
    listed += reservation("short", "n15", "13:00", "14:00", "TIME_FLOAT")
    listed += reservation("licences", "(null)", "08:00", "12:00", "ANY_NODES")
    for _ in range(2):
        report(slurm, listed, n00="mixed", n01="reserved", n02="reserved", n03="reserved", n15="reserved")
    assert Outage.objects.count() == 2 + 1 + 8
    assert plannable(company, "10:00", "11:30", "13:00", "14:00") == [128 - 19, 64, 64, 128]
    assert in_service("10:45", "11:15") == [128, 64]
    page = company.browser(company.admin).get(slurm.cluster.get_absolute_url(), follow=True)
    assert ("team &lt;b&gt;" in page.text, page.context["pools"][0]["down"]) == (True, 19)


def test_a_reservation_that_is_moved_or_deleted_keeps_its_past(company, slurm):
    def spans():
        return sorted(Outage.objects.values_list("starts_at", "ends_at"))

    began = timezone.now()
    later = reservation("later", "n01", "15:00", "16:00", "MAINT")
    report(slurm, reservation("now", "n00", "08:00", "12:00", "MAINT") + later, n00="maint")
    company.go_to("10:00")
    report(slurm, "")  # scontrol has failed.
    assert spans() == [(began, local("12:00")), (local("15:00"), local("16:00"))]
    report(slurm, reservation("later", "n01", "17:00", "18:00", "MAINT"))
    assert spans() == [(began, local("10:00")), (local("17:00"), local("18:00"))]
    cluster_remove(slurm.cluster, by=None)
    assert spans() == [(began, local("10:00"))]


def test_a_reservation_that_the_script_cannot_see_is_an_outage_without_an_end(company, slurm):
    report(slurm, NONE, n00="reserved", n01="mixed$")
    assert list(Outage.objects.values_list("ends_at", flat=True)) == [None, None]
    report(slurm, reservation("seen", "n[00-01]", "08:00", "12:00"), n00="reserved", n01="down$")
    assert Outage.objects.get(ends_at=None).node.name == "n01"


@pytest.mark.parametrize(
    ("repeats", "days"),
    [("", [27]), ("WEEKLY", [27, 3]), ("WEEKEND", [27, 28, 29]), ("WEEKDAY", [27, 30, 31, 1, 2, 3])],
)
def test_a_reservation_repeats_at_its_time_on_the_clock(repeats, days):
    zone = ZoneInfo("Europe/Berlin")  # The clocks go forward on 29 March 2026.
    start = instant(timezone.datetime(2026, 3, 27, 8, tzinfo=zone))
    found = occurrences(ObservedReservation("r", start, start + HOUR, {}, repeats=repeats), zone, start + 60)
    times = [timezone.datetime.fromtimestamp(each.start, zone) for each in found]
    assert [(each.day, each.hour) for each in times] == [(day, 8) for day in days]
    assert max(each.start for each in found) < start + 8 * DAY


def test_likely_starts_keep_clear_of_the_reservations_of_others(company, slurm):
    def waiting(key, hours, nodes=1, **fields):
        asked = {"tres_per_node": "gres:gpu:8", "NumNodes": str(nodes), "TimeLimit": f"{hours}:00:00"}
        return job(key, f"gres/gpu={8 * nodes}", Reason="ReqNodeNotAvail", **asked, **fields)

    listed = reservation("own", "n[00-01]", "08:00", "11:00")
    listed += reservation("firmware", "n[00-15]", "13:00", "15:00", "MAINT")
    listed += reservation("short", "n15", "14:00", "14:30", "TIME_FLOAT")
    jobs = [waiting("long", 6), waiting("inside", 1, 2, Reservation="own"), waiting("wide", 1, 15)]
    jobs += [waiting("too wide", 1, 3, Reservation="own"), waiting("too long", 6, ReqNodes="n15")]
    report(slurm, listed, [*jobs, waiting("brief", 1)])
    advise(now=timezone.now())
    now = timezone.now().replace(microsecond=0)
    assert dict(Advice.objects.values_list("key", "likely_start")) == {
        "long": local("15:00"),
        "inside": now,
        "wide": local("11:00"),
        "too wide": None,
        "too long": None,
        "brief": now,
    }


def test_a_job_on_a_drained_node_keeps_its_gpus_in_service(company, slurm):
    began = {"StartTime": str(instant(local("09:00"))), "TimeLimit": "2:00:00"}
    report(slurm, NONE, [running("1", "n00", "gres/gpu=6") | began], n00="draining", n01="drained")
    assert in_service("10:30", "11:15") == [128 - 10, 128 - 10, 128 - 16]


def test_an_outage_that_grows_leaves_the_time_before_as_it_was(company, slurm):
    slurm.nodes["n00"] = ("gpu:h100:7", "idle")
    slurm.sync()
    company.go_to("10:05")
    slurm.nodes["n00"] = ("gpu:h100:7", "down")
    slurm.sync()
    assert in_service("09:45", "10:30") == [127, 120, 120]


def test_nodes_whose_partition_is_down_are_in_service_and_take_no_job(company, slurm):
    nodes = [node(name, Available="down" if name < "n04" else "up") for name in slurm.nodes]
    cluster_sync(slurm.cluster, lambda: view_from("", "", packed(nodes)), timezone.now)
    assert (plannable(company, "10:00"), in_service("10:00", "10:15")) == ([96], [128])


def test_past_maintenance_covers_its_list_of_nodes(company, slurm, take):
    times = "2026-02-27 06:00", "2026-02-27 18:00"
    rows = [row("outage", *times, NodeList="n[02-05],login", State="MAINT", AllocTRES="", Comment="firmware")]
    rows.append(row("outage", *times, NodeList="n05", State="DOWN", AllocTRES=""))
    assert counts(take("history", sacct(row(1), *rows))) == [2, 0, 1, 0]
    assert in_service("2026-02-27 05:45", "2026-02-27 06:15") == [128, 96]
    assert {each.starts_at.date() for each in Outage.objects.all()} == {date(2026, 2, 27)}


def test_a_node_that_returns_takes_a_job_at_once(company, slurm):
    company.go_to("09:16")
    report(slurm, NONE, **dict.fromkeys(slurm.nodes, "drained"))
    submitted = company.submit("training", 8, 1)
    company.work()
    company.go_to("09:18")
    report(slurm, NONE)
    company.work()
    company.go_to("09:31")
    assert list(submitted.runs.values_list("state", "starts_at")) == [("running", local("09:18"))]


def test_the_plan_holds_no_other_gpus_for_a_job_that_will_get_reserved_ones_or_none(company, slurm):
    def waiting(key, **fields):
        return job(key, tres_per_node="gres:gpu:8", TimeLimit="20:00", **{"Account": "vision"} | fields)

    listed = reservation("own", "n00", "08:00", "18:00", "SPEC_NODES")
    listed += reservation("magnet", "n01", "08:00", "18:00", "SPEC_NODES,MAGNETIC")
    jobs = [
        waiting("asks", Reservation="own"),
        waiting("drawn", ReqNodes="n01"),
        waiting("plain", ReqNodes="n03"),
    ]
    jobs += [waiting("stranger", ReqNodes="n01", Account="x"), waiting("never", ReqNodes="n02")]
    report(slurm, listed, jobs, n02="drained")
    advise(now=timezone.now())
    starts = dict(Advice.objects.values_list("key", "likely_start"))
    assert (starts["drawn"] <= timezone.now(), starts["stranger"]) == (True, local("18:00"))
    planned = Advice.objects.filter(job__in=company.plan().placements)
    assert sorted(planned.values_list("key", flat=True)) == ["plain", "stranger"]
    browser = company.browser(company.admin)
    for path in ("/", "/jobs/", "/advice/", Advice.objects.get(key="never").job.get_absolute_url()):
        page = browser.get(path, follow=True)
        assert (page.status_code, "2027" in page.text) == (200, False)


def test_a_job_that_is_submitted_by_hand_fits_before_maintenance_or_says_why_it_waits(company, slurm):
    report(slurm, reservation("firmware", "n[00-15]", "11:15", "12:00", "MAINT"))
    short, long = company.submit("training", 8, 1.5), company.submit("training", 8, 5)
    company.plan()
    api = company.api(company.admin)
    script = api.get(f"/api/v1/jobs/{short.pk}/launch/", {"backend": "slurm"}).content.decode()
    assert ("--time=180" in script, "--time-min=100" in script) == (True, True)
    assert "with 128 GPUs out of service" in company.browser(company.admin).get(long.get_absolute_url()).text
    outage = f"/api/v1/outages/{Outage.objects.first().pk}/"
    for answer in (api.patch(outage, {"note": "mine"}, format="json"), api.delete(outage)):
        assert (answer.status_code, "Change it there" in answer.text) == (409, True)
    for time, is_editable in (("11:30", False), ("12:05", True)):
        company.go_to(time)
        listed = company.browser(company.admin).get("/fleet/outages/").text
        assert (">Edit<" in listed, "Change it in Slurm" in listed) == (is_editable, not is_editable)


@pytest.fixture
def pages(company, slurm):
    began = {"StartTime": str(instant(local("09:00"))), "TimeLimit": "2:00:00"}
    jobs = [running(name, name, "gres/gpu=6") | began for name in ("n00", "n01")]
    listed = reservation("team", "n00", "08:00", "12:00")
    listed += reservation("firmware", "n[00-15]", "14:00", "16:00", "MAINT")
    report(slurm, listed, jobs, n01="draining", n02="drained")
    company.plan()
    browser = company.browser(company.admin)
    return {path: browser.get(path).text for path in ("/fleet/", "/fleet/outages/")}


@pytest.fixture
def after_a_failure(company, slurm):
    began = {"StartTime": str(instant(local("09:00"))), "TimeLimit": "2:00:00"}
    stays, lost = (running(name, name, "gres/gpu=6") | began for name in ("n00", "n01"))
    report(slurm, NONE, [stays, lost])
    company.go_to("09:20")
    lost |= {"State": "NODE_FAIL", "EndTime": str(instant(local("09:20")))}
    report(slurm, NONE, [stays, lost], n01="down")
    company.plan()
    return {"/fleet/": company.browser(company.admin).get("/fleet/").text}


def test_the_map_does_not_count_the_gpus_of_a_job_that_has_just_lost_its_node(after_a_failure, page):
    page.goto(f"{serve_pages(page, after_a_failure)}fleet/")
    expect(page.locator("[data-pool] [data-busy]").first).to_have_text("6 of 120 busy")


def test_the_map_counts_reserved_and_draining_gpus_as_in_service(pages, page):
    page.goto(f"{serve_pages(page, pages)}fleet/")
    pool = page.locator("[data-pool]").first
    expect(pool.locator("[data-busy]")).to_have_text("12 of 118 busy")
    expect(pool.locator("li")).to_have_text(
        ["Down or drained: 16 GPUs, nodes n01 and n02", "Restricted: 8 GPUs, node n00"]
    )
    assert "Restricted" in pages["/fleet/outages/"]
