"""Turns a scenario file into a validated Scenario."""

import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeVar

from planner.engine import fields as parsers
from planner.engine.fields import MAX_WHOLE, Fields, Parser, ScenarioError, list_of, shown, text, whole
from planner.engine.scenario import (
    Job,
    Limits,
    PeriodBudget,
    Pool,
    PreviousPlacement,
    Purchase,
    Runs,
    Scenario,
    Site,
    Started,
    Team,
)

T = TypeVar("T")
SCENARIO_FORMAT = "gpuplan-scenario/1"
DEFAULT_LIMITS = Limits()
MOST_SIZES = 16

amount = parsers.number()
count = whole()
positive_count = whole(1)
rate = parsers.number(1e-6, MAX_WHOLE)
fraction = parsers.number(0, 1)


class KnownJobs:
    """A cache of parsed jobs, by an entry's content and the slots, sites and pools that it refers to."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.jobs: dict[tuple[str, str], Job] = {}

    def read(
        self, setting: str, entries: Iterable[Fields], parse: Callable[[Fields], Job]
    ) -> tuple[Job, ...]:
        if len(self.jobs) > self.most:
            self.jobs = {}
        known, setting, jobs = self.jobs, sys.intern(setting), []
        for fields in entries:
            if (key := (setting, repr(fields.values))) not in known:
                known[key] = parse(fields)
            jobs.append(known[key])
        return tuple(jobs)


def read_scenario(path: str | Path, limits: Limits = DEFAULT_LIMITS) -> Scenario:
    """Read a scenario file. Raises ScenarioError, which names the file or the field at fault."""
    return parse_scenario(parsers.read_json(path), limits)


def parse_scenario(data: object, limits: Limits = DEFAULT_LIMITS, known: KnownJobs | None = None) -> Scenario:
    """Validate a decoded scenario file. Raises ScenarioError, which names the field at fault.

    `known` keeps the jobs that were read, for a caller whose next scenario has most of them too.
    """
    top = Fields(data, "")
    top.optional("format", parsers.one_of(SCENARIO_FORMAT))
    slots = top.require("slots", positive_count)
    if slots > limits.slots:
        raise top.error("slots", f"is {slots:,}; the limit is {limits.slots:,}")
    sites = tuple(_site(fields) for fields in top.require("sites", list_of(Fields)))
    site_id = _reference(_unique_ids(sites, "sites"), "site")
    pool_fields = top.require("pools", list_of(Fields, limits.pools))
    pools = tuple(_pool(fields, slots, site_id) for fields in pool_fields)
    pool_id = _reference(_unique_ids(pools, "pools"), "pool")
    job_fields = top.require("jobs", list_of(Fields, limits.jobs))
    if known is None:
        jobs = tuple(_job(fields, slots, site_id, pool_id) for fields in job_fields)
    else:
        setting = repr((slots, [site.id for site in sites], [pool.id for pool in pools]))
        jobs = known.read(setting, job_fields, lambda fields: _job(fields, slots, site_id, pool_id))
    _require_order(jobs, _reference(_unique_ids(jobs, "jobs"), "job"))
    return Scenario(
        slots=slots,
        slot_minutes=top.require("slot_minutes", rate),
        resume_slots=top.require("resume_slots", count),
        sites=sites,
        pools=pools,
        jobs=jobs,
        now=top.get("now", count, 0),
        rent_budget=top.optional("rent_budget", amount),
        period_budgets=_period_budgets(top.get("period_budgets", list_of(Fields, limits.slots), ())),
        name=top.get("name", text, ""),
        start=top.get("start", text, ""),
        currency=top.get("currency", text, ""),
        teams=_teams(top.get("teams", list_of(Fields, limits.jobs), ()), limits),
        patience_hours=top.optional("patience_hours", amount),
    )


def _unique_ids(items: Iterable[Site | Pool | Job | Team], field: str) -> set[str]:
    ids = set()
    for index, item in enumerate(items):
        if item.id in ids:
            raise ScenarioError(f"{field}[{index}].id", f"{shown(item.id)} is used twice")
        ids.add(item.id)
    return ids


def _reference(ids: Collection[str], noun: str) -> Parser[str]:
    def parse(value: object, field: str) -> str:
        if text(value, field) not in ids:
            raise ScenarioError(field, f"there is no {noun} {shown(value)}")
        return str(value)

    return parse


def _set_of(parse_item: Parser[str]) -> Parser[frozenset[str]]:
    return lambda value, field: frozenset(list_of(parse_item)(value, field))


def _per_slot(parse_item: Parser[T], slots: int) -> Parser[tuple[T, ...]]:
    def parse(value: object, field: str) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            return (parse_item(value, field),) * slots
        if len(value) != slots:
            raise ScenarioError(field, f"has {len(value):,} entries, but there are {slots:,} slots")
        return list_of(parse_item)(value, field)

    return parse


def _count_or_unlimited(value: object, field: str) -> int | None:
    return None if value is None else count(value, field)


def _platform(value: object, field: str) -> str:
    """Any text, but not a variant of "cuda": the format would take that for another platform."""
    name = text(value, field)
    if name != "cuda" and unicodedata.normalize("NFKC", name).casefold().strip(" \t\n.") == "cuda":
        raise ScenarioError(field, f'must be spelled "cuda", not {shown(name)}')
    return name


def _switch(value: object, field: str) -> bool:
    return value if isinstance(value, bool) else bool(whole(0, 1)(value, field))


def _site(fields: Fields) -> Site:
    return Site(
        id=fields.require("id", text),
        copy_slots=fields.require("copy_slots", count),
        copy_price_per_gb=fields.get("copy_price_per_gb", amount, 0.0),
        bandwidth_gbit=fields.optional("bandwidth_gbit", rate),
    )


def _pool(fields: Fields, slots: int, site_id: Parser[str]) -> Pool:
    purchase: Purchase = fields.require("purchase", parsers.one_of("own", "on_demand", "spot"))
    own = purchase == "own"
    capacity: Parser[int | None] = count if own else _count_or_unlimited
    if fields.has("opportunity_price") and not own:
        raise fields.error("opportunity_price", "is for own pools only")
    return Pool(
        id=fields.require("id", text),
        site=fields.require("site", site_id),
        gpu_type=fields.require("gpu_type", text),
        memory_gb=fields.require("memory_gb", amount),
        speed=fields.require("speed", rate),
        platform=fields.require("platform", _platform),
        purchase=purchase,
        gpus=fields.require("gpus", _per_slot(capacity, slots)),
        price=(0.0,) * slots if own else fields.require("price", _per_slot(amount, slots)),
        surcharge=fields.get("surcharge", amount, 0.0),
        instance_gpus=fields.get("instance_gpus", positive_count, 1),
        can_start=fields.optional("can_start", _per_slot(_switch, slots)),
        opportunity_price=fields.optional("opportunity_price", _per_slot(amount, slots)),
        machine_gpus=fields.optional("machine_gpus", positive_count),
        spans_from=fields.optional("spans_from", positive_count),
    )


def _job(fields: Fields, slots: int, site_id: Parser[str], pool_id: Parser[str]) -> Job:
    release = fields.require("release", count)
    throughput = fields.optional("throughput", rate)
    deadline = fields.optional("deadline", whole(-MAX_WHOLE, slots))
    due = fields.optional("due", whole(slots + 1))
    if deadline is not None and due is not None:
        raise fields.error("due", "cannot be given together with deadline")
    if throughput is not None and (deadline is None or deadline <= release):
        raise fields.error("deadline", "must be after release for a job with a throughput")
    checkpointable = fields.get("checkpointable", parsers.flag, False)
    max_pauses = fields.get("max_pauses", count, 1)
    started, promised = fields.optional("pinned", Fields), fields.optional("promised", Fields)
    has_priority = deadline is not None or due is not None or fields.has("priority")
    choices = tuple(sorted(set(fields.optional("gpu_choices", list_of(positive_count, MOST_SIZES)) or ())))
    if choices and throughput is not None:
        raise fields.error("gpu_choices", "cannot be given together with throughput")
    return Job(
        id=fields.require("id", text),
        team=fields.get("team", text, ""),
        kind=fields.require("kind", text),
        release=release,
        data_sites=fields.require("data_sites", list_of(site_id)),
        gpus=fields.require("gpus", positive_count) if throughput is None else 0,
        work=fields.require("work", amount) if throughput is None else fields.get("work", amount, 0.0),
        throughput=throughput,
        gpu_step=fields.get("gpu_step", positive_count, 1),
        deadline=deadline,
        due=due,
        priority=fields.require("priority", whole(1, 3)) if has_priority else 3,
        urgent=fields.get("urgent", parsers.flag, False),
        value=fields.get("value", amount, 0.0),
        target=fields.optional("target", count),
        checkpointable=checkpointable,
        max_pauses=max_pauses if checkpointable else 0,
        min_memory_gb=fields.get("min_memory_gb", amount, 0.0),
        cuda_only=fields.get("cuda_only", parsers.flag, False),
        own_only=fields.get("own_only", parsers.flag, False),
        sites=fields.optional("sites", _set_of(site_id)),
        gpu_types=fields.optional("gpu_types", _set_of(text)),
        pools=fields.optional("pools", _set_of(pool_id)),
        start_at=fields.optional("start_at", count),
        start_by=fields.optional("start_by", count),
        only_in=fields.optional("only_in", _windows),
        data_gb=fields.get("data_gb", amount, 0.0),
        cost_ceiling=fields.optional("cost_ceiling", amount),
        started=_started(started, slots, pool_id, choices) if started else None,
        promised=_previous_placement(promised) if promised else None,
        after=fields.get("after", list_of(text), ()),
        waited_hours=fields.optional("waited_hours", amount),
        wait_price=fields.optional("wait_price", amount),
        unplaced_cost=fields.get("unplaced_cost", amount, 0.0),
        opportunity_share=fields.get("opportunity_share", amount, 1.0),
        gpu_choices=choices,
        scaling_efficiency=fields.get("scaling_efficiency", parsers.number(0.5, 1), 1.0),
        independent_workers=fields.get("independent_workers", parsers.flag, False),
    )


def _require_order(jobs: Sequence[Job], job_id: Parser[str]) -> None:
    for index, job in enumerate(jobs):
        if job.after:
            list_of(job_id)(job.after, f"jobs[{index}].after")
    try:
        TopologicalSorter({job.id: job.after for job in jobs if job.after}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        index = next(index for index, job in enumerate(jobs) if job.id == cycle[0])
        names = " after ".join(map(shown, cycle[:6])) + (" ..." if len(cycle) > 6 else "")
        raise ScenarioError(f"jobs[{index}].after", f"forms a cycle: {names}") from None


def _teams(entries: Iterable[Fields], limits: Limits) -> tuple[Team, ...]:
    teams, total = [], 0.0
    for fields in entries:
        team = Team(
            id=fields.require("id", text),
            budgets=_period_budgets(fields.get("budgets", list_of(Fields, limits.slots), ())),
            share=fields.optional("share", fraction),
            recent_use=fields.optional("recent_use", fraction),
        )
        total += team.share or 0
        if total > 1 + 1e-6:
            raise fields.error("share", f"brings the shares to {total:.7g}; they may add up to at most 1")
        teams.append(team)
    _unique_ids(teams, "teams")
    return tuple(teams)


def _windows(value: object, field: str) -> Runs:
    spans = list_of(parsers.span)(value, field)
    if not parsers.are_ascending(spans):
        raise ScenarioError(field, "must be [start, end] spans, in order and apart")
    return spans


def _started(fields: Fields, slots: int, pool_id: Parser[str], choices: Sequence[int]) -> Started:
    runs = fields.require("runs", list_of(parsers.span))
    if not (runs and parsers.are_ascending(runs, 0, slots)):
        raise fields.error("runs", f"must be one or more spans, in order, apart and within 0 to {slots}")
    gpus = int(fields.require("gpus", parsers.one_of(*choices))) if choices else None
    return Started(fields.require("pool", pool_id), runs, gpus)


def _previous_placement(fields: Fields) -> PreviousPlacement:
    # The pool may be gone and the start past: the job then moves whatever the plan.
    pool, start = fields.require("pool", text), fields.require("start", whole(-MAX_WHOLE))
    return PreviousPlacement(pool, start, fields.require("move_cost", amount))


def _period_budgets(entries: Iterable[Fields]) -> tuple[PeriodBudget, ...]:
    budgets: list[PeriodBudget] = []
    for fields in entries:
        end = fields.require("end", whole(budgets[-1].end + 1 if budgets else 1))
        budgets.append(PeriodBudget(end, fields.require("amount", amount)))
    return tuple(budgets)
