import json
from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.utils import timezone
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from core.imports.errors import Unreadable
from core.imports.tables import Options
from core.text import count
from planner.simulation.forms import ReplayForm
from planner.simulation.replay.assumptions import Assumptions
from planner.simulation.replay.logs import read_log
from planner.simulation.replay.run import replay

FIGURES = {
    "cost": ("cost", "{:,.0f}"),
    "rent": ("rent", "{:,.0f}"),
    "undone_value": ("undone work", "{:,.0f}"),
    "missed": ("missed", "{:,}"),
    "own_busy": ("own busy", "{:.1%}"),
    "mean_wait_hours": ("mean wait", "{:.1f} h"),
}


class Command(BaseCommand):
    help = "Play a job log against a fleet, under gpuplan, quotas and backfill."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "log", type=Path, help="sacct --parsable2, or a sheet with submit, duration and gpus"
        )
        parser.add_argument("--gpus", metavar="N", help="own GPUs that stand in for a fleet")
        parser.add_argument("--gpu-type", metavar="NAME", help="what the log's jobs ran on (H100)")
        parser.add_argument("--from-day", metavar="N", help="the log's first day is 0")
        parser.add_argument("--days", metavar="N", help="7 by default")
        parser.add_argument("--buy", metavar="N", help="compare with buying this many more GPUs")
        parser.add_argument("--commit", metavar="N", help="compare with committing to this many GPUs")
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
            about = f"{each.metadata['label']} ({each.default}). {each.metadata['help_text']}"
            assumed.add_argument(_flag(each.name), metavar="N", help=about.replace("%", "%%"))

    def handle(self, *args: Any, log: Path, **given: Any) -> None:
        if not (form := ReplayForm(given)).is_valid():
            faults = (f"{_flag(name)}: {' '.join(map(str, errors))}" for name, errors in form.errors.items())
            raise CommandError(" ".join(faults))
        if not all("=" in pair for pair in given["map"]):
            raise CommandError("Write --map as COLUMN=HEADER, such as gpus=Cards.")
        if not log.is_file():
            raise CommandError(f"There is no file {log}.")
        mapping = dict(pair.split("=", 1) for pair in given["map"])
        options = Options(mapping=mapping, date_order=given["date_order"], decimal_mark=given["decimal_mark"])
        console = Console(stderr=True)
        try:
            with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task("Replaying", total=1)
                jobs = read_log(log.name, log, options)
                answer = replay(
                    jobs, form.config(), timezone.now(), lambda share: bar.update(task, completed=share)
                )
        except Unreadable as error:
            raise CommandError(str(error)) from None
        if given["json"]:
            self.stdout.write(json.dumps(answer))
        else:
            self._show(answer)

    def _show(self, answer: dict[str, Any]) -> None:
        self.stdout.write(
            f"{count(answer['jobs'], 'job')} on {count(answer['own_gpus'], 'own GPU')}, "
            f"at {answer['load']:.0%} load. Money is in {answer['currency']}."
        )
        table = Table("", *(Column(label, justify="right") for label, _ in FIGURES.values()), box=None)
        for name, figures in (answer["policies"] | answer["fleets"]).items():
            table.add_row(name, *(form.format(figures[key]) for key, (_, form) in FIGURES.items()))
        with (console := Console()).capture() as shown:
            console.print(table)
        self.stdout.write("\n".join([shown.get(), *answer["verdict"], *answer["notes"]]))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
