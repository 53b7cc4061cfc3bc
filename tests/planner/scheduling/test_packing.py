"""Jobs on nodes and slices, through the real services."""

from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from billing.selectors.rates import Rates
from billing.selectors.run_costs import own_costs
from core.slots import HOUR, instant
from fleet.models import Cluster, GpuType, Node, Pool, Rack, Reservation, SharedNodes
from fleet.services.outages import rack_fail
from fleet.services.sharing import shared_nodes_remove, shared_nodes_save
from planner.dashboard.charts.fleet_map import rack_use
from planner.dashboard.selectors import load_days
from planner.jobs.services import job_preview
from planner.models import Job, Run
from tests.company import ZONE, fresh, local, runs

SEVEN = {"1g.10gb": 7}
TWO_SIZES = {"3g.40gb": 1, "1g.10gb": 4}


def set_aside(company, num_nodes=1, **fields):
    group = SharedNodes(pool=company.pool, **(fields or {"layout": SEVEN}))
    return shared_nodes_save(group, by=None, num_nodes=num_nodes)


def small(company, share=0.1, hours=2, **fields):
    return company.submit("finetune", 1, hours, gpu_share=share, **fields)


def places(plan, job):
    return plan.placements[job.pk].segments[0].placed


def test_small_jobs_fill_a_node_and_a_big_one_gets_whole_nodes_on_one_rack(company):
    jobs, big = [company.submit(gpus=gpus) for gpus in (5, 2, 1)], company.submit(gpus=48)
    plan = company.plan()
    assert len({node for job in jobs for node, _ in places(plan, job)}) == 1
    assert [gpus for _, gpus in places(plan, big)] == [8] * 6
    assert len(plan.placements[big.pk].segments[0].racks) == 1
    company.go_to("09:20")
    assert runs(big)[0].placed == [list(place) for place in places(plan, big)]
    assert runs(big)[0].nodes == []


def test_jobs_that_end_together_share_a_node(company):
    jobs = [company.submit(gpus=4, hours=hours) for hours in (1, 6, 1, 6)]
    plan = company.plan()
    short, long, other_short, other_long = (places(plan, job) for job in jobs)
    assert short == other_short != long == other_long


def test_a_plan_whose_totals_fit_is_repaired_to_fit_the_nodes_and_then_stays(company):
    company.submit(gpus=5, count=20, deadline="12:20")
    placements = company.plan().placements
    own = [each for each in placements.values() if each.pool_id == company.pool.pk]
    assert (len(placements), len(own)) == (20, 16)
    assert all(len(each.segments[0].placed) == 1 for each in own)
    rented = Job.objects.get(pk=next(each.job_id for each in placements.values() if each not in own))
    assert "scattered over nodes" in company.why(rented).text
    company.submit(gpus=1)
    again = company.plan()
    assert (again.jobs_moved, again.jobs_late) == (0, 0)


def test_a_run_whose_nodes_are_unknown_leaves_the_other_gpus_free(company):
    company.submit(gpus=60)
    company.plan()
    company.go_to("09:20")
    Run.objects.update(placed=[])
    rest = [company.submit(gpus=gpus, deadline="11:35") for gpus in (64, 4)]
    plan = company.plan()
    assert [plan.placements[job.pk].pool_id for job in rest] == [company.pool.pk] * 2
    assert company.browser(company.lead).get("/fleet/").status_code == 200


def test_the_fleet_map_counts_stranded_gpus_and_says_how_long_nodes_are_empty(company):
    company.submit(gpus=5)
    company.submit(gpus=120, not_before="15:00")
    company.plan()
    use = rack_use(load_days(company.planner, None, now=timezone.now()))
    nodes = use["nodes"][str(company.pool.pk)]
    assert (nodes["empty"][40], nodes["stranded"][40]) == (15, 3)
    at_noon = [rest for rest in use["rests"] if rest["start"] <= 12 < rest["end"]]
    assert sum(len(rest["nodes"]) for rest in at_noon if rest["end"] == 15) == 15
    assert sum(len(rest["nodes"]) for rest in at_noon if rest["open"]) == 1


@pytest.mark.parametrize(("reserved", "kept_nodes"), [(16, 2), (9, 2), (8, 1)])
def test_the_fleet_map_does_not_advise_powering_down_reserved_nodes(company, reserved, kept_nodes):
    window = {"starts_at": local("15:00"), "ends_at": local("17:00")}
    Reservation.objects.create(pool=company.pool, team=company.vision, num_gpus=reserved, **window)
    company.submit(gpus=8)
    company.plan()
    rests = rack_use(load_days(company.planner, None, now=timezone.now()))["rests"]
    spare = [
        sum(len(rest["nodes"]) for rest in rests if rest["start"] <= hour < rest["end"])
        for hour in (14.75, 15, 16.75, 17)
    ]
    assert spare == [16, 16 - kept_nodes, 16 - kept_nodes, 16]


def test_a_small_job_gets_the_smallest_slice_that_holds_it_and_counts_as_that_fraction(company):
    group = set_aside(company, layout=TWO_SIZES)
    preview = job_preview(
        Job(name="x", team=company.language, kind="experiment", gpus=1, hours=1, gpu_share=0.1),
        by=None,
        now=timezone.now(),
    )
    assert preview.cheapest.pool.endswith("(1g.10gb slices)")
    jobs = [small(company), small(company, min_memory_gb=30), small(company, 0.6), company.submit(gpus=1)]
    plan = company.plan()
    assert [plan.placements[job.pk].slice for job in jobs] == ["1g.10gb", "3g.40gb", "", ""]
    assert "on a 1g.10gb slice of" in company.why(jobs[0]).text
    assert "it needs 48 GB, and 3g.40gb has 40" in company.why(jobs[2]).text
    company.go_to("12:00")
    fractions = {kind.name: kind.gpu_fraction for kind in group.kinds}
    assert (runs(jobs[0])[0].gpu_share, runs(jobs[0])[0].shared_nodes_id) == (fractions["1g.10gb"], group.pk)
    hours, now = 2 * (2 + sum(fractions.values())), timezone.now()
    period = load_days(company.planner, None, now=now).source.period
    assert period.figures().own_busy == pytest.approx(hours / 128 / 24)
    uses = own_costs(period.start, period.end, ZONE, Rates({company.h100.pk: Decimal(3)}), now)
    assert float(sum(use.run for use in uses)) == pytest.approx(3 * hours)


def test_time_slices_are_slower_and_neither_for_other_teams_nor_for_jobs_that_need_isolation(company):
    company.rules(wait_price=0)  # Otherwise an idle whole GPU is better, as the job ends sooner there.
    set_aside(company, mode="time_slicing", replicas=4, slowdown=1.5, team=company.language)
    relaxed = small(company, deadline="2026-03-06 09:00")  # So the slower slice adds no risk.
    jobs = [relaxed, small(company, needs_isolation=True), small(company, team=company.vision)]
    hurried = small(company, deadline="11:20")
    plan = company.plan()
    assert [plan.placements[job.pk].slice for job in (*jobs, hurried)] == ["time-4", "", "", ""]
    assert plan.placements[jobs[0].pk].finish == instant(local("09:15")) + 3 * HOUR


def test_what_cannot_be_shared_is_refused_with_the_reason(company):
    company.stop_renting()
    group = set_aside(company, 15, mode="mps", replicas=4, across_teams=True)
    with pytest.raises(ValidationError, match="has 8 that are not set aside"):
        company.submit(gpus=16)
    shared_nodes_save(group, by=None, num_nodes=16)
    for fields, reason in [
        ({"gpus": 2, "gpu_share": 0.5}, "Only a job on one GPU"),
        ({"gpus": 1, "gpu_share": 0}, "gpu_share"),
        ({"kind": "inference", "gpus": 1, "gpu_share": 0.5}, "gets whole GPUs"),
        ({"gpus": 1}, "it asks for whole GPUs"),
        (
            {"gpus": 1, "gpu_share": 0.1, "needs_isolation": True},
            "needs isolation, which mps-4 does not give",
        ),
        ({"gpus": 1, "gpu_share": 0.5, "min_memory_gb": 1}, "needs 50% of the GPU's compute"),
    ]:
        with pytest.raises(ValidationError, match=reason):
            company.submit(**fields)


def test_a_node_is_cut_anew_only_when_its_jobs_have_ended(company):
    company.stop_renting()
    whole = company.submit(gpus=128)
    company.plan()
    company.go_to("09:20")
    set_aside(company)
    job = small(company)
    assert company.plan().placements[job.pk].start == instant(runs(whole)[0].ends_at)


def test_slices_in_use_are_neither_cut_anew_nor_given_back(company):
    group, job = set_aside(company, 2), small(company)
    company.plan()
    company.go_to("09:20")
    api, path = company.api(company.planner), f"/api/v1/shared-nodes/{group.pk}/"
    used, spare = sorted(group.nodes.all(), key=lambda node: node.pk != runs(job)[0].placed[0][0])
    refused = [{"layout": TWO_SIZES}, {"team": company.vision.slug}, {"nodes": [spare.name]}]
    for answer in (*(api.patch(path, each, format="json") for each in refused), api.delete(path)):
        assert (answer.status_code, "1 open run" in answer.text) == (409, True)
    assert (fresh(group).layout, group.nodes.count()) == (SEVEN, 2)
    for allowed in ({"nodes": [used.name]}, {"num_nodes": 3, "slowdown": 1.1}):
        assert api.patch(path, allowed, format="json").status_code == 200
    company.go_to("11:20")
    shared_nodes_remove(fresh(group), by=None)


def test_a_slice_and_its_node_are_shown_as_planned_and_as_run(company):
    node, job = set_aside(company).nodes.get(), small(company)
    company.plan()
    browser = company.browser(company.lead)
    planned = [browser.get(path).text for path in (job.get_absolute_url(), "/plan.csv")]
    company.go_to("09:20")
    for text in (*planned, *(browser.get(path).text for path in (job.get_absolute_url(), "/runs/"))):
        assert "a 1g.10gb slice" in text
        assert f"{node.name} (GPU 0)" in text


def test_on_a_schedulers_pool_a_job_has_the_equal_parts_that_its_manifest_asks_for(company):
    lab = Cluster.objects.create(
        name="Lab", kind="kubernetes", site=company.north, default_team=company.vision
    )
    Pool.objects.filter(pk=company.pool.pk).update(cluster=lab)
    company.stop_renting()
    # As 8 + 4 all of these would fit at once, but only one part of 6 fits a node.
    jobs = [company.submit(gpus=12) for _ in range(9)]
    plan = company.plan()
    assert all([gpus for _, gpus in places(plan, job)] == [6, 6] for job in jobs)
    assert sum(plan.placements[job.pk].start == instant(local("09:15")) for job in jobs) == 8
    sent = company.api(company.lead).get(f"/api/v1/jobs/{jobs[0].pk}/launch/?backend=kubernetes").json()
    assert sent["spec"]["parallelism"] == 2


def test_a_gpu_type_that_has_lost_its_profiles_is_explained(company):
    company.stop_renting()
    set_aside(company, 16)
    GpuType.objects.filter(pk=company.h100.pk).update(name="Hopper")
    with pytest.raises(ValidationError):
        small(company)


def test_a_failed_rack_interrupts_the_jobs_on_its_slices(company):
    set_aside(company)
    job = small(company)
    company.plan()
    company.go_to("09:40")
    rack_fail(
        Rack.objects.get(nodes=Node.objects.get(pk=runs(job)[0].placed[0][0])), by=None, now=timezone.now()
    )
    assert company.plan().placements[job.pk].slice == ""
    assert (runs(job)[0].state, fresh(job).state) == ("retryable", "waiting")


def test_a_job_file_gives_share_and_isolation_to_each_job_of_a_sweep(take):
    take(
        "jobs",
        "name,team,kind,gpus,hours,count,gpu_share,needs_isolation\nx,language,experiment,1,1,2,0.25,yes",
    )
    assert list(Job.objects.values_list("gpu_share", "needs_isolation")) == [(0.25, True)] * 3
