"""Pages for a tenfold company with a year of history: `python -m benchmarks.load [--postgresql]`.

It invents the company, starts real servers on loopback, and prints one Markdown table.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import load_pages
from benchmarks.live import GPUPLAN, own_environment, serving
from benchmarks.load_browser import drawing
from benchmarks.load_client import HEADER, Row, Visitor
from benchmarks.load_crowd import crowd
from benchmarks.servers import running_postgresql

PARTS = ("tasks", "lists", "jobs", "plan", "others", "drawing", "crowd")
QUICK = {"only": ("plan", "jobs", "crowd"), "weeks": 1}
ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Company:
    folder: Path
    variables: dict[str, str]

    def call(self, module: str, call: str) -> Any:
        """Runs a function of a benchmark's module against the company's database. Returns its JSON."""
        environment = own_environment(self.folder / "home", **self.variables)
        code = f"import json, benchmarks.{module} as module; print(json.dumps(module.{call}))"
        command = [*GPUPLAN, "shell", "--no-imports", "-c", code]
        done = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    def prepare(self, times: int, weeks: int) -> dict[str, Any]:
        self.folder.mkdir(parents=True, exist_ok=True)
        return dict(self.call("load_company", f"prepare({times}, {weeks})"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    database = parser.add_mutually_exclusive_group()
    database.add_argument("--postgresql", action="store_true", help="on a PostgreSQL that it starts itself")
    database.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the SQLite company there, or use the one there"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=2, help="how often each list's address is opened")
    parser.add_argument("--times", type=int, default=10, help="the company's size, in reference days")
    parser.add_argument("--weeks", type=int, default=52, help="of history")
    parser.add_argument(
        "--quick", action="store_true", help="only the daily plan, jobs and 20 users, with a week of history"
    )
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    options, began = parser.parse_args(), time.monotonic()
    if min(options.rounds, options.times, options.weeks) < 1:
        parser.error("--rounds, --times and --weeks must be at least 1")
    with ExitStack() as stack:
        folder = (
            options.keep.resolve()
            if options.keep
            else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        server = stack.enter_context(running_postgresql(fsync=True)) if options.postgresql else None
        tenfold, reference = (
            Company(folder / name, {"DATABASE_URL": server.create_database(name)} if server else {})
            for name in ("tenfold", "reference")
        )
        with ThreadPoolExecutor() as threads:
            small = threads.submit(reference.prepare, 1, 1) if "drawing" in options.only else None
            facts = tenfold.prepare(options.times, options.weeks)
        print(
            f"{'PostgreSQL' if server else 'SQLite'}: {facts['in_plan']:,} jobs in the plan, "
            f"{facts['past']:,} past jobs and {facts['runs']:,} runs, "
            f"ready after {time.monotonic() - began:.0f} s.\n\n{HEADER}"
        )
        if small:
            with serving(reference.folder, "--only", "web", **reference.variables) as web:
                planner = Visitor(web.address, "planner", **small.result()["users"]["planner"])
                print(drawing("the reference day", planner, target=1.5))
        for row in _rows(tenfold, facts, options):
            print(row, flush=True)
    print(f"It took {time.monotonic() - began:.0f} s.", file=sys.stderr)


def _rows(company: Company, facts: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    def visitors(address: str) -> dict[str, Visitor]:
        return {name: Visitor(address, name, **known) for name, known in facts["users"].items()}

    if "tasks" in options.only:
        yield from (Row(name, seconds) for name, seconds in company.call("load_tasks", "timed()").items())
    with serving(company.folder, **company.variables) as server:
        server.wait_for_optimizer()
        users = visitors(server.address)
        if "drawing" in options.only:
            yield drawing("the tenfold day", users["planner"], target=4)
        if "plan" in options.only:
            yield from load_pages.plan_pages(users, facts)
        if "jobs" in options.only:
            yield from load_pages.job_pages(users, facts)
            yield from load_pages.job_lists(users)
        if "lists" in options.only:
            yield from load_pages.lists(users, facts, options.rounds)
        if "others" in options.only:
            yield from load_pages.other_pages(users, facts)
        if "crowd" in options.only:
            yield from crowd(server, users, facts)


if __name__ == "__main__":
    main()
