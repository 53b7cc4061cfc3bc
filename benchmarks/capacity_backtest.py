"""Plans from a log's first month, and plays its second: `python -m benchmarks.capacity_backtest [LOG ...]`.

A company without GPUs can buy H100 nodes or rent. Every job of the second month is played by the live
scheduler, none bundled. A fleet's cost is that of owning, rent, waiting and the work that is left over.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from benchmarks.weeks import DAY, FILES, HOUR, LOGS, set_up_django

MONTH_DAYS, NODE_GPUS = 30, 8
# The logs that last long enough. A shorter one than two months is cut in half.
LONG_LOGS = ("microsoft02", "microsoft03", "microsoft04", "microsoft07")


def cheapest(cost: Callable[[int], float], tried: list[int]) -> int:
    """From the best fleet so far, step both ways until a step of about 8 %, or a node, gains nothing."""
    best = min(tried, key=cost)
    for share in (0.16, 0.08):
        step = NODE_GPUS * max(1, round(best * share / NODE_GPUS))
        while (better := min((best, best + step, max(0, best - step)), key=cost)) != best:
            best = better
    return best


def backtest(name: str, spot_price: float | None) -> dict[str, tuple[int, float]]:
    """The GPUs and the second month's cost for each way to choose."""
    from django.utils import timezone

    from core.imports.tables import Options
    from planner.capacity.answer import capacity_plan
    from planner.capacity.check import play
    from planner.capacity.company import Company
    from planner.capacity.demand import between
    from planner.capacity.question import PurchaseOption, Question
    from planner.capacity.weeks import Week
    from planner.models import PlanningRules
    from planner.simulation.replay.assumptions import ReplayConfig
    from planner.simulation.replay.logs import read_log
    from planner.simulation.replay.workload import arrivals_in

    log, now = read_log(FILES[name], LOGS / FILES[name], Options()), timezone.now()
    days = min(MONTH_DAYS, round(log.jobs[-1].submit / DAY) // 2)
    seconds, price = days * DAY, Question.own_price
    # At the month's end, nobody knows how long the running jobs will still take.
    known = [
        replace(job, seconds=min(job.seconds, seconds - job.submit))
        for job in log.jobs
        if job.submit < seconds
    ]
    purchase = PurchaseOption(gpu_type="H100", hourly_price=price)
    question = Question(months=1, gpus=0, spot_price=spot_price, purchases=(purchase,))
    answer = capacity_plan(question, replace(log, jobs=known), now)
    company = Company(question, now)
    arrivals = arrivals_in(log.jobs, ReplayConfig(days=2 * days), PlanningRules.load())
    second = [replace(each, own_only=False) for each in between(arrivals, seconds, 2 * seconds)]
    month = Week(0, seconds, seconds, second, [1] * len(second))

    @cache
    def cost(gpus: int) -> float:
        played = play(company.market, [(company.options[0].pool, gpus)] if gpus else [], month)
        parts = [each * seconds / HOUR for each in (gpus * price, played.rent, played.waiting_cost)]
        print(
            f"  {name}, {gpus} GPUs: own, rent and waiting {', '.join(f'{x:,.0f}' for x in parts)}",
            flush=True,
        )
        return sum(parts)

    fleets = {
        "gpuplan": answer["best"]["buy"].get("H100", 0),
        "mean": NODE_GPUS * round(answer["demand"]["mean_gpus"] / NODE_GPUS),
        "peak": NODE_GPUS * round(answer["demand"]["peak_gpus"] / NODE_GPUS),
        "rent": 0,
    }
    fleets["hindsight"] = cheapest(cost, list(fleets.values()))
    print(f"  {answer['verdict'][-1]}")
    return {way: (gpus, cost(gpus)) for way, gpus in fleets.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=LONG_LOGS, metavar="LOG", help=", ".join(FILES))
    parser.add_argument("--spot-price", type=float, help="0: there is no spot")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as home:
        os.environ["GPUPLAN_HOME"] = home
        set_up_django()
        from gpuplan.database import migrate_embedded

        migrate_embedded()
        for name in given.logs:
            results = backtest(name, given.spot_price)
            least = results["hindsight"][1]
            cells = (
                f"{way} {gpus} GPUs {cost:,.0f} (+{cost / least - 1:.1%})"
                for way, (gpus, cost) in results.items()
            )
            print(f"{name}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
