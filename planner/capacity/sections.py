"""An answer's tables, for the page and the workbook."""

from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Any

from django.utils.text import capfirst

from core.money import format_money
from core.report_sections import Column, Figure, Section
from core.text import count, duration
from planner.capacity import wording
from planner.capacity.forms import LISTS, QuestionForm
from planner.models import CapacityPlan

Json = dict[str, Any]
_money = partial(Column, kind="money", is_rounded=True)
COSTS = [
    _money("total_cost", "Full cost"),
    _money("own_cost", "Own"),
    _money("committed_cost", "Committed"),
    _money("rent", "Rent"),
]
SAVING, PAYBACK = _money("saving", "Saving"), Column("payback_month", "Paid back", "month")
SERVICE = [
    Column("utilization", "Busy, %", "percent"),
    Column("mean_wait_hours", "Mean wait, h", "number"),
    Column("missed_share", "Deadlines missed, %", "percent"),
]
GPU_COLUMNS = {
    "own_gpus": "Own GPUs",
    "committed_gpus": "Committed GPUs",
    "rented_gpus": "Rented, mean",
    "mean_gpus": "Mean demand",
    "peak_gpus": "Peak demand",
}
STEP_COLUMNS = [
    Column("month", "When", "month"),
    Column("action", "Step"),
    Column("gpus", "GPUs", "number"),
    Column("gpu_type", "Type"),
    Column("site", "Site"),
    Column("from_month", "In effect from", "month"),
    Column("for_months", "For months", "number"),
    _money("upfront", "Up front"),
    Column("hourly_price", "Per GPU hour", "rate"),
]


def _row(figures: Json) -> Json:
    """With months as dates, and shares in per cent. Only what is paid up front can pay back."""
    figures = figures if figures.get("upfront") else figures | {"payback_month": None}
    months = (key for key in ("month", "from_month", "payback_month") if figures.get(key))
    shares = (key for key in ("utilization", "missed_share", "gap") if figures.get(key))
    return (
        figures
        | {key: date.fromisoformat(figures[key]) for key in months}
        | {key: figures[key] * 100 for key in shares}
    )


def figures_of(answer: Json) -> list[Figure]:
    best, as_now, currency = answer["best"], answer["as_now"], answer["currency"]
    cost, before, saving = (
        format_money(x, currency) for x in (best["total_cost"], as_now["total_cost"], best["saving"])
    )
    month, busy = best["payback_month"], best["utilization"]
    waits = f"The mean job waits {duration(best['mean_wait_hours'] * 3600)}"
    return [
        Figure(f"Full cost in {count(answer['months'], 'month')}", cost, "Own, committed and rented GPUs"),
        Figure("Saving", saving, f"As now: {before}"),
        Figure(
            "Paid back",
            wording.month_name(month) if month and best["upfront"] else "–",
            f"Up front: {format_money(best['upfront'], currency)}",
        ),
        Figure("Own and committed GPUs busy", "–" if busy is None else wording.percent(busy), waits),
    ]


def answer_sections(answer: Json) -> dict[str, Section]:
    best, as_now = answer["best"], answer["as_now"]
    plans = [
        best | {"name": f"The advice: {best['name']}"},
        *([as_now] if as_now != best else []),
        *answer["alternatives"],
    ]
    checked = [each for each in plans if each["checked_cost"] is not None]
    scenarios = [best | {"scenario": "As asked", "best_then": best}, *answer["scenarios"]]
    month = Column("month", "Month", "month")

    def section(name: str, title: str, about: str, columns: list[Column], rows: list[Json]) -> Section:
        return Section(name, title, about, columns, list(map(_row, rows)), answer["currency"], is_whole=True)

    sections = [
        section(
            "steps",
            "What to do, and when",
            "A retirement's amounts are its resale and its saving." if best["retire"] else "",
            STEP_COLUMNS,
            [each | {"action": capfirst(each["action"])} for each in best["steps"]],
        ),
        section(
            "plans",
            "The plans compared",
            "Each cost includes the GPUs that you have. Each option is also shown alone, paying or not.",
            [Column("name", "Plan"), *COSTS, SAVING, PAYBACK, SERVICE[0]],
            plans,
        ),
        section(
            "checks",
            "Checked by the scheduler",
            "The model knows no queue and no job sizes, so the best few plans are played on sampled weeks.",
            [
                Column("name", "Plan"),
                _money("total_cost", "Model"),
                _money("checked_cost", "Scheduler"),
                Column("gap", "Difference, %", "percent"),
                _money("waiting_cost", "Price of waiting"),
                *SERVICE[1:],
            ],
            checked,
        ),
        section(
            "scenarios",
            "If things turn out otherwise",
            "The advice, unchanged, against going on as now in the same case.",
            [
                *(Column("scenario", "Case"), COSTS[0], SAVING, PAYBACK, *SERVICE),
                *(
                    Column("then", "Best plan then"),
                    _money("regret", "It would save a further"),
                ),
            ],
            [each | _with_hindsight(each) for each in scenarios],
        ),
        section(
            "months",
            "Month by month",
            "The advice's full cost, and when the money is paid.",
            [
                month,
                *COSTS,
                _money("as_now", "As now"),
                _money("payments", "Paid"),
            ],
            [
                row | {"as_now": was["total_cost"]}
                for row, was in zip(best["monthly"], as_now["monthly"], strict=True)
            ],
        ),
        section(
            "gpus",
            "GPUs and demand",
            f"GPUs are counted as {answer['demand']['gpu_type']}: one that is twice as fast counts as two.",
            [month, *(Column(key, label, "number") for key, label in GPU_COLUMNS.items())],
            best["monthly"],
        ),
        section(
            "rents",
            "The rents that were used",
            "In the first month. Spot prices include the surcharge for lost work.",
            [
                Column("pool", "Pool"),
                Column("hourly_price", "Per GPU hour", "rate"),
                Column("max_gpus", "At most, GPUs", "number"),
            ],
            answer["rents"],
        ),
    ]
    return {each.name: each for each in sections if each.rows}


def _with_hindsight(scenario: Json) -> Json:
    other = scenario["best_then"]
    regret = scenario["total_cost"] - other["total_cost"]
    return (
        {"then": other["name"], "regret": regret} if regret >= 0.5 else {"then": "The same", "regret": None}
    )


def settings_of(plan: CapacityPlan) -> dict[str, str]:
    """The question in the form's words."""

    def words(value: Any) -> str:
        return f"{value:,.10g}" if isinstance(value, float | int) else str(value)

    asked = {key: value for key, value in plan.question.items() if value not in (None, "")}
    labels = {key: str(field.label) for key, field in QuestionForm.base_fields.items() if key != "name"}
    settings = {"Demand": plan.source} | {
        label: words(asked[key]) for key, label in labels.items() if key in asked
    }
    for name, (form, _) in LISTS.items():
        for number, row in enumerate(asked[name], start=1):
            parts = (
                f"{field.label or capfirst(key)}: {words(row[key])}"
                for key, field in form.base_fields.items()
                if row[key]
            )
            settings[f"{capfirst(form.noun)} {number}"] = "; ".join(parts)
    return settings


def question_section(plan: CapacityPlan) -> Section:
    rows = [{"setting": key, "value": value} for key, value in settings_of(plan).items()]
    return Section(
        "question", "The question", "", [Column("setting", "Setting"), Column("value", "Value")], rows, ""
    )


def summary_section(plan: CapacityPlan) -> Section:
    answer = plan.answer
    lines = [
        *answer["verdict"],
        wording.basis(answer),
        *map(wording.tipping_sentence, answer["tipping_points"]),
        *answer["notes"],
    ]
    return Section(
        "advice", "The advice", "", [Column("text", str(plan))], [{"text": each} for each in lines], ""
    )


def comparison_sections(plans: Sequence[CapacityPlan]) -> list[Section]:
    labels = {plan.pk: f"{number}. {plan}" for number, plan in enumerate(plans, start=1)}  # Names repeat.
    rows = [
        _row(plan.answer["best"])
        | {"plan": labels[plan.pk], "url": plan.get_absolute_url()}
        | {key: plan.answer[key] for key in ("currency", "months")}
        for plan in plans
    ]
    columns = [Column("plan", "Plan"), Column("months", "Months", "number")]
    columns += [COSTS[0], _money("as_now_cost", "As now"), SAVING]
    columns += [_money("upfront", "Up front"), PAYBACK]
    advice = [columns[0], Column("name", "Advice"), *SERVICE]
    about = "Costs can be set side by side only for the same months and demand."
    settings = [settings_of(plan) for plan in plans]
    differing = [
        {"setting": key} | {str(index): each.get(key) for index, each in enumerate(settings)}
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({each.get(key) for each in settings}) > 1
    ]
    headings = [
        Column("setting", "Setting"),
        *(Column(str(index), labels[plan.pk]) for index, plan in enumerate(plans)),
    ]
    return [
        Section("advice", "The advice", "", advice, rows, ""),
        Section("costs", "The costs", about, columns, rows, plans[0].answer["currency"]),
        Section("questions", "Where the questions differ", "", headings, differing, ""),
    ]
