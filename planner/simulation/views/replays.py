from typing import Any

from django.db.models.fields.json import KT
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.charts import stacked_bars
from core.models import Role
from core.report_sections import Column, Section
from core.web.access import SignedIn, button, needs
from core.web.pages import posted, submitted
from planner.models import Replay
from planner.simulation import replays
from planner.simulation.charts import MOST_DAYS_BY_HOUR, usage_chart
from planner.simulation.forms import ReplayForm, ReplayUploadForm
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.verdict import added_in_words
from planner.simulation.services import simulation_delete

POLICIES = {"optimize": "gpuplan", "tuned": "Tuned rule", "backfill": "Backfill", "quota": "Quotas"}
COSTS = {
    "rent": "Rent",
    "waiting_cost": "Waiting",
    "undone_value": "Undone work",
    "owning_cost": "Own GPUs",
    "committed_cost": "Commitments",
    "fixed_cost": "Added GPUs",
}
OTHER_COLUMNS = [
    Column("missed", "Deadlines missed", "number"),
    Column("own_busy", "Own GPUs busy, %", "number"),
    Column("mean_wait_hours", "Mean wait, h", "number"),
]
P95_WAIT = Column("p95_wait_hours", "Wait, 95th percentile", "number")


@needs(Role.PLANNER)
def replay_list(request: SignedIn) -> HttpResponse:
    form = ReplayUploadForm(posted(request), request.FILES or None)
    # A year's answer has half a megabyte of hourly figures.
    listed = replays.log_replays().defer("spot_trace", "answer").annotate(headline=KT("answer__verdict__0"))
    context = {"form": form, "replays": listed[:50]}
    return _queue_if_valid(request, form, None) or render(request, "planner/replays.html", context)


@needs(Role.PLANNER)
def replay_page(request: SignedIn, pk: int) -> HttpResponse:
    asked = get_object_or_404(replays.log_replays(), pk=pk)
    form = ReplayForm(posted(request), request.FILES or None, like=ReplayConfig.from_json(asked.question))
    if asked.spot_trace:
        form.offer_trace(SpotTrace.from_json(asked.spot_trace))
    context: dict[str, Any] = {"replay": asked, "form": form}
    if answer := asked.answer:
        policies = _policies(answer)
        hourly = {label: each["hourly"] for label, each in policies.items()}
        ours, *others = ((each["missed"], _cost(each)) for each in policies.values())
        context |= {
            "sections": _sections(answer),
            "is_gain": ours < min(others),
            "is_daily": asked.question["days"] > MOST_DAYS_BY_HOUR,
            "usage": usage_chart(hourly, answer["own_gpus"], asked.question["from_day"]),
        }
    return _queue_if_valid(request, form, asked) or render(request, "planner/replay.html", context)


@button(Role.PLANNER)
def replay_delete(request: SignedIn, pk: int) -> str:
    simulation_delete(get_object_or_404(Replay, pk=pk), by=request.user)
    return "The replay is deleted."


def _queue_if_valid(request: SignedIn, form: ReplayForm, earlier: Replay | None) -> HttpResponse | None:
    """Queue a replay of the uploaded or the `earlier` log, and go to it. None if the form has errors."""
    made: list[Replay] = []

    def ask() -> None:
        log, trace = earlier or form.cleaned_data["log"], form.cleaned_data["spot_trace"]
        made.append(
            replays.replay_ask(log, form.config(), by=request.user, now=timezone.now(), spot_trace=trace)
        )

    return redirect(made[0]) if submitted(form, ask) else None


def _policies(answer: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By label. Replays stored by the last release have no tuned rule, and no price on waiting."""
    return {label: answer["policies"][name] for name, label in POLICIES.items() if name in answer["policies"]}


def _cost(outcome: dict[str, Any]) -> float:
    return sum(float(outcome.get(key, 0)) for key in COSTS)


def _sections(answer: dict[str, Any]) -> list[Section]:
    # Replays stored by the last release leave out what the fleet itself costs.
    cost_label = "Full cost" if "full_cost" in answer["policies"]["optimize"] else "Cost"

    def section(
        name: str, title: str, about: str, outcomes: dict[str, dict[str, Any]], *more: Column
    ) -> Section:
        costs = {
            key: label for key, label in COSTS.items() if any(each.get(key) for each in outcomes.values())
        }
        rows: list[dict[str, Any]] = [dict.fromkeys(costs, 0) | each for each in outcomes.values()]
        for label, row in zip(outcomes, rows, strict=True):
            row.update(name=label, cost=_cost(row), own_busy=row["own_busy"] * 100)
        series = {label: [row[key] for row in rows] for key, label in costs.items()}
        money = [Column(key, label, "money") for key, label in {"cost": cost_label, **costs}.items()]
        chart = stacked_bars(list(outcomes), series, answer["currency"])
        columns = [Column("name", ""), *money, *OTHER_COLUMNS, *more]
        return Section(name, title, about, columns, rows, answer["currency"], chart)

    policies = _policies(answer)
    due = policies["gpuplan"]["deadlines"]
    about = f"The same jobs and estimates. Deadlines that fell due: {due:,}."
    sections = [section("policies", "The policies", about, policies, P95_WAIT)]
    if fleets := answer["fleets"]:
        names = {"buy": "Buy", "commit": "Commit to"}
        ways = {"Keep renting": policies["gpuplan"]}
        ways |= {f"{names[name]} {added_in_words(each)}": each for name, each in fleets.items()}
        sections.append(section("fleets", "Buy, commit or keep renting", "Each is planned by gpuplan.", ways))
    return sections
