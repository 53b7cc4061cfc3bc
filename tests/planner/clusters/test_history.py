"""Importing sacct's history. All data is invented."""

from datetime import date
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import InternalRate
from billing.services.months import month_close
from core.imports.tables import Options
from core.models import User
from core.services import audit
from core.slots import HOUR, instant
from fleet.backends.slurm.collect import ALL_SACCT, packed
from fleet.models import Account, Outage, Site
from fleet.services.clusters import cluster_remove, report_token_create
from planner.dashboard.finished_periods import record_finished_periods
from planner.dashboard.selectors import load_days
from planner.models import FinishedPeriod, Job, PlanningRules, Replay, Run, SchedulerJob
from planner.simulation.replay.logs import read_log
from planner.simulation.replay.recent_jobs import recent_jobs
from planner.usage.utilization import use_since
from tests.company import fresh, local
from tests.planner.advice.clusters import Observed
from tests.planner.clusters import test_sync

slurm = test_sync.slurm


def row(key, start="2026-02-27 10:00", end="2026-02-27 12:00", submit=None, gpus=8, **fields):
    times = {"Submit": submit or start, "Start": start, "End": end}
    usual = {
        "JobID": str(key),
        "JobName": "train",
        "User": "ada",
        "Account": "language",
        "State": "COMPLETED",
    }
    usual |= {"Timelimit": "08:00:00", "AllocTRES": f"cpu=8,gres/gpu={gpus}", "NodeList": "n00"}
    usual |= {name: at if at == "Unknown" else str(instant(local(at))) for name, at in times.items()}
    return dict.fromkeys(ALL_SACCT.split(), "") | usual | fields


def sacct(*rows):
    return "".join("|".join(cells) + "\n" for cells in [rows[0], *(each.values() for each in rows)])


def counts(report):
    assert report["errors"] == []
    return [report["summary"][name] for name in ("new", "changed", "unchanged", "skipped")]


def charges(company, by, month="2026-02"):
    answer = company.api(company.admin).get("/api/v1/reports/chargeback/", {"month": month, "by": by}).json()
    return [(each["payer"], each[by], each["amount"]) for each in answer["tables"].get("eur", [])]


def test_utilization_chargeback_run_times_and_replay_work_at_once(company, slurm, take):
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal(2))
    slurm.show("90", "PENDING", "", Name="train", Account="language", TimeLimit="8:00:00")
    slurm.show("91", "PENDING", "", Name="old", SubmitTime=instant(local("2026-02-26 08:00")))
    slurm.sync()
    company.plan()
    record_finished_periods(now=timezone.now())  # From before the pool was added.
    for _ in range(6):
        company.refresh()
    rows = [row(key, NodeList=f"n0{key}", WCKey="*atlas") for key in range(8)]
    rows.append(row(8, NodeList="n[08-09]", gpus=16, User="bob", Account="x", Comment="a|b\nproject=borg"))
    preview = take("history", sacct(*rows), apply=False)
    assert (counts(preview), preview["summary"]["gpu_hours"], Run.objects.count()) == ([9, 0, 0, 0], 160, 0)
    assert not User.with_stand_ins.filter(username="ada").exists()
    take("history", sacct(*rows))

    for _ in range(2):  # As a request computes it, and as the worker stores it.
        days = load_days(company.admin, date(2026, 2, 27), now=timezone.now())
        assert days.summary.ours.own_busy == pytest.approx(160 / (128 * 24))
        assert len(days.schedule.runs) == 9
        record_finished_periods(now=timezone.now())
        for _ in range(6):
            company.refresh()
    assert FinishedPeriod.objects.filter(first_day=date(2026, 2, 27)).exists()
    assert (
        use_since(company.admin, instant(local("2026-02-20 00:00")), timezone.now()).total.allocated_hours
        == 160
    )
    assert charges(company, "owner") == [("Language", "ada", "256.00"), ("Vision", "bob", "64.00")]
    assert charges(company, "project") == [("Language", "atlas", "256.00"), ("Vision", "borg", "64.00")]
    assert 2 <= Job.objects.get(scheduler_jobs__key="90").expected_hours < 4
    _, arrivals = recent_jobs(timezone.now(), PlanningRules.load())
    trained = [
        each.seconds * each.gpus / company.h100.speed / HOUR for each in arrivals if each.name == "train"
    ]
    assert sum(trained[:9]) == pytest.approx(160, rel=0.001)
    browser, job = company.browser(company.admin), Job.objects.get(project="borg")
    for path in (job.get_absolute_url(), "/jobs/?owner=bob", "/runs/?owner=bob"):
        assert "bob" in browser.get(path).text
    assert counts(take("history", browser.get("/files/history/export.csv").content)) == [0, 0, 9, 0]


@pytest.mark.parametrize(
    ("column", "year", "month"),
    [("Timelimit", "365-00:00:00", "30-00:00:00"), ("TimelimitRaw", "525600", "43200")],
)
def test_the_year_that_backfilling_gives_a_job_is_no_time_limit(slurm, take, column, year, month):
    slurm.sync()
    rows = [row(key, **{"Timelimit": "", column: limit}) for key, limit in enumerate((year, month))]
    assert counts(take("history", sacct(*rows))) == [2, 0, 0, 0]
    assert dict(Job.objects.values_list("scheduler_jobs__key", "hours")) == {"0": None, "1": 30 * 24}


def test_past_outages_take_gpus_out_of_service_once(company, slurm, take):
    def outage(node, state, start="2026-02-27 06:00", end="2026-02-27 18:00"):
        return row("outage", start, end, NodeList=node, State=state, AllocTRES="", Comment="fan")

    def busy():
        record_finished_periods(now=timezone.now())
        for _ in range(6):
            company.refresh()
        return load_days(company.admin, date(2026, 2, 27), now=timezone.now()).summary.ours.own_busy

    company.plan()
    assert "It lists no outages" in str(take("history", sacct(row(1))))
    assert busy() == pytest.approx(16 / (128 * 24))
    rows = [outage("n05", "DOWN*"), outage("n05", "DRAIN", "2026-02-27 12:00", "2026-02-28 00:00")]
    rows += [outage("n06", "IDLE~"), outage("login", "DOWN")]
    assert counts(take("history", sacct(*rows))) == [2, 0, 0, 2]
    assert counts(take("history", sacct(*rows))) == [0, 0, 2, 2]
    assert busy() == pytest.approx(16 / (128 * 24 - 8 * 18))
    backwards = outage("n07", "DOWN", end="2026-02-26 06:00")
    assert "ends before it starts" in str(take("history", sacct(backwards), apply=False)["errors"])


def test_each_attempt_counts_once(company, slurm, take):
    first = row(1, end="2026-02-27 11:00", State="REQUEUED")
    second = row(1, "2026-02-27 11:30", submit="2026-02-27 11:00")
    reused = row(1, "2026-03-01 10:00", "2026-03-01 11:00", User="bob", State="CANCELLED by 5")
    others = [row("1.batch"), row(2, end="Unknown", State="RUNNING"), row(3, AllocTRES="cpu=1"), first]
    assert counts(take("history", sacct(first, second, *others))) == [2, 0, 0, 4]
    assert counts(take("history", sacct(second, reused))) == [1, 0, 1, 0]
    jobs = Job.objects.order_by("pk")
    assert [(job.state, [run.state for run in job.runs.order_by("starts_at")]) for job in jobs] == [
        ("completed", ["retryable", "completed"]),
        ("cancelled", ["cancelled"]),
    ]


def test_what_the_collector_saw_or_sees_later_counts_once(company, slurm, take):
    for key in "123":
        slurm.show(key, nodes=f"n0{key}", start="09:00")
    slurm.show("4", "PENDING", "")
    slurm.sync()
    company.go_to("10:00")
    slurm.show("1", "COMPLETED", "n01", end="09:40")
    del slurm.jobs["2"]
    slurm.sync()
    company.go_to("10:30")
    rows = [
        row(1, "09:00", "09:40"),
        row(2, "09:00", "09:30", State="TIMEOUT"),
        row(3, "09:00", "10:10", NodeList="n03"),
        row(4, "10:05", "10:10"),
        row(5, "10:10", "10:20"),
        row(6, "10:20", "10:29"),
    ]
    assert counts(take("history", sacct(*rows))) == [2, 3, 0, 1]
    slurm.jobs, slurm.sacct = {}, packed(rows)
    slurm.show("6", "COMPLETING", start="10:20")
    slurm.sync()
    assert counts(take("history", sacct(*rows))) == [0, 0, 6, 0]
    stored = Run.objects.values_list("job__scheduler_jobs__key", "starts_at", "ends_at", "owner__username")
    assert sorted((key, instant(start), instant(end), name) for key, start, end, name in stored) == [
        (each["JobID"], int(each["Start"]), int(each["End"]), "ada") for each in rows
    ]
    assert SchedulerJob.objects.get(key="2").job.state == "failed"


def test_the_pool_comes_from_the_nodes_or_the_type_or_the_partition(company, slurm, take):
    slurm.nodes["a1"] = ("gpu:a100:4", "idle")
    slurm.sync()
    slurm.cluster.pools.filter(gpu_type__name="A100").update(partition="old")
    rows = [
        row(1, NodeList="a1,n00", gpus=12),
        row(2, NodeList="gone", AllocTRES="gres/gpu:a100=2,gres/gpu=2"),
        row(3, NodeList="gone", Partition="old", gpus=3),
        row(4, NodeList="gone"),
        row(5, NodeList="gone", AllocTRES="gres/gpu:v100=2,gres/gpu=2"),
    ]
    assert counts(take("history", sacct(*rows))) == [3, 0, 0, 2]
    assert counts(take("history", sacct(*rows))) == [0, 0, 3, 2]
    stored = sorted(Run.objects.values_list("pool__gpu_type__name", "num_gpus"))
    assert stored == [("A100", 2), ("A100", 3), ("A100", 4), ("H100", 8)]


def test_local_times_are_the_sites_and_another_zone_is_noticed(company, slurm, take):
    Site.objects.filter(pk=company.north.pk).update(time_zone="America/New_York")
    night = {"Submit": "2025-11-02T01:40:00", "Start": "2025-11-02T01:50:00", "End": "2025-11-02T01:10:00"}
    take("history", sacct(row(1, **night), row(2)))
    run = Run.objects.earliest("starts_at")
    assert (run.starts_at, run.ends_at) == (local("2025-11-02 06:50"), local("2025-11-02 07:10"))
    in_berlin = row(2, Submit="Unknown", Start="2026-02-27T10:00:00", End="2026-02-27T12:00:00")
    assert "6 h off" in take("history", sacct(in_berlin))["errors"][0]["message"]


def test_a_closed_month_stays_as_it_is(company, slurm, take):
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal(2))
    take("history", sacct(row(1)))
    month_close(date(2026, 2, 1), by=None, now=timezone.now())
    User.objects.create_user("lovelace", unix_user="ada")
    assert charges(company, "owner", "2026-03") == []
    User.objects.create_user("ada")
    take("history", sacct(row(2, gpus=1)))
    assert charges(company, "owner") == [("Language", "ada", "32.00")]
    assert charges(company, "owner", "2026-03") == [("Language", "lovelace", "4.00")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"End": "soon"}, "End"),
        ({"End": "2026-02-27T09:00:00"}, "before it starts"),
        ({"End": "2026-03-04T09:00:00"}, "future"),
        ({"State": "fine"}, "no state"),
        ({"NodeList": "n[1-999999]"}, "limit"),
    ],
)
def test_a_faulty_row_is_named_and_nothing_is_imported(slurm, take, fields, cause):
    (error,) = take("history", sacct(row(1), row(2, **fields), row(3)))["errors"]
    assert (error["row"], cause in error["column"] + error["message"], Job.objects.count()) == (3, True, 0)


def test_the_cluster_is_chosen_on_upload(company, slurm, take, tmp_path, settings):
    settings.DATA_FOLDER = tmp_path
    test_sync.Slurm(company, "Other", audit.save(Site(name="South"), by=None)).sync()
    assert "Other or Slurm" in take("history", sacct(row(1)))["errors"][0]["message"]
    assert (
        "AccountingStorageTRES"
        in take("history", sacct(row(1, gpus=0)), cluster="other")["errors"][0]["message"]
    )
    api = company.api(company.admin)
    with (tmp_path / "file").open("w+") as file:
        file.write(sacct(row(1)))
        file.seek(0)
        upload = api.post(
            "/api/v1/uploads/", {"kind": "history", "cluster": "other", "file": file}, "multipart"
        )
    api.post(f"/api/v1/uploads/{upload.json()['id']}/apply/")
    assert Run.objects.get().pool.site.name == "South"


def test_another_clusters_history_is_refused(company, slurm, take):
    report = take("history", sacct(row(1, NodeList="far[1-2]"), row(2, NodeList="far3")))
    assert "none of this file's nodes, such as far1" in report["errors"][0]["message"]
    assert not Run.objects.exists()


@pytest.mark.parametrize(("day", "team"), [("2026-03-09", "language"), ("2026-03-11", "vision")])
def test_a_mapping_that_is_corrected_in_the_first_week_takes_its_history_along(
    company, slurm, take, day, team
):
    mapping = audit.save(Account(cluster=slurm.cluster, name="Lang", team=company.vision), by=None)
    take("history", sacct(row(1, Account="lang")))
    company.go_to(f"{day} 12:00")
    mapping.team = company.language
    audit.save(mapping, by=None)
    assert Run.objects.get().team.slug == team


def test_a_cluster_that_is_removed_and_connected_again_counts_its_jobs_once(company, slurm, take):
    take("history", sacct(row(1)))
    slurm.show("7", start="09:00")
    slurm.show("8", start="09:00", nodes="n01")
    slurm.sync()
    cluster_remove(fresh(slurm.cluster), by=None)
    company.go_to("09:30")
    again = test_sync.Slurm(company)
    again.jobs = slurm.jobs
    again.show("8", "COMPLETED", "n01", end="09:20")
    again.sync()
    assert counts(take("history", sacct(row(1)))) == [0, 0, 1, 0]
    assert sorted(Run.objects.values_list("job__name", "state")) == [
        ("7", "running"),
        ("8", "completed"),
        ("train", "completed"),
    ]


def test_a_report_with_another_clusters_token_changes_nothing(company, slurm):
    south = Observed(company, audit.save(Site(name="South"), by=None), h100=2)
    south.sync()
    slurm.token = report_token_create(south.cluster, by=None)
    assert "It lists the nodes of Slurm, and none of South Slurm" in slurm.post().text
    assert (south.cluster.pools.get().gpus, Outage.objects.count()) == (16, 0)


def test_the_replay_page_needs_no_file_once_there_is_a_history(company, slurm, take):
    browser = company.browser(company.planner)
    assert "No run is on record" in browser.post("/replays/", {"gpu_type": "A100"}).text
    take("history", sacct(row(1), row(2, "2026-02-20 10:00", "2026-02-20 11:00")))
    assert browser.post("/replays/", {"gpu_type": "A100"}).status_code == 302
    asked = Replay.objects.get()
    (job,) = read_log(asked.log_name, asked.log_path, Options()).jobs
    assert (job.submit, job.seconds, job.gpus, job.limit, job.team) == (
        10 * HOUR,
        4 * HOUR,
        8,
        16 * HOUR,
        "language",
    )
