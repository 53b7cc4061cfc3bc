"""The month's utilization, the cost of idleness, and the use of commitments."""

from collections import defaultdict
from collections.abc import Iterator

from django.urls import reverse

from billing.reports.month.base import (
    MonthFacts,
    PagePart,
    Row,
    hours,
    largest,
    percent,
    percent_text,
    sums,
    whole,
)
from billing.selectors.month_use import MonthUse
from billing.states import Part
from core.report_sections import Column, Figure, Section
from core.text import count

NO_JOB = "Own GPUs without a job"
IN_JOBS = "Idle inside jobs"
UNUSED = "Unused commitments"
NO_RUN = "Rented but idle"
IDLE_PARTS = {"no_job": NO_JOB, "in_jobs": IN_JOBS, "unused": UNUSED, "no_run": NO_RUN}
POOL_HOURS = {
    "owned": "Owned",
    "allocated": "Allocated",
    "assumed": "Of that, assumed",
    "measured": "Measured",
    "busy": "Busy",
}


def use_part(facts: MonthFacts) -> PagePart:
    use = facts.summary.use
    if not facts.user.sees_all_teams:
        use = MonthUse(measured=[line for line in use.measured if facts.sees(line.team_id)])
    pools, idle = _pools(facts, use), _idle_rows(facts, use)
    by_cause = _by_cause(facts, idle)
    sections = [by_cause, _commitments(facts, use)] if use.commitments else [by_cause]
    return PagePart([_utilization_figure(facts, use), _idle_figure(facts, idle)], sections, [pools, idle])


def _utilization_figure(facts: MonthFacts, use: MonthUse) -> Figure:
    link, measured = facts.link(rows="pools"), sum(line.measured for line in use.measured)
    busy = percent_text(percent(sum(line.busy for line in use.measured), measured))
    coverage = percent_text(percent(measured, sum(line.allocated for line in use.measured)))
    if not use.own_pools:
        return Figure(
            "GPUs busy in jobs",
            busy,
            f"{coverage} of their hours measured" if measured else "Not measured",
            link,
        )
    owned, allocated, assumed = (
        sum(getattr(line, name) for line in use.own_pools) for name in ("owned", "allocated", "assumed")
    )
    hint = f"{percent_text(percent(assumed, allocated))} of that assumed. " if assumed else ""
    hint += f"Measured jobs kept their GPUs {busy} busy" if measured else "Use inside jobs is not measured"
    return Figure("Own GPUs allocated", percent_text(percent(allocated, owned)), hint, link)


def _idle_figure(facts: MonthFacts, idle: Section) -> Figure:
    cost = idle.totals[0]["cost"]
    hint = "No idle hours are known"
    if idle_hours := idle.totals[0]["gpu_hours"]:
        hint = f"Estimated, for {hours('gpu_hours').shown(idle_hours, facts.currency)} GPU hours"
    if unpriced := sum(row["gpu_hours"] or 0 for row in idle.rows if row["cost"] is None):
        hint = f"{count(max(1, round(unpriced)), 'idle GPU hour')} without a price"
    return Figure(
        "Cost of idleness", "–" if cost is None else facts.money(cost), hint, facts.link(rows=idle.name)
    )


def _pools(facts: MonthFacts, use: MonthUse) -> Section:
    pools = defaultdict[str, Row](lambda: dict.fromkeys(POOL_HOURS))
    for line in use.measured:
        row = pools[line.pool]
        row["allocated"] = (row["allocated"] or 0) + line.allocated
        if line.measured:
            row |= sums([row, {"measured": line.measured, "busy": line.busy}], "measured", "busy")
    for own in use.own_pools:
        pools[own.pool] |= {"owned": own.owned, "allocated": own.allocated, "assumed": own.assumed}
    rows = [_with_shares({"pool": name, **row}) for name, row in sorted(pools.items())]
    parts = {"Own": [row for row in rows if row["owned"]], "All": rows}
    totals = [_with_shares({"pool": name, **sums(part, *POOL_HOURS)}) for name, part in parts.items() if part]
    if totals:
        totals[-1]["allocated_percent"] = None  # Rented hours are no share of the owned ones.
    columns = [Column("pool", "Pool"), *(hours(key, label) for key, label in POOL_HOURS.items())]
    columns.insert(3, Column("allocated_percent", "Allocated, %", "percent"))
    columns.append(Column("busy_percent", "Busy, %", "percent"))
    about = "In GPU hours. Busy is a share of the measured hours, which are those of the month in UTC."
    return facts.section("pools", "Utilization by pool", about, columns, rows, totals=totals, is_whole=True)


def _with_shares(row: Row) -> Row:
    return row | {
        "allocated_percent": percent(row["allocated"], row["owned"]),
        "busy_percent": percent(row["busy"], row["measured"]),
    }


def _idle_lines(facts: MonthFacts, use: MonthUse) -> Iterator[Row]:
    for pool in use.own_pools:
        yield {"cause": NO_JOB, "what": pool.pool, "gpu_hours": pool.unallocated, "cost": pool.cost}
    for line in use.measured:
        if line.idle:
            what = f"{line.pool}, {facts.team(line.team_id)}"
            yield {"cause": IN_JOBS, "what": what, "gpu_hours": line.idle, "cost": line.cost}
    for each in use.commitments:
        if each.known:
            yield {
                "cause": UNUSED,
                "what": each.name,
                "gpu_hours": each.known - each.used,
                "cost": each.waste,
            }
    for rent in use.idle_rents:
        url = reverse("invoice-part", args=[rent.invoice_id, Part.IDLE]) if facts.user.is_planner else ""
        yield {"cause": NO_RUN, "what": rent.invoice, "gpu_hours": None, "cost": rent.cost, "url": url}


def _idle_rows(facts: MonthFacts, use: MonthUse) -> Section:
    rows = list(_idle_lines(facts, use))
    if facts.part in IDLE_PARTS:
        rows = [row for row in rows if row["cause"] == IDLE_PARTS[facts.part]]
    columns = [
        Column("what", "What"),
        Column("cause", "Cause"),
        Column("gpu_hours", "GPU hours", "number"),
        Column("cost", "Cost", "money"),
    ]
    about = "Own GPUs count at their idle costs. Only those without a job are not also in the spend."
    totals = [{"what": "Total", **sums(rows, "gpu_hours", "cost")}]
    title = facts.titled("Idle hours", IDLE_PARTS)
    return facts.section("idle", title, about, columns, rows, totals=totals, is_whole=True)


def _by_cause(facts: MonthFacts, idle: Section) -> Section:
    link = facts.link(rows=idle.name)
    rows = [
        {"cause": cause, "url": facts.link(rows=idle.name, part=name), **sums(part, "gpu_hours", "cost")}
        for name, cause in IDLE_PARTS.items()
        if (part := [row for row in idle.rows if row["cause"] == cause])
    ]
    columns = [Column("cause", "Cause"), hours("gpu_hours"), whole("cost", "Cost")]
    totals = [{**idle.totals[0], "cause": "Total"}]
    return facts.section("idleness", "Idleness", idle.about, columns, rows, totals=totals, url=link)


def _commitments(facts: MonthFacts, use: MonthUse) -> Section:
    unused = facts.link(rows="idle", part="unused")
    link = reverse("commitment-list") if facts.user.is_planner else unused
    rows: list[Row] = [
        {
            "commitment": each.name,
            "url": link,
            "gpu_hours": each.hours,
            "known": each.known,
            "used": each.used,
        }
        | {"price": each.price, "waste": each.waste}
        for each in sorted(use.commitments, key=lambda each: -(each.price or 0))
    ]
    rows = largest(rows, "commitment", "gpu_hours", "known", "used", "price", "waste")
    for row in rows:
        row["used_percent"] = percent(row["used"], row["known"])
    columns = [
        Column("commitment", "Commitment"),
        hours("gpu_hours"),
        Column("used_percent", "Used, %", "percent"),
    ]
    columns += [whole("price", "Price"), whole("waste", "Unused")]
    about = "The month's share of each."
    if any(each.price is None for each in use.commitments):
        about += " Those without an exchange rate are in no total."
    if (unknown := sum(each.hours - each.known for each in use.commitments)) >= 1:
        about += (
            f" No run or invoice tells of {unknown:,.0f} GPU hours, so they count as neither used nor unused."
        )
    return facts.section("commitments", "Commitments", about, columns, rows, url=unused)
