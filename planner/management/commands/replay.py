import json
from argparse import ArgumentParser
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.utils import timezone
from rich import progress
from rich.console import Console
from rich.table import Column, Table

from core.imports.errors import Unreadable
from core.imports.tables import Options
from core.money import format_money
from core.slots import DAY
from core.text import count, listing
from planner.simulation.forms import AssumptionsForm, ReplayForm
from planner.simulation.replay.assumptions import MAX_DAYS, Assumptions, ReplayConfig
from planner.simulation.replay.comparison import Progress, compare
from planner.simulation.replay.live import play_live
from planner.simulation.replay.logs import read_log
from planner.simulation.replay.outcome import costs_of, waits_of
from planner.simulation.replay.run import replay
from planner.simulation.replay.spot_traces import MAX_BYTES, SpotTrace, read_spot_trace
from planner.simulation.replay.workload_file import Workload, is_workload, read_workload

FIGURES = {
    "full_cost": ("full cost", "{:,.0f}"),
    "fixed": ("owned and\ncommitted", "{:,.0f}"),
    "rent": ("rent", "{:,.0f}"),
    "waiting_cost": ("waiting", "{:,.0f}"),
    "undone_value": ("undone\nwork", "{:,.0f}"),
    "missed": ("missed", "{:,}"),
    "own_busy": ("own\nbusy", "{:.1%}"),
    "mean_wait_hours": ("mean\nwait", "{:.1f} h"),
}
TABLE_WIDTH = 130
# A workload says all else itself.
FOR_RUNS = {"preemptible", "wait_price", "wait_value_percent", "overrun_percent", "move_price"}
FOR_WORKLOADS = FOR_RUNS | {"spot_trace", "buy", "commit", "fleet_price", "own_price", "committed_price"}
SETTINGS = [*ReplayForm.base_fields, *(each.name for each in fields(Assumptions)), "map"]


class Command(BaseCommand):
    help = "Play a job log or a workload under gpuplan, a tuned rule, backfill and quotas."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "log", type=Path, help="sacct --parsable2, a sheet with submit, duration and gpus, or a workload"
        )
        parser.add_argument("--gpus", metavar="N", help="own GPUs that stand in for a fleet")
        parser.add_argument("--gpu-type", metavar="NAME", help="what the log's jobs ran on (H100)")
        parser.add_argument("--from-day", metavar="N", help="the log's first day is 0")
        parser.add_argument("--days", metavar="N", help=f"7 by default, and at most {MAX_DAYS}")
        parser.add_argument("--buy", metavar="N", help="compare with buying this many more GPUs")
        parser.add_argument("--buy-type", metavar="NAME", help="their type (that of the largest own pool)")
        parser.add_argument("--buy-site", metavar="NAME", help="an own site, or the name of a new one")
        parser.add_argument("--commit", metavar="N", help="compare with committing to this many GPUs")
        parser.add_argument("--commit-type", metavar="NAME", help="their type (that of the largest own pool)")
        parser.add_argument(
            "--commit-site", metavar="NAME", help="a provider's site, or the name of a new one"
        )
        parser.add_argument("--spot-trace", type=Path, metavar="FILE", help="when spot GPUs are reclaimed")
        parser.add_argument(
            "--runs", type=Path, metavar="FILE", help="play a workload with gpuplan alone, and write its runs"
        )
        parser.add_argument("--json", action="store_true", help="print the answer as JSON")
        parser.add_argument(
            "--map", action="append", default=[], metavar="COLUMN=HEADER", help="which header is which"
        )
        parser.add_argument(
            "--date-order", choices=["day", "month"], default="", help="what comes first in 03/04/2026"
        )
        parser.add_argument("--decimal-mark", choices=[".", ","], default="")
        parser.add_argument("--demo", action="store_true", help="use the demo's fleet")
        assumed = parser.add_argument_group("assumptions")
        for each in fields(Assumptions):
            default = "" if each.default is None or each.type is bool else f" ({each.default})"
            about = f"{each.metadata['label']}{default}. {each.metadata['help_text']}".replace("%", "%%")
            kind: dict[str, Any] = {"action": "store_true"} if each.type is bool else {"metavar": "N"}
            assumed.add_argument(_flag(each.name), help=about, **kind)

    def handle(self, *args: Any, log: Path, runs: Path | None, **given: Any) -> None:
        for path in filter(None, (log, given["spot_trace"])):
            if not path.is_file():
                raise CommandError(f"There is no file {path}.")
        play = _play_workload if is_workload(log) else _play_log
        console = Console(stderr=True)
        try:
            with progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task("Replaying", total=1)

                def show(share: float) -> None:
                    bar.update(task, completed=share)

                answer = _write_runs(log, runs, given, show) if runs else play(log, given, show)
        except Unreadable as error:
            raise CommandError(str(error)) from None
        self.stdout.write(json.dumps(answer) if given["json"] else (_summary if runs else _report)(answer))


def _play_log(path: Path, given: dict[str, Any], show: Progress) -> dict[str, Any]:
    config = _config(ReplayForm(given))
    if not all("=" in pair for pair in given["map"]):
        raise CommandError("Write --map as COLUMN=HEADER, such as gpus=Cards.")
    mapping = dict(pair.split("=", 1) for pair in given["map"])
    options = Options(mapping=mapping, date_order=given["date_order"], decimal_mark=given["decimal_mark"])
    return replay(read_log(path.name, path, options), config, timezone.now(), show, _spot_trace(given))


def _play_workload(path: Path, given: dict[str, Any], show: Progress) -> dict[str, Any]:
    workload, config = _workload(path, given, FOR_WORKLOADS, "a workload")
    simulated = replace(workload.simulated, spot_trace=_spot_trace(given))
    config = replace(config, gpus=simulated.own_gpus, gpu_type=simulated.own_pools[0].gpu_type)
    return compare(simulated, workload.arrivals, replace(config, days=workload.days), on_progress=show)


def _write_runs(path: Path, target: Path, given: dict[str, Any], show: Progress) -> dict[str, Any]:
    if not is_workload(path) and path.suffix.lower() != ".json":
        raise CommandError(f"--runs needs a workload, and {path} is none.")
    workload, _ = _workload(path, given, FOR_RUNS, "--runs")
    if target.is_dir() or not target.parent.is_dir():
        raise CommandError(f"{target} cannot be written: it must be a file in a folder that exists.")
    if target.exists() and target.samefile(path):
        raise CommandError("--runs would overwrite the workload.")
    simulated, length = workload.simulated, workload.days * DAY
    start = simulated.empty.now
    played = play_live(simulated, workload.arrivals, on_progress=lambda now: show((now - start) / length))
    runs = workload.runs_of(played)
    target.write_text(json.dumps({"runs": runs}) + "\n")
    end = max(each.job.deadline or 0 for each in played)
    end = max(end, start + max((run["end"] for run in runs), default=length))
    answer = {"currency": simulated.empty.currency, "jobs": len(played), "runs": len(runs)}
    return answer | costs_of(played, simulated, end) | waits_of(played, end)


def _workload(path: Path, given: dict[str, Any], usable: set[str], use: str) -> tuple[Workload, ReplayConfig]:
    if unusable := [_flag(name) for name in SETTINGS if given[name] and name not in usable]:
        raise CommandError(f"{listing(unusable)} cannot be used with {use}.")
    config = _config(AssumptionsForm(given))
    return read_workload(path, config.assumptions), config


def _config(form: AssumptionsForm) -> ReplayConfig:
    if not form.is_valid():
        faults = (f"{_flag(name)}: {' '.join(map(str, errors))}" for name, errors in form.errors.items())
        raise CommandError(" ".join(faults))
    return form.config()


def _spot_trace(given: dict[str, Any]) -> SpotTrace | None:
    if (path := given["spot_trace"]) is None:
        return None
    with path.open("rb") as file:
        return read_spot_trace(path.name, file.read(MAX_BYTES + 1))


def _summary(answer: dict[str, Any]) -> str:
    rent, waiting = (format_money(answer[key], answer["currency"]) for key in ("rent", "waiting_cost"))
    return (
        f"{count(answer['jobs'], 'job')} in {count(answer['runs'], 'run')}. Rent: {rent}. "
        f"Waiting: {waiting}, and {answer['mean_wait_hours']:.1f} h for the mean job. "
        f"Deadlines missed: {answer['missed']:,} of {answer['deadlines']:,}."
    )


def _report(answer: dict[str, Any]) -> str:
    heading = (
        f"{count(answer['jobs'], 'job')} on {count(answer['own_gpus'], 'own GPU')}, "
        f"at {answer['load']:.0%} load. Money is in {answer['currency']}."
    )
    table = Table("", *(Column(label, justify="right") for label, _ in FIGURES.values()), box=None)
    for name, figures in (answer["policies"] | answer["fleets"]).items():
        row = figures | {"fixed": figures["full_cost"] - figures["total_cost"]}
        table.add_row(name, *(form.format(row[key]) for key, (_, form) in FIGURES.items()))
    console = Console()
    # In a narrow terminal the lines wrap. Rich would cut the amounts short.
    console.width = max(console.width, TABLE_WIDTH)
    with console.capture() as shown:
        console.print(table)
    return "\n".join([heading, shown.get(), *answer["verdict"], *answer["notes"]])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
