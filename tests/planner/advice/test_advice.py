"""Likely starts and moves for jobs that wait in a scheduler."""

import shlex
import subprocess
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from core.models import Role
from core.services import audit
from core.slots import HOUR, instant
from fleet.backends.cluster_state import Cap, ObservedReservation, Phase
from fleet.models import Site
from planner.advice.refresh import advise_if_due
from planner.models import Advice, Job, PastAdvice, ReplanRequest
from tests.company import ZONE, fresh, local
from tests.planner.advice.clusters import Observed

FOUR = ("11", "12", "13", "14")


@pytest.fixture(autouse=True)
def zone():
    """As in a request."""
    with timezone.override(ZONE):
        yield


@pytest.fixture
def north(company):
    """Its 128 H100 are busy for two days, far past the plan's end."""
    north = Observed(company, company.north, h100=16)
    north.run("1", north.nodes)
    return north


@pytest.fixture
def south(company):
    """56 idle H100."""
    return Observed(company, audit.save(Site(name="South", copy_minutes=0), by=None), h100=7)


def look(*clusters):
    for cluster in clusters:
        cluster.sync()
    advise_if_due(now=timezone.now())


def moves(cluster, key):
    return {str(each.move.kind): each for each in cluster.advice(key).stored_moves}


def commands(stored):
    return [(step.place, step.command) for step in stored.recipe.steps]


def test_jobs_that_wait_beside_an_idle_site_get_a_start_and_share_its_gpus(company, north, south):
    company.stop_renting()
    for key in FOUR:
        north.queue(key, (8, 8))
    look(north, south)
    company.plan()
    assert {north.job(key).planned_start for key in FOUR} == {local("2026-03-05 09:05")}
    assert company.why(north.job("12")).text == (
        "It waits in North Slurm as job 12 (Resources), behind 1 job. "
        "It will likely start Thu 5 Mar 09:05 on North H100 (between tomorrow 21:05 and Thu 5 Mar 21:05)."
    )
    found = sorted((moves(north, key)["site"].move for key in FOUR), key=lambda move: move.start)
    assert [move.start for move in found[:3]] == [instant(local("09:05"))] * 3  # 48 of the 56 GPUs
    assert 8 * HOUR <= found[3].start - found[0].start < 9 * HOUR
    assert (found[0].saved_seconds, found[0].cost, found[0].is_advised) == (48 * HOUR, 0, True)
    assert found[0].net_saving == found[0].wait_price * 48 > 0
    assert commands(moves(north, "11")["site"]) == [
        ("North Slurm", "scontrol write batch_script 11 job-11.sh"),
        (
            "South Slurm",
            "sbatch '--job-name=job 11' --account=vision --partition=part-h100 --time=0-08:00:00 "
            "--nodes=2 --gpus-per-node=h100:8 --gres=tmp:9 job-11.sh",
        ),
        ("North Slurm", "scancel 11"),
    ]


def test_a_plan_that_was_made_before_the_advice_follows_a_likely_start_that_moves(company):
    north = Observed(company, company.north, h100=16)
    north.run("1", north.nodes, limit=2)
    north.queue("11", (8,), limit=1)
    north.queue("12", (8,) * 16, limit=5, request={"priority": 9})
    look(north)
    assert company.plan().placements[north.job("11").pk].start >= instant(local("16:00"))
    north.end("12", Phase.CANCELLED)
    company.go_to("09:06")
    north.sync()
    company.plan()
    advise_if_due(now=timezone.now())
    assert company.plan().placements[north.job("11").pk].start < instant(local("12:00"))
    company.go_to("09:12")
    look(north)
    assert not ReplanRequest.objects.exists()


def test_a_move_goes_behind_the_other_clusters_own_queue(company, north, south):
    company.stop_renting()
    north.queue("11", (8, 8))
    south.run("1", south.nodes, limit=2)
    south.queue("2", (8,) * 7, limit=3)
    look(north, south)
    assert 5 * HOUR <= moves(north, "11")["site"].move.start - instant(timezone.now()) < 5.5 * HOUR


def test_rent_is_priced_as_for_any_job_and_advised_only_if_waiting_costs_more(company, north):
    north.queue("11", (8, 8))
    look(north)
    rent = moves(north, "11")["rent"]
    assert (rent.pool, rent.move.start, rent.move.cost) == (
        "Cloud H100 on demand",
        instant(local("09:45")),
        384,
    )
    assert rent.move.is_advised
    assert "--gpus=H100:16 --hours=8.00 --sites=cloud" in commands(rent)[0][1]
    assert company.why(north.job("11")).helps[0].text == (
        "Rent Cloud H100 on demand: it starts today 09:45 and ends 1 d 23 h sooner, for €384."
    )
    company.rules(wait_price=Decimal(1), wait_value_percent=0)
    company.go_to("09:06")
    look(north)
    advice = north.advice("11")
    assert (advice.is_advised, advice.net_saving) == (False, Decimal("-336.67"))


@pytest.mark.parametrize("limit", [{"may_rent": False}, {"regions": ["EU"]}, {"monthly_rent_budget": 300}])
def test_no_rent_is_offered_against_the_teams_rules(company, north, limit):
    vars(company.vision).update(limit)
    company.vision.save()
    north.queue("11", (8, 8))
    look(north)
    assert moves(north, "11") == {}


def test_advised_rents_together_keep_to_the_budget(company, north):
    company.vision.monthly_rent_budget = 800
    company.vision.save()
    for key in FOUR:
        north.queue(key, (8, 8))
    look(north)
    assert Advice.objects.filter(is_advised=True).count() == 2


def test_another_gpu_type_needs_as_much_memory_and_gets_a_longer_limit_if_it_is_slower(company):
    company.stop_renting()
    north = Observed(company, company.north, h100=16, a100=1, t4=4)
    north.run("1", [name for name in north.nodes if name.startswith("h100")])
    north.queue("11", (8,), request={"constraint": "hopper"})
    look(north)
    (stored,) = north.advice("11").stored_moves
    assert (stored.action, stored.move.seconds) == ("Take North A100", 16 * HOUR)
    assert (
        commands(stored)[0][1]
        .splitlines()[1]
        .endswith(
            "--partition=part-a100 --time=0-16:00:00 --constraint= "
            "--nodes=1 --gpus-per-node=a100:8 --gres=tmp:9 job-11.sh &&"
        )
    )
    assert "This drops its constraint hopper." in stored.recipe.notes


@pytest.mark.parametrize(
    ("parts", "busy", "change"),
    [
        ((8, 8), 4, None),
        ((8, 8), 0, "--nodes=1 --gpus-per-node=h100:8 --gres=tmp:9"),
        ((8,), 4, "--nodes=1 --gpus-per-node=h100:4 --gres=tmp:9"),
    ],
)
def test_fewer_gpus_fit_what_is_free_on_one_node(company, north, parts, busy, change):
    company.stop_renting()
    north.run("1", list(north.nodes)[1:])
    if busy:
        north.run("2", ["h100-0"], gpus=busy)
    north.queue("11", parts)
    look(north)
    found = [change in commands(each)[0][1] for each in north.advice("11").stored_moves]
    assert found == ([True] if change else [])


def test_a_job_under_its_users_limit_waits_for_their_own_job_and_may_only_move_away(company, north, south):
    company.stop_renting()
    north.run("1", ["h100-0"])
    north.queue("11", (8,), request={"capped_by": Cap.USER})
    north.queue("12", (8,), user="grace")
    look(north, south)
    assert [north.advice(key).likely_start for key in ("11", "12")] == [
        local("2026-03-05 09:05"),
        local("09:05"),
    ]
    assert list(moves(north, "11")) == ["site"]


def test_a_job_that_is_left_waiting_beside_free_gpus_is_not_said_to_start_now_for_ever(company, north):
    north.jobs.clear()
    north.run("1", ["h100-0"], limit=3)
    north.queue("11", (8,))
    look(north)
    assert north.advice("11").likely_start == local("09:05")
    company.go_to("09:09")
    look(north)
    assert north.advice("11").likely_start == local("12:05")


def test_a_job_that_its_nodes_cannot_hold_has_no_start_and_its_move_ranks_first(company, north, south):
    company.stop_renting()
    north.queue("11", (8,))
    north.queue("12", (8,), request={"nodes": frozenset(["h100-3"])})
    north.nodes["h100-3"] = replace(north.nodes["h100-3"], fault="drained")
    look(north, south)
    assert "cannot start until" in company.why(north.job("12")).text
    rows = company.api(company.planner).get("/api/v1/advice/").json()["results"]
    assert [(row["key"], row["moves"][0]["saved_seconds"]) for row in rows] == [
        ("12", None),
        ("11", 48 * HOUR),
    ]


def test_the_start_follows_what_the_users_jobs_really_took(company, north):
    north.jobs.clear()
    north.sync()
    company.go_to("11:30")
    for index in range(12):
        north.run(f"old{index}", [f"h100-{index}"], since=2, name=f"train-{index}")
        north.end(f"old{index}")
    north.run("1", north.nodes, name="train-99")
    north.queue("11", (8,))
    look(north)
    assert north.advice("11").likely_start == local("13:30")


def test_advice_ends_with_the_wait_or_when_its_cluster_goes_silent(company, north, south):
    company.stop_renting()
    north.queue("11", (8,))
    north.queue("12", (8,))
    look(north, south)
    company.go_to("09:30")
    north.end("1")
    north.run("11", ["h100-0"])
    north.run("2", list(north.nodes)[1:])
    north.sync()
    assert [each.key for each in Advice.objects.all()] == ["12"]
    look(north)
    assert moves(north, "12") == {}  # South has not reported for 25 minutes.
    company.go_to("10:00")
    look()
    assert not Advice.objects.exists()


def test_hindsight_uses_real_times_and_counts_idle_gpus_once(company, north, south):
    """Both are told in turn to take South's GPUs, which stay idle since neither goes."""
    company.stop_renting()
    north.queue("11", (8,) * 7, limit=4)
    look(north, south)
    company.go_to("09:35")
    north.queue("12", (8,) * 7, limit=4)
    north.jobs["11"] = replace(north.jobs["11"], request=replace(north.jobs["11"].request, nodes=frozenset()))
    PastAdvice.objects.create(job=north.job("1"), forecast_at=timezone.now() - timedelta(days=61))
    look(north, south)
    PastAdvice.objects.filter(job=north.job("12")).update(
        move=PastAdvice.objects.get(job=north.job("11")).move
    )
    company.go_to("19:05")
    north.end("1")
    north.run("11", list(north.nodes)[:7])
    north.run("12", list(north.nodes)[7:14])
    look(north, south)
    company.go_to("21:05")
    north.end("11")
    north.end("12")
    look(north, south)
    saved = [PastAdvice.objects.get(job=north.job(key)).saved_seconds for key in ("11", "12")]
    assert saved == [10 * HOUR, 8 * HOUR - 600]  # The second one waits until the slot after the first.
    week = company.api(company.planner).get("/api/v1/advice/last-week/").json()
    assert (week["unfollowed"]["jobs"], week["unfollowed"]["saved_seconds"]) == (2, sum(saved))
    assert (week["forecasts"], week["median_error_seconds"], PastAdvice.objects.count()) == (2, 38 * HOUR, 2)
    assert "17.8 h" in company.browser(company.planner).get("/advice/").text


def test_the_page_ranks_by_hours_or_money_and_shows_only_ones_teams(company, north, south):
    company.stop_renting()
    north.queue("11", (8,), name="small <b>'; reboot #", owner="language")
    north.queue("12", (8,) * 7, name="large")
    look(north, south)
    page = company.browser(company.planner)

    def order(query):
        return [each.key for each in page.get(f"/advice/{query}").context["page"]]

    assert (order(""), order("?by=money"), order("?team=language"), order("?q=large")) == (
        ["12", "11"],
        ["12", "11"],
        ["11"],
        ["12"],
    )
    Advice.objects.filter(key="11").update(saved_seconds=10**6)
    assert (order(""), order("?by=money")) == (["11", "12"], ["12", "11"])
    text = company.browser(company.lead).get("/advice/").text
    assert ("small &lt;b&gt;" in text, "large" in text, "<b>" in text) == (True, False, False)
    assert "--job-name=small <b>'; reboot #" in shlex.split(commands(moves(north, "11")["site"])[1][1])
    assert company.api(company.lead).get(f"/api/v1/advice/{north.job('12').pk}/").status_code == 404
    assert "scancel" not in company.browser(company.person("vera", Role.VIEWER)).get("/advice/").text
    assert "scancel 11" in page.get(north.job("11").get_absolute_url()).text


def test_the_plan_keeps_no_gpus_for_a_job_before_its_likely_start(company, north):
    north.jobs.clear()
    north.run("1", ["h100-0"], limit=6)
    north.queue("11", (8,), limit=2, request={"capped_by": Cap.USER})
    look(north)
    job = north.job("11")
    assert company.plan().placement_for(job.pk).start >= instant(local("15:05"))
    assert (fresh(job).planned_start, fresh(job).planned_finish) == (local("15:05"), local("17:05"))


def test_a_change_to_a_waiting_job_in_its_scheduler_is_followed(company, north):
    north.queue("11", (8, 8))
    look(north)
    before = north.job("11")
    north.queue("11", (8,), limit=12)
    company.go_to("09:06")
    look(north)
    job = north.job("11")
    assert (job.pk, job.gpus, job.hours, job.revision) == (before.pk, 8, 12, before.revision + 1)
    assert job.planned_finish - job.planned_start == timedelta(hours=12)


def test_a_tainted_node_starts_the_jobs_that_tolerate_it_and_gets_no_others(company, north, south):
    company.stop_renting()
    south.nodes = {
        name: replace(node, fault="tainted", is_restricted=True) for name, node in south.nodes.items()
    }
    south.queue("21", (8,))
    north.queue("11", (8,))
    look(north, south)
    assert (south.advice("21").likely_start, moves(north, "11")) == (local("09:05"), {})


def test_an_arrays_task_moves_alone_and_stays_queued_until_something_launches_it(company, north, south):
    north.queue("7_3", (8,))
    look(north, south)
    found = moves(north, "7_3")
    assert "--array=3" in commands(found["site"])[1][1]
    ((_, rent),) = commands(found["rent"])
    assert ("--array=3" in rent, "scancel" in rent) == (True, False)
    assert found["rent"].recipe.notes[0].endswith("After that, cancel it here: scancel 7_3.")
    company.plan()
    assert (
        "1 job queued in Slurm or Kubernetes, with 1 advised move"
        in company.browser(company.planner).get("/").text
    )


def test_an_array_runs_no_more_tasks_at_once_than_its_limit(company, north):
    north.jobs.clear()
    north.run("1", north.nodes, limit=1)
    for index in range(4):
        north.queue(f"7_{index}", (8,), limit=2, request={"max_running": 2})
    look(north)
    starts = [north.advice(f"7_{index}").likely_start for index in range(4)]
    assert starts == [local("10:05")] * 2 + [local("12:05")] * 2


def test_the_tasks_that_an_arrays_limit_holds_back_take_their_turn(company, north):
    north.jobs.clear()
    north.run("7_0", north.nodes, limit=1)
    north.queue("7_1", (8,) * 16, limit=1, request={"capped_by": Cap.ARRAY})
    north.jobs["7_1"] = replace(north.jobs["7_1"], phase=Phase.HELD)
    north.queue("11", (8,))
    look(north)
    assert [(each.key, each.likely_start) for each in Advice.objects.all()] == [("11", local("11:05"))]


def test_a_job_is_moved_to_gpuplan_once(company, north):
    north.queue("11", (8, 8))
    look(north)
    outside, api = north.job("11"), company.api(company.planner)
    ((_, rent),) = commands(moves(north, "11")["rent"])
    assert f"--replaces={outside.pk} " in rent
    fields = {"name": "job 11", "team": "vision", "kind": "training", "gpus": 16, "hours": 8}

    def move(api=api, path="", **changes):
        return api.post(f"/api/v1/jobs/{path}", fields | {"replaces": outside.pk} | changes, format="json")

    others = move(company.api(company.lead), team="language")
    assert (others.status_code, "no outside job" in others.text) == (400, True)
    first = move().json()["id"]
    for again in (move(hours=9), move(path="preview/")):
        assert (again.status_code, f"Job {first} was submitted in place of" in again.text) == (409, True)
    assert api.patch(f"/api/v1/jobs/{first}/", {"replaces": outside.pk}, format="json").status_code == 400
    company.go_to("09:06")
    look(north)
    assert (moves(north, "11"), f"job {first} stands in" in company.why(outside).text) == ({}, True)

    api.post(f"/api/v1/jobs/{first}/cancel/")
    company.go_to("09:12")
    look(north)
    assert "rent" in moves(north, "11")
    north.end("1")
    north.run("11", ["h100-0", "h100-1"])
    north.sync()
    assert "has started in its scheduler" in move().text
    assert Job.objects.filter(is_external=False).count() == 1


@pytest.mark.parametrize("image", ["", "registry.test/a b"])
def test_the_shell_submits_no_move_until_its_image_is_named(company, north, image):
    north.queue("11", (8, 8))
    look(north)
    ((_, rent),) = commands(moves(north, "11")["rent"])
    script = 'gpuplan() { printf "%s\\n" "$@"; }\n' + rent.splitlines()[-1]
    done = subprocess.run(["/bin/sh", "-c", script], env={"IMAGE": image}, capture_output=True, text=True)
    assert (done.returncode == 0, f"--image={image}" in done.stdout.splitlines()) == (bool(image),) * 2


def test_a_job_that_gpuplan_planned_is_expected_to_end_by_its_estimate(company, north):
    north.jobs.clear()
    ours = company.submit("training", 128, 3)
    north.run("1", north.nodes, claim=ours.pk)
    north.queue("11", (8,))
    look(north)
    assert north.advice("11").likely_start == local("12:15")


def test_without_a_cluster_the_page_leads_to_connecting_one(company):
    assert "/fleet/clusters/add/" in company.browser(company.admin).get("/advice/").text


def test_a_move_waits_for_the_other_sites_maintenance_and_leaves_its_reservation(company, north, south):
    company.stop_renting()
    span = instant(local("12:00")), instant(local("14:00"))
    south.reservations = [ObservedReservation("firmware", *span, dict.fromkeys(south.nodes), True)]
    north.queue("long", (8,), request={"reservations": "team"})
    north.queue("short", (8,), limit=1)
    look(north, south)
    long, short = (moves(north, key)["site"] for key in ("long", "short"))
    assert short.move.start == instant(local("09:05"))
    assert span[1] <= long.move.start <= span[1] + HOUR / 4
    assert ["--reservation=" in str(commands(each)) for each in (long, short)] == [True, False]
