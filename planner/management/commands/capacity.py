import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.core.management import BaseCommand, CommandError
from django.utils import timezone
from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from core.imports.errors import Unreadable
from core.imports.tables import Options
from planner.capacity.answer import capacity_plan
from planner.capacity.forms import QuestionForm
from planner.capacity.question import Question
from planner.capacity.wording import basis, tipping_sentence
from planner.simulation.replay.logs import read_log

SETTINGS = [name for name in QuestionForm.base_fields if name != "name"]
METAVARS = {"gpu_type": "NAME", "date_order": "{day,month}", "decimal_mark": "MARK"}
FLAGS_OF_LISTS = {"purchases": "buy", "commitments": "commit"}


class Command(BaseCommand):
    help = "Find what to buy, commit to or rent for a job log's demand, or for your own history."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("log", type=Path, nargs="?", help="as for replay; without one, your own history")
        parser.add_argument(
            "--buy", action="append", default=[], metavar="TYPE=PRICE", help="all in, for an owned GPU hour"
        )
        parser.add_argument(
            "--commit",
            action="append",
            default=[],
            metavar="TYPE=PRICE[:MONTHS]",
            help="for a GPU hour, and the term (12)",
        )
        for name in SETTINGS:
            field, default = QuestionForm.base_fields[name], getattr(Question, name)
            about = f"{field.label}{f' ({default})' if default else ''}. {field.help_text}".replace("%", "%%")
            parser.add_argument(_flag(name), metavar=METAVARS.get(name, "N"), help=about)
        parser.add_argument(
            "--question", type=Path, metavar="FILE", help="a whole question, as the API takes it"
        )
        parser.add_argument("--json", action="store_true", help="print the answer as JSON")
        parser.add_argument(
            "--map", action="append", default=[], metavar="COLUMN=HEADER", help="which header is which"
        )
        parser.add_argument("--demo", action="store_true", help="use the demo's fleet and history")

    def handle(self, *args: Any, log: Path | None, **given: Any) -> None:
        for path in filter(None, (log, given["question"])):
            if not path.is_file():
                raise CommandError(f"There is no file {path}.")
        if not all("=" in pair for pair in given["map"]):
            raise CommandError("Write --map as COLUMN=HEADER, such as gpus=Cards.")
        mapping = dict(pair.split("=", 1) for pair in given["map"])
        question, console = _question(given), Console(stderr=True)
        options = Options(mapping=mapping, date_order=question.date_order, decimal_mark=question.decimal_mark)
        try:
            with progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task, jobs = (
                    bar.add_task("Planning", total=1),
                    read_log(log.name, log, options) if log else None,
                )
                answer = capacity_plan(
                    question, jobs, timezone.now(), lambda share: bar.update(task, completed=share)
                )
        except Unreadable as error:
            raise CommandError(str(error)) from None
        self.stdout.write(json.dumps(answer) if given["json"] else _report(answer))


def _question(given: dict[str, Any]) -> Question:
    """The file's question, with the options on top."""
    try:
        asked = json.loads(given["question"].read_bytes()) if given["question"] else {}
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{given['question']} is not JSON: {error}.") from None
    places = {name: _flag(name) for name in SETTINGS if given[name] is not None}
    try:
        QuestionForm.of_json(asked)  # Its shape, before anything is added to it.
        asked |= {name: given[name] for name in places}
        for name, flag in FLAGS_OF_LISTS.items():
            rows = asked[name] = asked.get(name) or []
            for text in given[flag]:
                places[f"{name}[{len(rows)}]"] = f"--{flag} {text}"
                rows.append(_option(flag, text))
        form = QuestionForm.of_json(asked)
        faults = form.faults()
    except ValidationError as error:
        faults = error.message_dict if hasattr(error, "error_dict") else {NON_FIELD_ERRORS: error.messages}
    if faults:
        named = ((places.get(key.split(".")[0], key), " ".join(texts)) for key, texts in faults.items())
        raise CommandError(
            " ".join(text if key == NON_FIELD_ERRORS else f"{key}: {text}" for key, text in named)
        )
    return form.question()


def _option(flag: str, text: str) -> dict[str, str]:
    gpu_type, _, rest = text.rpartition("=")
    price, _, term = rest.partition(":") if flag == "commit" else (rest, "", "")
    if not (gpu_type and price):
        raise CommandError(f"Write --{flag} as TYPE=PRICE, such as H100=1.40. The price is for a GPU hour.")
    return {"gpu_type": gpu_type, "hourly_price": price} | ({"term_months": term} if term else {})


def _report(answer: dict[str, Any]) -> str:
    figures = {"total_cost": "full cost", "saving": "saving", "checked_cost": "by the scheduler"}
    columns = (Column(label, justify="right", no_wrap=True) for label in figures.values())
    table = Table(f"In {answer['currency']}", *columns, box=None)
    for name, plan in {
        each["name"]: each for each in (answer["best"], answer["as_now"], *answer["alternatives"])
    }.items():
        table.add_row(Text(name), *("" if plan[key] is None else f"{plan[key]:,.0f}" for key in figures))
    with (console := Console()).capture() as shown:
        console.print(table)
    tipping = map(tipping_sentence, answer["tipping_points"])
    return "\n".join([*answer["verdict"], "", shown.get(), *tipping, "", basis(answer), *answer["notes"]])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
