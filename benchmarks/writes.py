"""Submitting and cancelling among 100 and 10,000 open jobs: `python -m benchmarks.writes [--postgresql]`.

It starts real servers on loopback, and prints one Markdown table.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.live import serving
from benchmarks.load import Company
from benchmarks.load_client import Visitor
from benchmarks.servers import running_postgresql

FEW_JOBS = 100
SAMPLES = 50
CLIENTS = 8
RATE_SECONDS = 20
MOST_RATIO = 2
LEAST_RATE = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgresql", action="store_true", help="on a PostgreSQL that it starts itself")
    parser.add_argument("--jobs", type=int, default=10_000, help="open jobs of the larger company")
    options = parser.parse_args()
    medians = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = stack.enter_context(running_postgresql(fsync=True)) if options.postgresql else None
        for name, num_jobs in (("few", FEW_JOBS), ("many", options.jobs)):
            variables = {"GPUPLAN_API_CALLS_PER_MINUTE": "1000000"}
            if database:
                variables["DATABASE_URL"] = database.create_database(name)
            company = Company(folder / name, variables)
            company.folder.mkdir()
            known = company.call("writes_company", f"prepare({num_jobs})")
            with serving(company.folder, "--only", "web", "--web-processes", "2", **variables) as server:
                client = Visitor(server.address, "client", **known)
                medians.append(_median_seconds(client))
        _print_medians(medians[0], medians[1], options.jobs)
        for setting, parts in (("no workers", ["--only", "web"]), ("while workers plan", [])):
            with serving(company.folder, *parts, "--web-processes", "2", **variables) as server:
                client = Visitor(server.address, "client", **known)
                if not parts:
                    server.wait_for_optimizer()
                client.submit_by_api()  # The server may still be starting.
                rate = _submits_per_second(client)
            target = f"{LEAST_RATE}: {_verdict(rate >= LEAST_RATE)}"
            print(
                f"| submits a second by {CLIENTS} clients, {setting} | | {rate:.0f} | {target} |", flush=True
            )


def _print_medians(few: dict[str, float], many: dict[str, float], num_jobs: int) -> None:
    print(f"| | {FEW_JOBS} open jobs | {num_jobs:,} open jobs | target |\n|---|---|---|---|")
    for step in few:
        target = f"at most {MOST_RATIO} times: {_verdict(many[step] <= MOST_RATIO * few[step])}"
        print(
            f"| {step}, median | {few[step] * 1000:.0f} ms | {many[step] * 1000:.0f} ms | {target} |",
            flush=True,
        )


def _median_seconds(client: Visitor) -> dict[str, float]:
    submits, cancels = [], []
    for _ in range(SAMPLES):
        answer, job_id = client.submit_by_api()
        submits.append(answer.seconds)
        cancels.append(client.ask(f"/api/v1/jobs/{job_id}/cancel/", "{}").expect().seconds)
    return {"submit": statistics.median(submits), "cancel": statistics.median(cancels)}


def _submits_per_second(client: Visitor) -> float:
    began = time.monotonic()

    def keep_submitting(_: int) -> int:
        submitted = 0
        while time.monotonic() - began < RATE_SECONDS:
            client.submit_by_api()
            submitted += 1
        return submitted

    with ThreadPoolExecutor(CLIENTS) as threads:
        return sum(threads.map(keep_submitting, range(CLIENTS))) / (time.monotonic() - began)


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


if __name__ == "__main__":
    main()
