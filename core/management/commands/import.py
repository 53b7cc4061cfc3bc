import json
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.utils import timezone

from core.forms import OptionsForm
from core.imports.importers import IMPORTERS, import_file
from core.text import count

MOST_ERRORS = 20
NOTHING_TO_IMPORT = "It is on record already, so importing it would change nothing."


class Command(BaseCommand):
    help = "Import a file: all of it, or nothing."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("kind", choices=sorted(IMPORTERS))
        parser.add_argument("file", type=Path)
        parser.add_argument("--dry-run", action="store_true", help="show what would change")
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        parser.add_argument("--provider", metavar="NAME", help="for rows that name none")
        parser.add_argument("--currency", metavar="CODE", help="for amounts that name none")
        parser.add_argument("--site", metavar="NAME", help="for GPUs that name none")
        parser.add_argument("--cluster", metavar="NAME", help="whose history it is")
        parser.add_argument(
            "--allow", action="store_true", help="allow a public catalog's providers and regions"
        )
        parser.add_argument("--per", choices=["gpu", "instance"], help="what a price is for")
        parser.add_argument("--decimal-mark", choices=[".", ","])
        parser.add_argument("--date-order", choices=["day", "month"], help="what comes first in 03/04/2026")
        parser.add_argument("--basis", choices=["billed", "amortized"], help="what an Azure export holds")
        parser.add_argument(
            "--earlier", choices=["replace", "add"], help="replace the stored invoice, or add a part to it"
        )
        parser.add_argument(
            "--map", action="append", default=[], metavar="COLUMN=HEADER", help="which header is which"
        )
        parser.add_argument("--demo", action="store_true", help="use the demo's data folder")

    def handle(self, *args: Any, kind: str, file: Path, dry_run: bool, **given: Any) -> None:
        form = OptionsForm(given)
        if not form.is_valid():
            faults = (f"--{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items())
            raise CommandError(" ".join(faults))
        if not all("=" in pair for pair in given["map"]):
            raise CommandError("Write --map as COLUMN=HEADER, such as gpu_type=Card.")
        if not file.is_file():
            raise CommandError(f"There is no file {file}.")
        options = replace(form.options(), mapping=dict(pair.split("=", 1) for pair in given["map"]))
        report = import_file(
            kind, file.name, file, options, by=None, now=timezone.now(), apply=not dry_run
        ).to_json()
        if given["json"]:
            self.stdout.write(json.dumps(report, indent=1))
        if report["errors"]:
            raise CommandError(_failure(report))
        if not given["json"]:
            self.stdout.write(_success(report))


def _failure(report: dict[str, Any]) -> str:
    def line(error: dict[str, Any]) -> str:
        row, column = error["row"], error["column"]
        where = [error["file"], row and f"row {row}", column and f"column {column}"]
        return ": ".join(filter(None, [", ".join(filter(None, where)), error["message"]]))

    lines = [line(error) for error in report["errors"][:MOST_ERRORS]]
    if more := report["summary"]["errors"] - len(lines):
        lines.append(f"And {count(more, 'more error')}.")
    if flags := [f"--{name.replace('_', '-')}" for name in report["questions"]]:
        lines.append(f"Answer with {' and '.join(flags)}.")
    return "\n".join(["Nothing was imported.", *lines])


def _success(report: dict[str, Any]) -> str:
    outcomes = ("new", "changed", "unchanged", "skipped")
    counts = ", ".join(f"{report['summary'][name]:,} {name}" for name in outcomes)
    reasons = dict.fromkeys(f"Skipped: {row['reason']}" for row in report["skipped"])
    sizes = [
        f"{each['pool']}: {count(each['gpus_before'], 'GPU')} before, {each['gpus_after']:,} after."
        for each in report["pools"]
    ]
    ending = "Imported." if report["applied"] else "This was a dry run, so nothing changed."
    if report["changes_nothing"]:
        ending = "It is on record already, so nothing changed." if report["applied"] else NOTHING_TO_IMPORT
    heading = f"{report['format']}, {count(report['rows'], 'row')}: {counts}."
    return "\n".join([heading, *sizes, *list(reasons)[:5], *report["notes"], ending])
