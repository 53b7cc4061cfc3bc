"""Converts between a scenario and the arrays of a Problem.

The checker has its own copy of the scenario's rules, so that it can judge these.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.engine.kernels.rows import EDGES, WAITING, waiting_rows
from planner.engine.plan import Placements, SlotPlacement, with_started
from planner.engine.problem import (
    BUDGET,
    HUGE,
    JOB,
    OPTION_FIELDS,
    PIN_TIER,
    ROUNDING,
    Flags,
    Floats,
    Ints,
    Problem,
    Records,
)
from planner.engine.scenario import INSTANT_MINUTES, Job, Pool, Runs, Scenario

Indexes = NDArray[np.intp]
NEVER = 2**60
# Placing a job takes a table of slots × slots for each pause, which limits the pauses on a long horizon.
PAUSE_TABLE_CELLS = 4_000_000


@dataclass(frozen=True)
class Model:
    """A problem with its scenario. `jobs` are those that have not started, in the problem's order."""

    scenario: Scenario
    problem: Problem
    jobs: tuple[Job, ...]

    def placements(self, rows: Ints) -> Placements:
        """The whole plan, with the started jobs."""
        placed = []
        for job, (option, num_runs, *edges) in enumerate(rows.tolist()):
            if option != WAITING:
                runs = tuple((edges[2 * run], edges[2 * run + 1]) for run in range(num_runs))
                placed.append(self.placement(job, option, runs))
        return with_started(self.scenario, placed)

    def placement(self, index: int, option: int, runs: Runs) -> SlotPlacement:
        job, (pools, sizes) = self.jobs[index], self._pools_and_sizes
        size = int(sizes[option]) if job.gpu_choices else None
        return SlotPlacement(job.id, self.scenario.pools[pools[option]].id, runs, size)

    def option_for(self, index: int, placement: SlotPlacement) -> int | None:
        """The job's option with the placement's pool and size, if it has one."""
        (pools, sizes), pool = self._pools_and_sizes, self._pool_index[placement.pool]
        has_choice = bool(self.jobs[index].gpu_choices)
        for option in range(*self._option_ranges[index]):
            if pools[option] == pool and not (has_choice and sizes[option] != placement.gpus):
                return option
        return None

    def rows(self, placements: Iterable[SlotPlacement]) -> Ints:
        """Rows for placements that keep the rules for single jobs. Started jobs are skipped."""
        rows = waiting_rows(self.problem)
        job_index = {job.id: index for index, job in enumerate(self.jobs)}
        for placement in placements:
            index, edges = job_index.get(placement.job), [edge for run in placement.runs for edge in run]
            if index is None or EDGES + len(edges) > rows.shape[1]:
                continue
            if (option := self.option_for(index, placement)) is not None:
                row = [option, len(placement.runs), *edges]
                rows[index, : len(row)] = row
        return rows

    @cached_property
    def _pools_and_sizes(self) -> tuple[list[int], Floats]:
        return self.problem.options["pool"].tolist(), self.problem.options["gpus"]

    @cached_property
    def _option_ranges(self) -> list[tuple[int, int]]:
        return list(self.problem.jobs[["first_option", "end_option"]].tolist())

    @cached_property
    def _pool_index(self) -> dict[str, int]:
        return {pool.id: index for index, pool in enumerate(self.scenario.pools)}


def build_model(scenario: Scenario) -> Model:
    slots, pools = scenario.slots, scenario.pools
    capacity = _by_slot([[HUGE if gpus is None else gpus for gpus in pool.gpus] for pool in pools], slots)
    rent = _by_slot([pool.price for pool in pools], slots) * scenario.slot_hours
    rent *= 1 + _column(pools, "surcharge")[:, None]
    rent += _by_slot([pool.opportunity_price or (0,) * slots for pool in pools], slots) * scenario.slot_hours
    can_start = _by_slot([pool.can_start or (True,) * slots for pool in pools], slots) > 0
    free_jobs = tuple(job for job in scenario.jobs if not job.started)
    jobs = _jobs(scenario, free_jobs)
    options = _options(scenario, free_jobs, jobs, capacity, rent)
    options["start_limited"] &= (~can_start).sum(axis=1)[options["pool"]] > 0
    payers = {team.id: number for number, team in enumerate(scenario.teams, 1) if team.budgets}
    budgets = _budgets(scenario, payers)
    _subtract_started(scenario, capacity, rent, budgets, payers)
    if payers:
        options["payer"] = np.array([payers.get(job.team, 0) for job in free_jobs])[options["job"]]
        resuming = jobs["max_pauses"] * float(scenario.resume_slots)
        budgets = _without_slack_budgets(budgets, options, rent, resuming)

    options = options[options["gpus"] <= capacity.max(axis=1)[options["pool"]]]
    _round_down(capacity, options)
    index_options(jobs, options)
    sizes = np.full(len(jobs), HUGE)
    np.minimum.at(sizes, options["job"], options["gpus"])
    jobs["size"] = np.where(sizes < HUGE, sizes, 0)
    rent_before = np.concatenate((np.zeros((len(pools), 1)), rent.cumsum(axis=1)), axis=1)
    resume = min(scenario.resume_slots, 2**30)
    room = min(slots // 2, max(7, PAUSE_TABLE_CELLS // slots**2))
    pauses = max(1, min(room, int(jobs["max_pauses"].max(initial=1))))
    arrays = jobs, options, budgets, capacity, rent, rent_before, can_start, _windows(free_jobs, jobs, slots)
    scales = _scales(jobs, options, rent, capacity)
    return Model(scenario, Problem(*arrays, slots, resume, pauses, *scales), free_jobs)


def index_options(jobs: Records, options: Records) -> None:
    """Set each job's range of `options`, which are sorted by job."""
    edges = np.searchsorted(options["job"], np.arange(len(jobs) + 1))
    jobs["first_option"], jobs["end_option"] = edges[:-1], edges[1:]


def without_steering(problem: Problem) -> Problem:
    """The same problem with `cost` alone as its objective, which is what the lower bound is about."""
    jobs, options = problem.jobs, problem.options
    steered = (options["billed_gpus"] > 0) & ~jobs["costed_to_end"][options["job"]]
    steered &= (options["costed_gpus"] != options["gpus"]) | (options["tail_rent"] > 0)
    if not (jobs["move_cost"].any() or steered.any()):
        return problem
    jobs, options = jobs.copy(), options.copy()
    jobs["move_cost"] = options["tail_rent"][steered] = 0
    options["costed_gpus"][steered] = options["gpus"][steered]
    return problem._replace(jobs=jobs, options=options)


def _by_slot(rows: Sequence[Sequence[float]], slots: int) -> Floats:
    return np.array(rows, np.float64).reshape(len(rows), slots)


def _column(items: Sequence[Job | Pool], name: str, absent: float = 0) -> Floats:
    return np.array([absent if (v := getattr(item, name)) is None else v for item in items], np.float64)


def _jobs(scenario: Scenario, free_jobs: Sequence[Job]) -> Records:
    slots = scenario.slots
    jobs = np.zeros(len(free_jobs), JOB)
    jobs["has_deadline"] = [job.deadline is not None for job in free_jobs]
    jobs["has_due"] = [job.due is not None for job in free_jobs]
    jobs["must_start"] = [job.start_at is not None for job in free_jobs]
    jobs["is_service"] = [job.throughput is not None for job in free_jobs]
    jobs["checkpointable"] = _column(free_jobs, "checkpointable")
    jobs["deadline"] = np.minimum(_column(free_jobs, "deadline", NEVER), _column(free_jobs, "due", NEVER))
    priority = _column(free_jobs, "priority")
    jobs["tier"] = np.select([priority == 1, _column(free_jobs, "urgent") > 0], [0, PIN_TIER], priority)
    jobs["target"] = np.minimum(_column(free_jobs, "target"), slots)
    jobs["max_pauses"] = [min(job.max_pauses, slots) if job.throughput is None else 0 for job in free_jobs]
    jobs["waiting_late"] = np.where(jobs["has_deadline"], slots + 1 - jobs["deadline"], 0)
    jobs["unplaced_cost"] = _column(free_jobs, "unplaced_cost")
    jobs["waiting_cost"] = _whole_values(free_jobs) + jobs["unplaced_cost"]
    jobs["costed_to_end"] = [job.wait_price is not None for job in free_jobs]
    jobs["delay_price"] = _column(free_jobs, "wait_price") * scenario.slot_hours
    jobs["cost_limit"] = _column(free_jobs, "cost_ceiling", HUGE)
    jobs["move_cost"] = [job.promised.move_cost if job.promised else 0 for job in free_jobs]
    return jobs


def _whole_values(jobs: Sequence[Job]) -> Floats:
    return np.array([job.work * job.value * (1 + (job.target is not None)) for job in jobs], np.float64)


def _windows(free_jobs: Sequence[Job], jobs: Records, slots: int) -> Flags:
    """The slots that jobs may hold, with one row for each distinct `only_in`. Sets each job's `window`."""
    windows: dict[Runs | None, int] = {None: 0}
    jobs["window"] = [windows.setdefault(job.only_in, len(windows)) for job in free_jobs]
    may_hold = np.zeros((len(windows), slots), np.bool_)
    for spans, window in windows.items():
        for start, end in ((0, slots),) if spans is None else spans:
            may_hold[window, max(start, 0) : max(end, 0)] = True
    return may_hold


def _suitable(pools: Sequence[Pool], jobs: Sequence[Job]) -> Flags:
    """Which job may use which pool."""
    known: dict[tuple[Any, ...], list[bool]] = {}
    suitable = np.zeros((len(jobs), len(pools)), np.bool_)
    for index, job in enumerate(jobs):
        flags = job.cuda_only, job.own_only, job.checkpointable
        needs = job.min_memory_gb, job.sites, job.gpu_types, job.pools, flags
        if needs not in known:
            known[needs] = [
                pool.memory_gb >= job.min_memory_gb
                and (pool.platform == "cuda" or not job.cuda_only)
                and (pool.purchase == "own" or not job.own_only)
                and (pool.purchase != "spot" or job.checkpointable)
                and (job.sites is None or pool.site in job.sites)
                and (job.gpu_types is None or pool.gpu_type in job.gpu_types)
                and (job.pools is None or pool.id in job.pools)
                for pool in pools
            ]
        suitable[index] = known[needs]
    return suitable


def _choices(pools: Sequence[Pool], jobs: Sequence[Job]) -> tuple[Indexes, Indexes, Floats]:
    """Each job with each pool and size that it may use, sorted by job."""
    job = np.repeat(np.arange(len(jobs)), np.array([len(each.sizes) for each in jobs], np.intp))
    size = np.array([size for each in jobs for size in each.sizes], np.float64)
    suitable = _suitable(pools, jobs)[job]
    if any(pool.machine_gpus for pool in pools):
        together = np.where(size > 0, size, _column(jobs, "gpu_step")[job])
        together = (together * (1 - _column(jobs, "independent_workers")[job]))[:, None]
        fits_one = together <= _column(pools, "machine_gpus", HUGE)
        suitable &= fits_one | (together >= _column(pools, "spans_from", HUGE))
    choice, pool = np.nonzero(suitable)
    return job[choice], pool, size[choice]


def _shapes(
    scenario: Scenario, jobs: Sequence[Job], job: Indexes, pool: Indexes, size: Floats
) -> tuple[Floats, Floats, Floats]:
    """GPUs, working slots and work in one slot, for triples of a job, a pool and a size."""
    speed = _column(scenario.pools, "speed")[pool]
    throughput, step = _column(jobs, "throughput")[job], _column(jobs, "gpu_step")[job]
    serving = throughput > 0
    gpus = np.where(serving, np.ceil(throughput / speed / step - ROUNDING) * step, size)
    pace = gpus * speed * scenario.slot_hours
    if any(each.gpu_choices for each in jobs):
        doublings = np.log2(np.maximum(size, 1) / np.maximum(_column(jobs, "gpus")[job], 1))
        pace *= _column(jobs, "scaling_efficiency")[job] ** doublings
    needed = np.ceil(_column(jobs, "work")[job] / np.where(serving, 1, pace) - ROUNDING)
    window = (_column(jobs, "deadline") - _column(jobs, "release"))[job]
    return gpus, np.where(serving, window, np.clip(needed, 1, 2**40)), pace


def started_shape(scenario: Scenario, job: Job) -> tuple[float, float]:
    """The GPUs that a started job holds, and the working slots that it needs."""
    assert job.started
    alone, first = replace(scenario, pools=(scenario.pool_by_id[job.started.pool],)), np.zeros(1, np.intp)
    gpus, length, _ = _shapes(alone, [job], first, first, np.array(job.sizes, np.float64))
    return float(gpus[0]), float(length[0])


def _options(
    scenario: Scenario, free_jobs: Sequence[Job], jobs: Records, capacity: Floats, rent: Floats
) -> Records:
    """Every pool and size with which each job could start.

    Also sets each job's ideal finish, and how late a waiting `due` job is.
    """
    slots, pools = scenario.slots, scenario.pools
    job, pool, size = _choices(pools, free_jobs)
    gpus, length, pace = _shapes(scenario, free_jobs, job, pool, size)
    release = _column(free_jobs, "release")

    fastest = np.full(len(jobs), float(NEVER))
    np.minimum.at(fastest, job, length)
    jobs["ideal_finish"] = np.maximum(release, scenario.now) + fastest

    shortest = np.full(len(jobs), HUGE)
    holds = jobs["has_due"][job] & (gpus <= capacity.max(axis=1)[pool])
    np.minimum.at(shortest, job[holds], length[holds])
    late = np.where(shortest < HUGE, np.maximum(slots, release) + shortest - jobs["deadline"], 1)
    start_by = _column(free_jobs, "start_by", slots)
    jobs["waiting_late"] = np.where(jobs["has_due"], np.maximum(late, start_by < slots), jobs["waiting_late"])

    site_index = {site.id: index for index, site in enumerate(scenario.sites)}
    site = np.array([site_index[each.site] for each in pools], np.intp)[pool]
    has_data = np.zeros((len(jobs), len(site_index)), np.bool_)
    for index, each in enumerate(free_jobs):
        has_data[index, [site_index[name] for name in each.data_sites]] = True
    copies = ~has_data[job, site]
    copy_slots = np.array([each.copy_slots for each in scenario.sites])[site]
    copy_slots = copy_slots + _transfer_slots(scenario, free_jobs, has_data, job, site)
    copy_price = np.array([each.copy_price_per_gb for each in scenario.sites])[site]
    serving = jobs["is_service"][job]
    first = np.maximum(release, scenario.now)[job] + copies * copy_slots
    first = np.maximum(first, _column(free_jobs, "start_at")[job])
    last = np.minimum(np.where(serving, release[job], slots - 1), _column(free_jobs, "start_at", slots)[job])
    last = np.minimum(last, start_by[job])

    options = np.zeros(len(job), OPTION_FIELDS)
    options["job"], options["pool"], options["gpus"], options["length"] = job, pool, gpus, length
    options["first_start"], options["last_start"] = np.minimum(first, slots), np.minimum(last, slots - 1)
    options["copy_cost"] = copies * copy_price * _column(free_jobs, "data_gb")[job]
    home = np.array([site_index[each.data_sites[0]] if each.data_sites else -1 for each in free_jobs])
    options["at_home"] = home[job] == site
    own = np.array([each.purchase == "own" for each in pools], np.bool_)[pool]
    options["start_limited"] = ~(serving & own)
    instance = _column(pools, "instance_gpus")[pool]
    options["billed_gpus"] = ~own * np.ceil(gpus / instance) * instance
    costed = np.where(own, gpus * _column(free_jobs, "opportunity_share")[job], options["billed_gpus"])
    to_end = jobs["costed_to_end"][job]
    by_the_second = to_end & ~serving
    exact_length = _column(free_jobs, "work")[job][by_the_second] / pace[by_the_second]
    costed[by_the_second] *= np.minimum(1, exact_length / length[by_the_second])
    options["costed_gpus"] = costed
    options["tail_rent"] = (to_end | (jobs["has_due"][job] & ~own)) * costed * rent[pool, -1]
    _set_values(options, free_jobs, jobs, pace)
    _set_previous_starts(options, scenario, free_jobs)
    return options.compress(first <= options["last_start"])


def _transfer_slots(
    scenario: Scenario, free_jobs: Sequence[Job], has_data: Flags, job: Indexes, site: Indexes
) -> Floats:
    """For pairs of a job and a site: the slots that its data takes from the best source."""
    bandwidth = np.array([each.bandwidth_gbit or HUGE for each in scenario.sites], np.float64)
    source = (has_data * bandwidth).max(axis=1, initial=0)
    gbit = np.minimum(np.where(source > 0, source, HUGE)[job], bandwidth[site])
    minutes = _column(free_jobs, "data_gb")[job] * 8 / gbit / 60
    return np.where(minutes > INSTANT_MINUTES, np.ceil(minutes / scenario.slot_minutes - ROUNDING), 0)


def _set_values(options: Records, free_jobs: Sequence[Job], jobs: Records, pace: Floats) -> None:
    job, length = options["job"], options["length"]
    serving = jobs["is_service"][job]
    work, value = _column(free_jobs, "work")[job], _column(free_jobs, "value")[job]
    # A job with a throughput has one placement on a pool, so its loss there is a constant.
    early = np.clip(jobs["target"][job] - options["first_start"], 0, length)
    done = np.minimum(work, length * pace) + np.minimum(work, early * pace)
    options["undone"] = _whole_values(free_jobs)[job] - serving * done * value
    options["gain"] = ~serving * pace * value
    options["spare"] = ~serving * np.maximum(0, length * pace - work) * value


def _set_previous_starts(options: Records, scenario: Scenario, free_jobs: Sequence[Job]) -> None:
    pool_index = {pool.id: index for index, pool in enumerate(scenario.pools)}
    pool = np.array([pool_index.get(job.promised.pool, -1) if job.promised else -1 for job in free_jobs])
    start = np.array([job.promised.start if job.promised else -1 for job in free_jobs])
    options["previous_start"] = np.where(pool[options["job"]] == options["pool"], start[options["job"]], -1)


def _budgets(scenario: Scenario, payers: Mapping[str, int]) -> Records:
    budgets = [] if scenario.rent_budget is None else [(0, scenario.slots, scenario.rent_budget, 0)]
    of_teams = [(team.budgets, payers[team.id]) for team in scenario.teams if team.budgets]
    for periods, payer in [(scenario.period_budgets, 0), *of_teams]:
        first = 0
        for period in periods:
            if first < scenario.slots:
                budgets.append((first, min(period.end, scenario.slots), period.amount, payer))
            first = period.end
    return np.array(budgets, BUDGET)


def _without_slack_budgets(budgets: Records, options: Records, rent: Floats, resuming: Floats) -> Records:
    """Drop the teams' budgets that no plan could use up, and number the payers that remain from 1."""
    held = np.minimum(options["length"] + resuming[options["job"]], rent.shape[1])
    rents = held * rent.max(axis=1)[options["pool"]]
    costliest = np.zeros(len(resuming))
    np.maximum.at(costliest, options["job"], options["billed_gpus"] * rents + options["copy_cost"])
    payer_of = np.zeros(len(resuming), np.intp)
    payer_of[options["job"]] = options["payer"]
    most = np.bincount(payer_of, costliest, budgets["payer"].max() + 1)
    kept: Records = budgets[(budgets["payer"] == 0) | (budgets["amount"] < most[budgets["payer"]])]
    numbers, payers = np.zeros(len(most), np.int32), np.setdiff1d(kept["payer"], [0])
    numbers[payers] = 1 + np.arange(len(payers))
    kept["payer"], options["payer"] = numbers[kept["payer"]], numbers[options["payer"]]
    return kept


def _subtract_started(
    scenario: Scenario, capacity: Floats, rent: Floats, budgets: Records, payers: Mapping[str, int]
) -> None:
    """Take the started jobs' GPUs out of `capacity`, and what they spend out of `budgets`."""
    pool_index = {pool.id: index for index, pool in enumerate(scenario.pools)}
    started = [(job, job.started) for job in scenario.jobs if job.started]
    pools = np.array([pool_index[where.pool] for _, where in started], np.intp)
    sizes = np.array([job.sizes[0] for job, _ in started], np.float64)
    sizes, _, _ = _shapes(scenario, [job for job, _ in started], np.arange(len(started)), pools, sizes)
    spent = {payer: np.zeros(scenario.slots) for payer in (0, *payers.values())}
    for (job, where), pool, gpus in zip(started, pools.tolist(), sizes.tolist(), strict=True):
        for start, end in where.runs:
            capacity[pool, start:end] -= gpus
        if not len(budgets):
            continue
        bill, instance = np.zeros(scenario.slots), scenario.pools[pool].instance_gpus
        for start, end in where.runs if scenario.pools[pool].purchase != "own" else ():
            bill[start:end] += np.ceil(gpus / instance) * instance * rent[pool, start:end]
        site = scenario.site_by_id[scenario.pools[pool].site]
        if site.id not in job.data_sites:
            bill[where.runs[0][0]] += job.data_gb * site.copy_price_per_gb
        for payer in {0, payers.get(job.team, 0)}:
            spent[payer] += bill
    for budget in budgets:
        used = spent[budget["payer"]][budget["first"] : budget["end"]].sum()
        budget["amount"] = max(0.0, budget["amount"] - used)


def _round_down(capacity: Floats, options: Records) -> None:
    """Tighten the bound by dropping GPUs that no jobs could fill, such as the last 4 where all need 8."""
    unit = np.zeros(len(capacity), np.int64)
    np.gcd.at(unit, options["pool"], options["gpus"].astype(np.int64))
    capacity -= np.where(capacity < HUGE / 2, capacity % np.maximum(unit, 1)[:, None], 0)


def _scales(
    jobs: Records, options: Records, slot_rent: Floats, capacity: Floats
) -> tuple[float, float, float]:
    """Typical money at stake for a GPU slot and for a job, and the most for a job."""
    if not len(options):
        return 1.0, 1.0, max(1.0, float(jobs["unplaced_cost"].max(initial=0)))
    job, pool = options["job"], options["pool"]
    slots, delay_price = slot_rent.shape[1], jobs["delay_price"][job]
    held = np.minimum(options["length"], slots)
    rent = (options["billed_gpus"] > 0) * options["costed_gpus"] * held * slot_rent.mean(axis=1)[pool]
    # What a job loses without an own GPU: the rent, or its value if it may wait.
    stake = np.where(jobs["waiting_late"] > 0, HUGE, jobs["waiting_cost"])
    np.minimum.at(stake, job[rent > 0], rent[rent > 0])
    # One that pays for waiting and cannot rent waits for a job as long as itself, or delays half the queue.
    queues = (delay_price > 0) & (np.bincount(job, rent, len(jobs)) == 0)[job]
    gpus = max(1.0, float(capacity[capacity < HUGE / 2].sum()) / slots)
    delay = np.maximum(delay_price, options["gpus"] / gpus * jobs["delay_price"].sum() / 2)
    np.minimum.at(stake, job[queues], (delay * held)[queues])
    stake = np.where(stake < HUGE, stake, jobs["waiting_cost"])
    counts = np.bincount(job, minlength=len(jobs))
    area = np.bincount(job, options["gpus"] * held, len(jobs)) / np.maximum(counts, 1)
    counted = (stake > 0) & (area > 0)
    slot_value = float(np.median(stake[counted] / area[counted])) if counted.any() else 1.0
    job_value = slot_value * max(1.0, float(np.median(area[counts > 0])))
    costliest = options["costed_gpus"] * held * slot_rent.max(axis=1)[pool] + options["copy_cost"]
    costliest += options["tail_rent"] * options["length"] + options["undone"] + jobs["move_cost"][job]
    costliest += delay_price * (slots + options["length"] - jobs["ideal_finish"][job])
    most = max(float(costliest.max()), float(jobs["waiting_cost"][jobs["unplaced_cost"] > 0].max(initial=0)))
    return slot_value, job_value, max(job_value, most)
