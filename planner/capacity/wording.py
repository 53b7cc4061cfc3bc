"""The answer in sentences."""

from datetime import date
from typing import Any

from dateutil.relativedelta import relativedelta
from django.utils.text import capfirst

from core.money import format_money
from core.text import count, duration, listing
from planner.capacity.advice import FAR_APART, LEAST_GAIN

AS_NOW = "Go on as now"
VERBS = {"buy": "buy", "commit": "commit to", "retire": "retire"}
Json = dict[str, Any]


def month_name(month: str) -> str:
    return f"{date.fromisoformat(month):%B %Y}"


def percent(share: float, places: int = 0) -> str:
    return f"{share * 100:,.{places}f}\u202f%"


def plan_name(steps: list[Json], *, is_as_now: bool = False) -> str:
    """The first step with each option, and a summary of the later ones."""
    by_option: dict[object, list[Json]] = {}
    for step in steps:
        by_option.setdefault((step["action"], step["gpu_type"], step["site"], step["for_months"]), []).append(
            step
        )
    words = "; ".join(_series(*each) for each in by_option.values())
    if is_as_now:
        return f"{AS_NOW} ({words}, as required)" if steps else AS_NOW
    return str(capfirst(words))


def _series(first: Json, *later: Json) -> str:
    words = f"{VERBS[first['action']]} {first['gpus']:,} {first['gpu_type']}"
    if first["action"] == "commit":
        words += f" for {count(first['for_months'], 'month')}"
    words += f" at {first['site']}" if first["site"] else ""
    words += f" in {month_name(first['month'])}"
    if not later:
        return words
    last = month_name(later[-1]["month"])
    when = f"in {last}" if len(later) == 1 else f"in {len(later)} steps until {last}"
    if first["action"] == "commit" and date.fromisoformat(later[-1]["month"]) >= _end_of(first):
        steps = (first, *later)
        held = (sum(s["gpus"] for s in steps if _is_in_effect(s, at["from_month"])) for at in steps)
        return f"{words}, and renew or add {when}, for up to {max(held):,} at once"
    return f"{words}, and {sum(each['gpus'] for each in later):,} more {when}"


def _is_in_effect(step: Json, month: str) -> bool:
    return bool(step["from_month"] <= month < _end_of(step).isoformat())


def _end_of(step: Json) -> date:
    return date.fromisoformat(step["from_month"]) + relativedelta(months=step["for_months"])


def verdict(answer: Json) -> list[str]:
    best, as_now, currency = answer["best"], answer["as_now"], answer["currency"]
    span, cost = count(answer["months"], "month"), format_money(best["total_cost"], currency)
    if best == as_now:
        sentences = [f"{best['name']}: none of the options pays. That costs {cost} in {span}."]
    else:
        saving, before = best["saving"], as_now["total_cost"]
        share = f" ({percent(abs(saving) / before)})" if before > 0 < best["total_cost"] else ""
        change = f"{format_money(abs(saving), currency)}{share} {'less' if saving >= 0 else 'more'}"
        cost += ", after the resale" if any(step["upfront"] < 0 for step in best["steps"]) else ""
        sentences = [f"{best['name']}. In {span} that costs {cost}, which is {change} than going on as now."]
        sentences.append(_money(best, currency))
    sentences += [_service(best, as_now), _check(answer)]
    if abs(best["gap"]) > FAR_APART:  # This belongs beside the model's figures, wherever they are quoted.
        sentences[0] += f" Those are the model's figures, which are far off here. {_by_scheduler(answer)}"
    elif best["saving"] < 0 and not answer["is_models_choice"]:
        sentences[0] += f" {_by_scheduler(answer)}"
    return [*sentences, *_why_not_cheaper(answer)]


def _by_scheduler(answer: Json) -> str:
    best, as_now = answer["best"], answer["as_now"]
    ours, before = (format_money(each["checked_cost"], answer["currency"]) for each in (best, as_now))
    if best == as_now:
        return f"By the scheduler it costs {ours}."
    less = as_now["waiting_cost"] - best["waiting_cost"]
    waiting = f", and it spares waiting worth {format_money(less, answer['currency'])}" if less >= 1 else ""
    return f"By the scheduler it costs {ours} against {before} as now{waiting}."


def _why_not_cheaper(answer: Json) -> list[str]:
    best, others = answer["best"], [answer["as_now"], *answer["alternatives"]]

    def is_cheaper(key: str, margin: float) -> bool:
        return any(
            each[key] is not None and each[key] < best[key] - margin * abs(best[key]) for each in others
        )

    sentences = []
    if answer["is_models_choice"] and is_cheaper("total_cost", 0.001):
        sentences.append("The plans that cost less in these months cost more in the year after them.")
    if is_cheaper("checked_cost", LEAST_GAIN):
        sentences.append(
            "Another plan was cheaper by the scheduler, but not clearly so once waiting is priced in."
        )
    return sentences


def _money(best: Json, currency: str) -> str:
    words = "Nothing is paid up front."
    if best["upfront"]:
        month = best["payback_month"]
        back = f"pays back in {month_name(month)}" if month else "does not pay back"
        back += (
            " if the last month's saving goes on" if month and month > best["monthly"][-1]["month"] else ""
        )
        words = f"{format_money(best['upfront'], currency)} is paid up front, and {back}."
    if best["bound_after"]:
        bound = format_money(best["bound_after"], currency)
        words += f" Contracts and write-offs worth {bound} run on after these months."
    return words


def _service(best: Json, as_now: Json) -> str:
    def beside(key: str, write: Any) -> str:
        ours, before = write(best[key]), None if as_now[key] is None else write(as_now[key])
        return str(ours if before in (None, ours) else f"{ours} (as now: {before})")

    parts = [f"the mean job waits {beside('mean_wait_hours', lambda hours: duration(hours * 3600))}"]
    if best["utilization"] is not None:
        parts.insert(0, f"own and committed GPUs are {beside('utilization', percent)} busy")
    if best["missed_share"] is not None:
        parts.append(f"{beside('missed_share', lambda share: percent(share, 1))} of deadlines are missed")
    return f"{capfirst(listing(parts))}."


def _check(answer: Json) -> str:
    best, as_now, currency = answer["best"], answer["as_now"], answer["currency"]
    gap = best["gap"]
    differs = f"{percent(abs(gap), 1)} {'above' if gap > 0 else 'below'}" if abs(gap) >= 5e-4 else "equal to"
    days = answer["checked_days"]
    samples = f"{len(days)} samples of {count(days[0], 'day')}"
    words = f"Played by the scheduler on {samples}, the cost is {differs} the model's"
    if best != as_now:
        saving = as_now["checked_cost"] - best["checked_cost"]
        words += f", and the {'saving' if saving >= 0 else 'loss'} is {format_money(abs(saving), currency)}"
    if answer["is_models_choice"]:
        return f"{words}."
    return f"{words}. With waiting priced in, this plan beat the model's first choice."


def tipping_sentence(point: Json) -> str:
    subject = "demand is" if point["driver"] == "demand" else "rents are"
    way = "higher" if point["limit"] > 0 else "lower"
    other_at, as_now_at = abs(point["other_plan_at"] or 0), abs(point["as_now_at"] or 0)
    if as_now_at and (not other_at or as_now_at <= other_at):
        return f"If {subject} {as_now_at} % {way}, going on as now is cheaper."
    if not other_at:
        return f"The advice holds even if {subject} {abs(point['limit'])} % {way}."
    words = f"If {subject} {other_at} % {way}, another plan is better: {point['other_plan']}."
    return f"{words} From {as_now_at} % {way}, going on as now beats the advice." if as_now_at else words


def basis(answer: Json) -> str:
    demand = answer["demand"]
    size = f"{count(demand['jobs'], 'job')} in {count(demand['days'], 'day')}"
    load = f"a mean of {demand['mean_gpus']:,g} {demand['gpu_type']} and {demand['peak_gpus']:,g} at the peak"
    rents = (
        f"{format_money(each['hourly_price'], answer['currency'])} ({each['pool']})"
        for each in answer["rents"]
    )
    return f"The demand is {size}, taken as {load}. A rented GPU hour costs {listing(list(rents), 'or')}."
