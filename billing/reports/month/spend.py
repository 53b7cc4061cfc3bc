"""The month's spend: by purchase, beside the months before, by team and project, and for a GPU hour."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import dropwhile

from billing.charts import months_chart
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
from billing.reports.month.unallocated import unallocated_rows
from billing.selectors.chargeback import MONTH
from billing.selectors.month_spend import (
    CORRECTIONS,
    OTHER,
    OWN,
    PURCHASES,
    UNSPLIT,
    MonthSpend,
    RentLine,
    SpendLine,
)
from billing.selectors.month_summary import first_month, spend_of
from billing.selectors.payers import NO_PROJECT
from core.money import ZERO, format_rate, total
from core.report_sections import Column, Figure, Section

MONTHS_BEFORE = 5
AMOUNTS = {"confirmed": "Confirmed", "uninvoiced": "Not invoiced", "assumed": "Assumed", "total": "Total"}
ONLY_IF_USED = (UNSPLIT, OTHER, CORRECTIONS)
RENTED = "rented"
CHARGE_PARTS = PURCHASES | {RENTED: "Rented by teams"}


def spend_details(facts: MonthFacts) -> list[Section]:
    """The part's details alone, which need no earlier month."""
    return [_charges(facts), _teams(facts), *unallocated_rows(facts)]


def spend_part(facts: MonthFacts) -> PagePart:
    since = first_month() or facts.month
    earlier = (facts.month - ago * MONTH for ago in range(MONTHS_BEFORE, 0, -1))
    months = {month: facts.visible(spend_of(month, facts.now)) for month in earlier if month >= since}
    months = dict(dropwhile(lambda pair: not pair[1].lines, months.items()))
    before = months.get(facts.month - MONTH)
    months[facts.month] = facts.spend
    history, teams, rates = _months(facts, months), _teams(facts), _rates(facts)
    largest_teams = largest(teams.rows, "team", "gpu_hours", "confirmed", "estimated", "rent", "budget")
    return PagePart(
        [*_spend_figures(facts, before), _budget_figure(facts), _rate_figure(facts, rates)],
        [
            _by_purchase(facts, before),
            history,
            replace(
                teams,
                name="teams",
                title="Largest teams",
                rows=largest_teams,
                url=facts.link(rows=teams.name),
            ),
            _projects(facts),
            rates,
        ],
        spend_details(facts),
    )


def _amounts(lines: Iterable[SpendLine]) -> Row:
    lines = list(lines)
    row = {
        name: total(getattr(line, name) for line in lines) for name in ("confirmed", "uninvoiced", "assumed")
    }
    return row | {"estimated": row["uninvoiced"] + row["assumed"], "total": total(row.values())}


def _purchases(spends: Iterable[MonthSpend]) -> list[str]:
    used = {line.purchase for spend in spends for line in spend.lines}
    return [purchase for purchase in PURCHASES if purchase in used or purchase not in ONLY_IF_USED]


def _of(spend: MonthSpend, purchase: str) -> Row:
    return _amounts(line for line in spend.lines if line.purchase == purchase)


def _spend_figures(facts: MonthFacts, before: MonthSpend | None) -> list[Figure]:
    now = _amounts(facts.spend.lines)
    hint = "Invoices, and own GPUs at their internal rates"
    if before and before.lines:
        hint = (
            f"All of {facts.month - MONTH:%B}: {facts.money(_amounts(before.lines)['confirmed'])} confirmed"
        )
    parts = f"{facts.money(now['uninvoiced'])} not invoiced, {facts.money(now['assumed'])} assumed"
    link = facts.link(rows="charges")
    return [
        Figure("Confirmed spend", facts.money(now["confirmed"]), hint, link),
        Figure("Estimated, in addition", facts.money(now["estimated"]), parts, link),
    ]


def _budgeted(rents: Sequence[RentLine]) -> Row:
    """The budgets, and the rent of the teams that have one."""
    limited = [line for line in rents if line.budget is not None]
    return sums(({"rent": line.rent, "budget": line.budget} for line in limited), "rent", "budget")


def _budget_figure(facts: MonthFacts) -> Figure:
    rents, link = facts.spend.rents, facts.link(rows="budgets")
    found = _budgeted(rents)
    if found["budget"] is None:
        return Figure(
            "Rent against budget", "–", "No team has a budget" if facts.is_recorded else "Not recorded", link
        )
    hint = f"{facts.money(found['rent'])} of {facts.money(found['budget'])}"
    if assumed := total(line.assumed for line in rents if line.budget is not None):
        hint += f", {facts.money(assumed)} of it assumed"
    if over := sum(line.budget is not None and line.rent > line.budget for line in rents):
        hint += f"; {over} over budget"
    return Figure("Rent against budget", percent_text(percent(found["rent"], found["budget"])), hint, link)


def _rate_figure(facts: MonthFacts, rates: Section) -> Figure:
    row = rates.totals[0]
    rate = "–" if row["rate"] is None else format_rate(round(row["rate"], 2), facts.currency)
    hint = (
        f"Over {row['gpu_hours']:,.0f} confirmed GPU hours" if row["gpu_hours"] else "No confirmed GPU hours"
    )
    return Figure("Cost per GPU hour", rate, hint, f"{facts.link('chargeback')}#rates")


def _by_purchase(facts: MonthFacts, before: MonthSpend | None) -> Section:
    link = facts.link(rows="charges")
    rows = [
        {"purchase": PURCHASES[each], "url": facts.link(rows="charges", part=each)}
        | {"before": before and _of(before, each)["total"]}
        | _of(facts.spend, each)
        for each in _purchases(filter(None, [facts.spend, before]))
    ]
    columns = [Column("purchase", "Bought as"), *(whole(key, label) for key, label in AMOUNTS.items())]
    columns += [whole("before", f"{facts.month - MONTH:%b} total")] if before else []
    totals = [{"purchase": "Total", **sums(rows, *AMOUNTS, "before")}]
    about = "Not invoiced: estimated from the quotes. Assumed: nobody has confirmed the runs."
    return facts.section("spend", "Spend", about, columns, rows, totals=totals, url=link)


def _is_in(line: SpendLine, part: str) -> bool:
    if part == RENTED:
        return bool(line.team_id) and line.purchase not in (OWN, CORRECTIONS)
    return part in ("", line.purchase)


def _charges(facts: MonthFacts) -> Section:
    order = list(PURCHASES)
    lines = sorted(
        (line for line in facts.spend.lines if _is_in(line, facts.part)),
        key=lambda line: (order.index(line.purchase), line.provider, facts.team(line.team_id)),
    )
    rows = [
        {"purchase": PURCHASES[line.purchase], "provider": line.provider, "team": facts.team(line.team_id)}
        | _amounts([line])
        for line in lines
    ]
    columns = [Column("purchase", "Bought as"), Column("provider", "Provider"), Column("team", "Team")]
    columns += [Column(key, label, "money") for key, label in AMOUNTS.items()]
    about = "The confirmed amounts are the chargeback's."
    totals = [{"purchase": "Total", **_amounts(lines)}]
    more = {"totals": totals, "is_whole": True, "url": facts.link("chargeback")}
    title = facts.titled("Spend by provider and team", CHARGE_PARTS)
    return facts.section("charges", title, about, columns, rows, **more)


def _months(facts: MonthFacts, months: dict[date, MonthSpend]) -> Section:
    purchases = _purchases(months.values())
    rows: list[Row] = [
        {"month": month, "url": facts.link(month=f"{month:%Y-%m}")}
        | {purchase: _of(spend, purchase)["confirmed"] for purchase in purchases}
        | _amounts(spend.lines)
        | _budgeted(spend.rents)
        for month, spend in months.items()
    ]
    series = {purchase: PURCHASES[purchase] for purchase in purchases}
    own = [_of(spend, OWN)["estimated"] for spend in months.values()]
    rented = {label: [row[key] for row in rows] for key, label in series.items()}
    others = [row["estimated"] - part for row, part in zip(rows, own, strict=True)]
    panels = {
        "Own GPUs": {PURCHASES[OWN]: rented.pop(PURCHASES[OWN]), "Estimated": own},
        "Rented and other": rented | {"Estimated": others},
    }
    chart = months_chart([f"{month:%b}" for month in months], panels, facts.currency)
    amounts = series | {
        "confirmed": "Confirmed",
        "estimated": "Estimated",
        "rent": "Rent",
        "budget": "Rent budget",
    }
    columns = [Column("month", "Month", "month"), *(whole(key, label) for key, label in amounts.items())]
    about = (
        "Confirmed amounts, by how they were bought. "
        "Rent is what counts against the teams' budgets: their runs at the quotes, not the invoices."
    )
    return facts.section("months", "Month by month", about, columns, rows, chart=chart)


def _teams(facts: MonthFacts) -> Section:
    rents = {line.team_id: line for line in facts.spend.rents}
    used = defaultdict[int | None, Decimal](Decimal)
    for each in facts.chargeback.usage or ():
        used[each.team_id] += each.hours
    lines = defaultdict[int | None, list[SpendLine]](list)
    for line in facts.spend.lines:
        lines[line.team_id].append(line)
    rows: list[Row] = []
    for team_id in filter(None, {*lines, *rents, *filter(facts.sees, used)}):
        row = {"team": facts.team(team_id), "gpu_hours": used.get(team_id), **_amounts(lines[team_id])}
        if rent := rents.get(team_id):
            row |= {"rent": rent.rent, "budget": rent.budget}
        rows.append({"rent": None, "budget": None, "url": facts.team_link(team_id)} | row)
    rows.sort(key=lambda row: (-row["total"], row["team"]))
    totals = [{"team": "All teams", **sums(rows, "gpu_hours", "confirmed", "estimated", "rent", "budget")}]
    budgeted = _budgeted(facts.spend.rents)
    if budgeted["budget"] is not None and budgeted["rent"] != totals[0]["rent"]:
        totals.insert(0, {"team": "Teams with a budget", **budgeted})
    if lines[None]:
        totals += [
            {"team": facts.team(None), "url": facts.link(rows="unallocated"), **_amounts(lines[None])},
            {"team": "Total", **_amounts(facts.spend.lines)},
        ]
    columns = [Column("team", "Team"), hours("gpu_hours"), whole("confirmed", "Confirmed")]
    columns += [whole("estimated", "Estimated"), whole("rent", "Rent"), whole("budget", "Budget")]
    about = "The budget is for rent alone: rented runs at their quotes, assumed ones too."
    return facts.section(
        "budgets", "Teams and budgets", about, columns, rows, totals=totals, url=facts.link("chargeback")
    )


def _projects(facts: MonthFacts) -> Section:
    amounts, used = defaultdict[str, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
    for key, amount in facts.chargeback.converted.items():
        if key.team_id and facts.sees(key.team_id):
            amounts[key.project] += amount
    for each in facts.chargeback.usage or ():
        if facts.sees(each.team_id):
            used[each.project] += each.hours
    rows: dict[str, Row] = {
        project: {
            "project": project or NO_PROJECT,
            "gpu_hours": used.get(project),
            "confirmed": amounts[project],
        }
        for project in sorted({*amounts, *used}, key=lambda project: (-amounts[project], project))
    }
    totals = [{"project": "All teams", **sums(rows.values(), "gpu_hours", "confirmed")}]
    unnamed = [rows.pop("")] if "" in rows else []
    named = [
        row | {"url": facts.link("chargeback", by="project", project=name)} for name, row in rows.items()
    ]
    columns = [Column("project", "Project"), hours("gpu_hours"), whole("confirmed", "Confirmed")]
    more = {"totals": totals, "url": facts.link("chargeback", by="project")}
    shown = [*largest(named, "project", "gpu_hours", "confirmed"), *unnamed]
    return facts.section(
        "projects", "Largest projects", "Over all teams that work on them.", columns, shown, **more
    )


def _rates(facts: MonthFacts) -> Section:
    usage = [each for each in facts.chargeback.usage or () if facts.sees(each.team_id)]
    lines = [line for line in facts.spend.lines if line.purchase != CORRECTIONS]
    converted = facts.chargeback.converted
    is_complete = all(key in converted for key in facts.chargeback.rows if facts.sees(key.team_id))
    link = f"{facts.link('chargeback')}#rates"

    def row(label: str, gpu_hours: Decimal, cost: Decimal, *, has_rate: bool = is_complete) -> Row:
        rate = cost / gpu_hours if gpu_hours and has_rate else None
        return {"source": label, "gpu_hours": gpu_hours or None, "confirmed": cost, "rate": rate}

    own_hours = total(each.hours for each in usage if not each.provider_id)
    rented_hours = total(each.hours for each in usage if each.provider_id)
    own = total(line.confirmed for line in lines if line.purchase == OWN)
    unallocated = total(line.confirmed for line in lines if not line.team_id)
    spent = total(line.confirmed for line in lines)
    corrections = [line for line in facts.spend.lines if line.purchase == CORRECTIONS]
    rows = [
        row("Own", own_hours, own, has_rate=True) | {"url": facts.link(rows="charges", part=OWN)},
        row("Rented", rented_hours, spent - own - unallocated)
        | {"url": facts.link(rows="charges", part=RENTED)},
    ]
    if unallocated:
        is_corrected = any(not line.team_id for line in corrections)
        label = "Unallocated, before corrections" if is_corrected else "Unallocated"
        rows.append(row(label, ZERO, unallocated) | {"url": facts.link(rows="unallocated")})
    columns = [
        Column("source", "GPUs"),
        hours("gpu_hours"),
        whole("confirmed", "Confirmed"),
        Column("rate", "Per GPU hour", "rate", is_rounded=True),
    ]
    about = "For the hours that jobs held, over all GPU types."
    totals = [row("All", own_hours + rented_hours, spent)]
    if corrections:  # They are for other months' hours, so they are in no rate.
        corrected = _amounts(corrections)["confirmed"]
        url = facts.link(rows="charges", part=CORRECTIONS)
        totals += [
            {"source": PURCHASES[CORRECTIONS], "confirmed": corrected, "url": url},
            {"source": "Total", "confirmed": spent + corrected},
        ]
    return facts.section("rates", "Cost per GPU hour", about, columns, rows, totals=totals, url=link)
