"""The weeks on which the scheduler checks a plan: sampled, grown to their month, and cut down to size."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from core.slots import DAY, HOUR, SLOT
from planner.capacity.demand import WEEK, Demand, Floats, between, load_of
from planner.capacity.forecast import Forecast, demand_level, growth_by_team, project_gpus
from planner.capacity.market import Market
from planner.simulation.replay.workload import Arrival
from planner.states import Kind

SAMPLED_WEEKS = 3
# The scheduler replans at every event. Above this many jobs they are bundled, and begin and end on the hour.
EXACT_JOBS = 150
MOST_JOBS = 220
# A bundle waits far longer than its small jobs would. So this many of them are played too, as they are.
SAMPLED_SMALL_JOBS = 50
PROJECT_TEAM = "(projects)"


@dataclass(frozen=True)
class Week:
    """`members` says for how many jobs each arrival's wait and deadline stand. A bundle's stand for none."""

    month: int
    start: int
    seconds: int
    arrivals: Sequence[Arrival]
    members: Sequence[float]


def sampled_weeks(demand: Demand, forecast: Forecast, training_value: float) -> list[Week]:
    """A usual, a busy and a quiet week, in an early, a middle and a late month."""
    seconds, question = min(WEEK, demand.seconds), forecast.question
    load = load_of(demand.arrivals, demand.seconds)
    starts = sorted(
        np.linspace(0, demand.seconds - seconds, math.ceil(demand.seconds / seconds)) // DAY * DAY,
        key=lambda start: load[int(start) // SLOT :][: seconds // SLOT].mean(),
    )
    rates, weeks = growth_by_team(question, demand), []
    for number in range(SAMPLED_WEEKS):
        month = int(question.months * (number + 0.5) / SAMPLED_WEEKS)
        start = int(starts[int(len(starts) * ((number + 1) % SAMPLED_WEEKS + 0.5) / SAMPLED_WEEKS)])
        factors = {
            team: demand_level(question, rate, month) * forecast.demand_factor for team, rate in rates.items()
        }
        gpus = round(project_gpus(question, month) * forecast.demand_factor)
        jobs = [
            *_project_jobs(gpus, seconds, training_value),
            *between(demand.arrivals, start, start + seconds),
        ]
        weeks.append(Week(month, start, seconds, *resampled(jobs, factors, seconds, forecast.market)))
    return weeks


def _project_jobs(gpus: int, seconds: int, value: float) -> list[Arrival]:
    """Jobs without checkpoints that keep that many GPUs busy: a node each, or about 16 larger ones."""
    size = 8 * max(1, gpus // 128)
    sizes = filter(None, [size] * (gpus // size) + [gpus % size])
    job = Arrival(
        submit=0,
        seconds=seconds,
        estimate=seconds,
        gpus=0,
        team=PROJECT_TEAM,
        kind=Kind.TRAINING,
        value=value,
    )
    return [replace(job, gpus=each) for each in sizes]


def resampled(
    jobs: Sequence[Arrival], factors: Mapping[str, float], seconds: int, market: Market
) -> tuple[list[Arrival], list[float]]:
    """Jobs with `factors` times each team's work, about `MOST_JOBS` at most, and their `Week.members`.

    This is systematic sampling within classes of size: work is owed until it fills a job.
    """
    weights = np.array([factors.get(each.team, 1) for each in jobs])
    work = np.array([each.gpus * min(each.seconds, seconds) for each in jobs], float)
    is_exact = weights.sum() <= EXACT_JOBS
    least_work = 0 if is_exact else _least_work(work, weights)
    busy = float(np.quantile(load_of(jobs, seconds), 0.9) * (work @ weights) / max(1, work.sum()))
    widest = max(8, busy / 24)  # Wider bundles would leave gaps in the fleet that real jobs fill.
    owed, waiting = defaultdict[int, float](float), defaultdict[int, float](float)
    is_small = work < least_work
    rows = _sample([job for job, small in zip(jobs, is_small, strict=True) if small], weights[is_small])
    for job, weight, amount in zip(jobs, weights.tolist(), work.tolist(), strict=True):
        gpus, length = (job.gpus, job.seconds) if is_exact else _shape(job, least_work, widest, seconds)
        size, each = int(math.log(max(amount, least_work / 64), 4)), gpus * min(length, seconds)
        owed[size] += weight * amount
        waiting[size] += weight
        if (copies := round(owed[size] / each)) > 0:
            share = waiting.pop(size) / copies
            played = job if is_exact else _bundle(job, gpus, length, share, market)
            rows += [(played, 0 if amount < least_work else 1)] * copies
            owed[size] -= copies * each
    rows.sort(key=lambda row: row[0].submit)
    return [job for job, _ in rows], [members for _, members in rows]


def _sample(jobs: Sequence[Arrival], weights: Floats) -> list[tuple[Arrival, float]]:
    """Evenly spaced jobs, moved to the full hour, each with the number that it stands for."""
    if not jobs:
        return []
    number = min(len(jobs), SAMPLED_SMALL_JOBS)
    members = float(weights.sum()) / number
    chosen = (jobs[index] for index in np.searchsorted(weights.cumsum(), (np.arange(number) + 0.5) * members))
    return [(replace(job, submit=job.submit // HOUR * HOUR), members) for job in chosen]


def _least_work(work: Floats, weights: Floats) -> float:
    """The size up to which jobs are bundled, so that about `MOST_JOBS` remain."""
    least = float(HOUR)
    while weights @ np.minimum(1, work / least) > MOST_JOBS:
        least *= 1.1
    return least


def _shape(job: Arrival, least_work: float, widest: float, longest: int) -> tuple[int, int]:
    """A small job first gets more GPUs, which keeps its load at its time of day, and then more hours."""
    gpus, seconds = job.gpus, max(HOUR, job.seconds)
    while gpus * seconds < least_work and (2 * gpus <= widest or gpus * longest < least_work):
        gpus *= 2
    return gpus, HOUR * round(max(seconds, least_work / gpus) / HOUR)


def _bundle(job: Arrival, gpus: int, seconds: int, members: float, market: Market) -> Arrival:
    submit = job.submit // HOUR * HOUR
    # The error of an estimate is kept in seconds: a day's time limit on a short job must not grow.
    estimate = job.estimate and max(seconds // 2, seconds + job.estimate - job.seconds)
    deadline = job.deadline and submit + job.deadline - job.submit + max(0, seconds - job.seconds)
    value, rules = job.value, market.empty.rules
    if members > 1 and rules.wait_value_share and deadline is None:
        # Its waiting then costs as much as that of all its members.
        work = gpus * seconds * market.speed / HOUR
        value += (members - 1) * rules.wait_price * 24 / rules.wait_value_share / work
    changes = {"submit": submit, "seconds": seconds, "estimate": estimate, "gpus": gpus}
    return replace(job, deadline=deadline, value=value, **changes)  # type: ignore[arg-type]
