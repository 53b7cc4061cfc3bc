"""What a scheduler shows, through the route that Slurm's script posts to."""

import random
import subprocess
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from core.models import Team, User
from core.services import audit
from core.slots import instant
from fleet.backends.kubernetes.parse import view_from
from fleet.backends.slurm.collect import ALL_SQUEUE, FIELD, NAMED, RECORD
from fleet.metrics.readings import TICK, Labels
from fleet.models import Cluster, Node, Outage, Site
from fleet.services.clusters import cluster_save, report_token_create
from planner.clusters.adherence import adherence
from planner.models import Job, ReplanRequest, Run, SchedulerJob, Solve
from planner.plans.replanning import replan_if_due
from planner.runs.tick import follow_clock
from planner.usage.attribution import Attributor
from tests.company import ITERATIONS, fresh, local, runs


class Slurm:
    """North's 128 H100, as 16 nodes."""

    def __init__(self, company, name="Slurm", site=None):
        self.cluster = cluster_save(
            Cluster(name=name, site=site or company.north, default_team=company.vision), by=None
        )
        self.token, self.jobs, self.sacct = report_token_create(self.cluster, by=None), {}, ""
        self.nodes = {f"n{index:02}": ("gpu:h100:8(S:0-1)", "idle") for index in range(16)}

    def show(self, key, state="RUNNING", nodes="n00", gpus=8, start=None, end=None, **fields):
        times = {name: instant(local(at)) for name, at in (("StartTime", start), ("EndTime", end)) if at}
        self.jobs[key] = {
            "JobArrayID": key,
            "StartTime": instant(timezone.now()),
            "Name": key,
            "TimeLimit": "2:00:00",
        } | self.jobs.get(key, {})
        self.jobs[key] |= {
            "State": state,
            "NodeList": nodes,
            "tres-alloc": f"cpu=1,gres/gpu={gpus},gres/gpu:h100={gpus}",
            **times,
            **fields,
        }

    def post(self, **outputs):
        def lines(rows):
            return "".join(FIELD.join(map(str, row)) + FIELD + RECORD + "\n" for row in rows)

        names = [*ALL_SQUEUE.split(), "Allocation"]
        jobs = ([job.get(name, "N/A") for name in names] for job in self.jobs.values())
        squeue = lines([[NAMED, *names], *jobs])
        sinfo = lines(
            [name, "gpu*", gres, "gpu:0", state, "none"] for name, (gres, state) in self.nodes.items()
        )
        body = {"squeue": squeue, "sinfo": sinfo, "sacct": self.sacct} | outputs
        return Client().post(
            "/api/v1/slurm-reports/",
            body,
            "application/json",
            headers={"Authorization": f"Bearer {self.token}"},
        )

    def sync(self):
        answer = self.post()
        assert answer.status_code == 204, answer.content


@pytest.fixture
def slurm(company):
    company.stop_renting()
    slurm = Slurm(company)
    slurm.sync()
    return slurm


def own_gpus(company, slot):
    gpus = next(pool["gpus"] for pool in company.plan().scenario["pools"] if pool["purchase"] == "own")
    return gpus[slot] if isinstance(gpus, list) else gpus


def test_real_nodes_take_the_places_of_a_typed_pool_and_more_enlarge_it(company, slurm):
    assert (fresh(company.pool).gpus, Node.objects.filter(name="n15").count()) == (128, 1)
    slurm.nodes |= {
        "n16": ("gpu:h100:8", "idle"),
        "a1": ("gpu:a100:4", "idle"),
        "mig": ("gpu:1g.5gb:7", "idle"),
    }
    slurm.sync()
    assert sorted(pool.gpus for pool in slurm.cluster.pools.all()) == [4, 136]
    assert "mig" in fresh(slurm.cluster).warnings[0]


def test_nodes_that_are_drained_down_smaller_or_unlisted_are_outages_until_they_return(company, slurm):
    company.submit()
    healthy = dict(slurm.nodes)
    slurm.nodes |= {
        "n01": ("gpu:h100:8", "drained"),
        "n02": ("gpu:h100:8", "idle*"),
        "n03": ("gpu:h100:7", "idle"),
    }
    del slurm.nodes["n04"]
    slurm.sync()
    assert own_gpus(company, 2) == 128 - 25
    slurm.nodes = healthy
    slurm.sync()
    assert (own_gpus(company, 2), Outage.objects.filter(ends_at=None).count()) == (128, 0)


def test_a_real_start_and_end_replace_the_assumed_ones(company, slurm):
    job = company.submit(gpus=16)
    company.plan()
    company.go_to("09:21")
    slurm.show("7", nodes="n[03-04]", gpus=16, start="09:20", Comment=f"gpuplan:{job.pk}")
    slurm.sync()
    company.go_to("12:00")
    assert fresh(job).state == "running"
    slurm.show("7", "COMPLETED", "n[03-04]", 16, end="11:50")
    slurm.sync()
    (run,) = runs(job)
    assert (run.planned_start, run.starts_at, run.ends_at, run.end_confirmed) == (
        local("09:15"),
        local("09:20"),
        local("11:50"),
        True,
    )
    figures, (section,) = adherence(company.lead, 7, timezone.now())
    assert ([figure.value for figure in figures[:3]], section.rows[0]["length"]) == (
        ["100\u202f%", "100\u202f%", "5 min"],
        125,
    )


def test_a_planned_job_that_never_shows_up_gives_its_gpus_back_once(company, slurm):
    job = company.submit()
    for time in ("09:20", "09:30", "10:00", "11:00"):
        company.plan()
        company.go_to(time)
        slurm.sync()
    assert ([run.trust for run in runs(job)], fresh(job).state) == (["dismissed"], "waiting")
    assert company.news().count("finetune has not started") == 1


def test_an_assumed_run_gives_way_at_once_to_jobs_that_really_have_its_gpus(company, slurm):
    job = company.submit(gpus=128)
    company.plan()
    company.go_to("09:16")
    slurm.show("1", Account="language")
    slurm.sync()
    assert (fresh(job).state, Job.objects.get(is_external=True).team) == ("waiting", company.language)
    assert company.plan().placements[job.pk].start == instant(local("11:30"))


def test_the_same_report_twice_changes_nothing(company, slurm):
    slurm.show("1")
    slurm.show("2", "PENDING", "")
    slurm.show("3", "PENDING", "", Reason="Dependency")
    slurm.show("4", nodes="cpu1", gpus=0)
    slurm.sync()
    company.plan()
    slurm.sync()
    assert (sorted(Job.objects.values_list("name", "state")), ReplanRequest.objects.count()) == (
        [("1", "running"), ("2", "waiting")],
        0,
    )


def test_a_job_is_linked_by_its_name_or_later_by_its_id(company, slurm):
    named, late = company.submit(gpus=8, name="tune"), company.submit(gpus=8)
    slurm.show("1", Name="tune", Account="language")
    slurm.show("2", nodes="n01")
    slurm.sync()
    company.api(company.lead).patch(f"/api/v1/jobs/{late.pk}/", {"scheduler_id": "2"})
    slurm.sync()
    assert set(Run.objects.filter(state="running").values_list("job", flat=True)) == {named.pk, late.pk}


def test_an_id_links_a_job_only_in_its_own_cluster(company, slurm):
    south = audit.save(Site(name="South"), by=None)
    other = Slurm(company, "Other", south)
    other.sync()
    here, there = (company.submit(gpus=8, sites=[company.north]), company.submit(gpus=8))
    for job, given in ((here, "1"), (there, "other:2")):
        Job.objects.filter(pk=job.pk).update(scheduler_id=given)
    for cluster in (other, slurm):
        cluster.show("1")
        cluster.show("2", nodes="n01")
    for cluster in (other, slurm, other):
        cluster.sync()
    own = SchedulerJob.objects.filter(job__is_external=False)
    assert set(own.values_list("cluster__name", "key", "job")) == {
        ("Slurm", "1", here.pk),
        ("Other", "2", there.pk),
    }


def test_the_part_of_a_job_in_another_pool_shares_its_fate(company, slurm):
    slurm.nodes["a1"] = ("gpu:a100:8", "idle")
    for key in "12":
        slurm.show(key, nodes="n00,a1", gpus=4, Allocation="n00=gpu:h100:3 a1=gpu:a100:1")
    slurm.sync()
    assert sorted(Run.objects.values_list("num_gpus", flat=True)) == [1, 1, 3, 3]
    company.go_to("09:30")
    slurm.show("1", "PENDING", "", gpus=4)
    slurm.show("2", "COMPLETING", "n00", gpus=4)
    slurm.sync()
    slurm.show("2", "TIMEOUT", "n00,a1", gpus=4, end="09:30")
    slurm.sync()
    assert sorted(Job.objects.values_list("name", "state")) == [
        *[("1", "cancelled"), ("1", "waiting")],
        *[("2", "failed")] * 2,
    ]


def test_the_metrics_of_an_arrays_task_are_found_by_its_raw_id(company, slurm):
    slurm.show("17_3", "PENDING", "", gpus=1, JobID="17")
    slurm.sync()
    slurm.show("17_3", gpus=1, JobID="21")
    slurm.show("17_4", gpus=1, JobID="17")
    slurm.sync()
    at = instant(local("09:10"))
    attributor = Attributor(at, at + 300)
    for raw_id, name in (("21", "17_3"), ("17", "17_4")):
        found = attributor.attribute([Labels("GPU-1", host="n00", hpc_job=raw_id)], at // TICK)
        assert found.owner.run_id == Run.objects.get(job__name=name).pk


def test_users_own_their_jobs_with_or_without_an_account(company, slurm):
    ada, bob, eve = (company.person(name) for name in ("ada.l", "bob", "eve"))
    User.objects.filter(pk=ada.pk).update(unix_user="bob")
    User.objects.filter(pk=eve.pk).update(email="Eve@example.org")
    slurm.show("4", nodes="n04")
    slurm.sync()  # An older script names no user.
    for key, name in enumerate(("bob", "eve@example.org", "carol", "dan"), start=1):
        slurm.show(str(key), nodes=f"n0{key}", UserName=name, WCKey="*atlas")
    slurm.show("3", nodes="n03", Comment="try 2, project=borg")
    slurm.sync()

    def owners():
        jobs = company.api(company.admin).get("/api/v1/jobs/").json()["results"]
        shown = sorted((job["name"], job["submitted_by"], job["project"]) for job in jobs)
        assert shown == sorted(Run.objects.values_list("job__name", "owner__username", "project"))
        return [row[1:] for row in shown]

    assert owners() == [("ada.l", "atlas"), ("eve", "atlas"), ("carol", "borg"), ("dan", "atlas")]
    api = company.api(company.admin)
    assert "carol" not in api.get("/api/v1/users/").text
    assert not User.with_stand_ins.get(username="carol").has_usable_password()
    assert api.post("/api/v1/users/", {"username": "carol", "role": "member"}).status_code == 201
    assert api.patch(f"/api/v1/users/{bob.pk}/", {"unix_user": "dan"}).status_code == 200
    assert [name for name, _ in owners()] == ["ada.l", "eve", "carol", "bob"]
    assert Job.objects.get(name="3").submitted_by == User.objects.get(username="carol")
    slurm.show("1", "FAILED", "n01", end="09:05")
    slurm.sync()
    assert company.news(ada) == []


def test_a_job_that_came_and_went_between_two_reports_is_recorded_once_from_sacct(company, slurm):
    company.go_to("09:30")
    for key, start, end in (("8", "07:00", "08:00"), ("9", "09:10", "09:20")):
        times = [instant(local(at)) for at in (start, start, end)]
        cells = [key, "CANCELLED by 5", "x", *times, "01:00:00", "gres/gpu=2", "n01", "two\nlines", ""]
        slurm.sacct += FIELD.join(map(str, cells)) + FIELD + "\n"
    slurm.sync()
    slurm.sync()
    run = Run.objects.get()
    assert (run.job.state, run.num_gpus, run.starts_at, run.ends_at) == (
        "cancelled",
        2,
        local("09:10"),
        local("09:20"),
    )


def test_a_stale_cluster_is_flagged_and_its_jobs_go_on(company, slurm):
    slurm.show("1")
    slurm.sync()
    assert "last seen" not in company.browser(company.lead).get("/jobs/").text
    company.go_to("15:00")
    assert "Slurm was last seen today 09:05" in company.browser(company.lead).get("/jobs/").text
    assert Run.objects.get().ends_at > timezone.now()


def test_a_broken_report_changes_nothing_and_the_token_opens_nothing_else(company, slurm):
    slurm.show("1")
    slurm.sync()
    for outputs, cause in (({"sinfo": ""}, "no node"), ({"squeue": f"2{FIELD}RUNNING"}, "cut off")):
        assert cause in slurm.post(**outputs).json()["detail"]
        assert cause in fresh(slurm.cluster).error
    assert (Run.objects.get().state, Outage.objects.count()) == ("running", 0)
    assert (
        Client().get("/api/v1/jobs/", headers={"Authorization": f"Bearer {slurm.token}"}).status_code == 401
    )
    assert company.api(company.admin).post("/api/v1/slurm-reports/", {}).status_code == 401


def test_a_kubernetes_token_is_never_shown_nor_sent_to_a_new_address(company):
    api = company.api(company.admin)
    fields = {
        "name": "k",
        "kind": "kubernetes",
        "site": "north",
        "default_team": "vision",
        "address": "https://127.0.0.1:1",
    }
    route = f"/api/v1/clusters/{api.post('/api/v1/clusters/', fields | {'token': 'hush'}).json()['id']}/"
    assert api.patch(route, {"address": "https://127.0.0.1:2"}).status_code == 400
    assert api.patch(route, {"name": "K"}).status_code == 200
    pages = [
        company.browser(company.admin).get(path).text
        for path in (route, "/fleet/clusters/1/", "/settings/changes/")
    ]
    assert (Cluster.objects.get().token, any("hush" in page for page in pages)) == ("hush", False)


def test_names_and_arguments_stay_text_in_what_is_submitted(company, slurm):
    job = company.submit(
        gpus=12, name='a"; touch x #SBATCH --qos=high', command=["printf", "%s", "$(id) `id` '"]
    )
    company.plan()
    route, api = f"/api/v1/jobs/{job.pk}/launch/?backend=", company.api(company.lead)
    script = api.get(f"{route}slurm").json()["script"]
    assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:h100:6", "#SBATCH --begin=2026-03-03T09:15"} < set(
        script.splitlines()
    )
    assert subprocess.run(["bash"], input=script, text=True, capture_output=True).stdout == "$(id) `id` '"
    manifest = api.get(f"{route}kubernetes").json()
    assert manifest["spec"]["template"]["spec"]["containers"][0]["command"][2] == "$$(id) `id` '"
    assert manifest["metadata"]["name"] == f"a-touch-x-sbatch-qoshigh-{job.pk}"


@pytest.mark.parametrize("seed", range(2))
def test_whatever_the_scheduler_does_the_runs_hold_exactly_its_gpus(company, slurm, seed):
    chance, ours = (
        random.Random(seed),
        [company.submit("training", 8, 0.5, name=f"ours-{index}") for index in range(5)],
    )
    for step in range(40):
        company.clock.shift(timedelta(minutes=chance.choice([1, 7, 40])))
        follow_clock(now=timezone.now())
        held = {job["NodeList"]: key for key, job in slurm.jobs.items() if job["State"] == "RUNNING"}
        node, now = f"n{chance.randrange(6):02}", instant(timezone.now())
        if node not in held:
            pending = [key for key, job in slurm.jobs.items() if job["State"] == "PENDING"]
            claim = chance.choice(["", f"gpuplan:{chance.choice(ours).pk}"])
            slurm.show(
                chance.choice([*pending, str(step)]),
                nodes=node,
                gpus=chance.choice([2, 8]),
                StartTime=now - 30,
                Comment=claim,
            )
        elif (
            fate := chance.choice(["COMPLETED", "TIMEOUT", "CANCELLED", "PENDING", "gone", "drain"])
        ) == "gone":
            del slurm.jobs[held[node]]
        elif fate == "drain":
            slurm.nodes[node] = ("gpu:h100:8", chance.choice(["draining", "mixed"]))
        else:
            slurm.show(held[node], fate, node * (fate != "PENDING"), EndTime=now - 10)
        slurm.sync()
        if step % 4 == 0:
            replan_if_due(timezone.now, iterations=ITERATIONS)
            assert not Solve.objects.exclude(error="").exists()
        real = Run.objects.filter(state="running", trust="confirmed")
        expected = [int(job["tres-alloc"][-1]) for job in slurm.jobs.values() if job["State"] == "RUNNING"]
        assert sorted(real.values_list("num_gpus", flat=True)) == sorted(expected)
        assert len({run.job_id for run in real}) == len(expected)
        assert all(run.ends_at >= run.starts_at for run in Run.objects.all())


def test_a_job_that_waits_in_the_scheduler_is_not_rented_nor_cancelled_here(company, slurm):
    Team.objects.update(may_rent=True)
    slurm.show("1", nodes="n[00-15]", gpus=128, TimeLimit="20:00:00")
    job = company.submit(gpus=8)
    slurm.sync()
    assert company.plan().rent > 0
    slurm.show("2", "PENDING", "", Comment=f"gpuplan:{job.pk}")
    slurm.sync()
    assert company.plan().rent == 0
    assert (
        "Cancel it there" in company.api(company.lead).post(f"/api/v1/jobs/{job.pk}/cancel/").json()["detail"]
    )


def test_a_job_that_vanished_gets_its_real_end_when_that_comes(company, slurm):
    job = company.submit(gpus=8)
    slurm.show("1", Comment=f"gpuplan:{job.pk}")
    slurm.sync()
    company.go_to("09:40")
    slurm.post(squeue="")
    assert fresh(job).state == "unknown"
    slurm.show("1", "FAILED", end="09:30")
    slurm.sync()
    assert [(run.job, run.state, run.ends_at) for run in Run.objects.all()] == [
        (job, "failed", local("09:30"))
    ]


def test_labelled_inference_counts_once_and_in_full(company, slurm):
    profile = company.submit("inference", 16, None)
    slurm.show("1", nodes="n[00-04]", gpus=40, Comment=f"gpuplan:{profile.pk}")
    slurm.sync()
    company.plan()
    company.go_to("09:20")
    slurm.sync()
    assert sorted(Run.objects.filter(state="running").values_list("num_gpus", flat=True)) == [16, 24]


def test_an_outside_job_waits_for_its_type_of_gpu_and_holds_nothing_once_it_is_held(company, slurm):
    slurm.nodes |= {"a1": ("gpu:a100:8", "idle"), "r1": ("gpu:4090:8", "idle")}
    slurm.show("1", "PENDING", "", **{"tres-per-node": "gres:gpu:a100:8"})
    slurm.sync()
    company.plan()
    assert (Job.objects.get().planned_pool.gpu_type.name, slurm.cluster.pools.count()) == ("A100", 3)
    slurm.show("1", "PENDING", "", Reason="JobHeldUser")
    slurm.sync()
    assert company.plan().placements == {}


def pod(name, phase="Running", **metadata):
    spec = {"nodeName": "n", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "4"}}}]}
    known = {"name": name, "namespace": "x", "creationTimestamp": "2026-03-03T08:00:00Z"}
    return {"metadata": known | metadata, "spec": spec, "status": {"phase": phase}}


def test_pods_are_one_job_by_our_label_or_by_their_job_even_once_that_is_deleted():
    def owner(name):
        return {"ownerReferences": [{"kind": "Job", "name": name}]}

    rolling = pod("rolling") | {"spec": {"completions": 4, "template": pod("")}}
    pods = [
        *(pod(f"worker-{index}", labels={"gpuplan.io/job": "7"}) for index in range(2)),
        pod("a", deletionTimestamp="2026-03-03T09:00:00Z", **owner("deleted")),
        pod("b", "Succeeded", **owner("rolling")),
    ]
    assert [
        (job.key, job.phase, job.gpus, job.is_resting) for job in view_from([], [rolling], pods).jobs
    ] == [
        ("x/rolling", "pending", 4, True),
        ("x/gpuplan/7", "running", 8, False),
        ("x/deleted", "cancelled", 4, False),
    ]


@pytest.mark.parametrize("no_limit", ["UNLIMITED", "365-00:00:00"])
def test_outside_jobs_are_expected_to_use_as_much_of_their_limit_as_earlier_ones(company, slurm, no_limit):
    for number in range(8):
        slurm.show(str(number), nodes=f"n0{number}", start="09:00", Name="train", TimeLimit="8:00:00")
    slurm.show("8", nodes="n08", start="09:00", TimeLimit=no_limit)
    slurm.sync()
    limited, unlimited = Job.objects.filter(name="train").first(), Job.objects.get(name="8")
    assert (limited.planned_finish, limited.finish_range.p90) == (local("17:00"), instant(local("17:00")))
    assert (unlimited.hours, unlimited.planned_finish) == (None, local("13:00"))
    company.go_to("10:00")
    for key in slurm.jobs:
        slurm.jobs[key] |= {"State": "COMPLETED", "EndTime": instant(local("10:00"))}
    slurm.sync()
    slurm.show("20", Name="train", TimeLimit="8:00:00")
    slurm.show("21", nodes="n01", Name="train", TimeLimit=no_limit)
    for _ in range(2):
        slurm.sync()
        limited, unlimited = Job.objects.filter(closed_at=None).order_by("pk")
        assert limited.hours == 8 and local("11:00") < limited.planned_finish <= local("12:00")
        assert local("11:00") <= unlimited.planned_finish <= local("11:15")
    slurm.show("20", TimeLimit="16:00:00")
    slurm.sync()
    assert local("12:00") < fresh(limited).planned_finish <= local("14:00")


def test_a_few_smoke_tests_leave_a_job_without_a_limit_most_of_the_usual_hours(company, slurm):
    for key in "123":
        slurm.show(key, nodes=f"n0{key}", start="09:04", Name="hello")
    slurm.sync()
    for key in "123":
        slurm.jobs[key] |= {"State": "COMPLETED", "EndTime": instant(local("09:05"))}
    slurm.sync()
    slurm.show("20", Name="train", TimeLimit="UNLIMITED")
    slurm.sync()
    assert Job.objects.get(name="train").expected_hours == pytest.approx(4 * 4 / 7, abs=0.01)


def test_a_slurm_host_that_gains_a_second_type_counts_its_gpus_once(company, slurm):
    slurm.nodes["n00"] = ("gpu:h100:6,gpu:a100:2", "idle")
    slurm.sync()
    in_service = Node.objects.filter(name__startswith="n00", rack__retired_at=None)
    assert sorted(in_service.values_list("name", "num_gpus")) == [("n00/a100", 2), ("n00/h100", 6)]
    assert (fresh(company.pool).gpus, Outage.objects.filter(ends_at=None).count()) == (126, 0)
