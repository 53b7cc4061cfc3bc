"""Times `gpuplan capacity` on a year of jobs with five options: `python -m benchmarks.capacity`.

The year is made of the days of two public logs, laid over each other and repeated.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from benchmarks.weeks import DAY, FILES, LOGS

SOURCES, SOURCE_DAYS, YEAR = ("microsoft04", "microsoft07"), 56, 365 * DAY
QUESTION = {
    "months": 36,
    "gpus": 256,
    "growth": 20,
    "purchases": [
        {"gpu_type": "H100", "hourly_price": 1.3},
        {"gpu_type": "H200", "price": 33_000, "kilowatts": 1.3, "space_price": 110, "delivery_months": 2},
        {"gpu_type": "B200", "price": 52_000, "kilowatts": 1.8, "unit_gpus": 64, "delivery_months": 6},
    ],
    "commitments": [
        {"gpu_type": "H100", "hourly_price": 1.6, "term_months": 12},
        {"gpu_type": "B200", "hourly_price": 2.9, "term_months": 36, "upfront_percent": 50},
    ],
}


def year_of(jobs: int) -> list[tuple[int, int, int]]:
    def repeated(shift: int) -> Iterator[tuple[int, int, int]]:
        for name in SOURCES:
            with (LOGS / FILES[name]).open() as file:
                rows = [[int(float(cell)) for cell in row[1:]] for row in list(csv.reader(file))[1:]]
            first = min(submit for submit, _, _ in rows)
            for submit, seconds, gpus in rows:
                if seconds > 0 and gpus > 0 and submit - first < SOURCE_DAYS * DAY:
                    start = (submit - first + shift) % (SOURCE_DAYS * DAY)
                    yield from ((at, seconds, gpus) for at in range(start, YEAR, SOURCE_DAYS * DAY))

    made: list[tuple[int, int, int]] = []
    for layer in count():
        if len(made) >= jobs:
            break
        made += repeated(layer * 7 * DAY)
    made.sort()
    return [made[number * len(made) // jobs] for number in range(jobs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=175_000)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as name:
        log, question = Path(name, "year.csv"), Path(name, "question.json")
        with log.open("w", newline="") as file:
            csv.writer(file).writerows([("submit", "duration", "gpus"), *year_of(jobs)])
        question.write_text(json.dumps(QUESTION))
        command, home = Path(sys.executable).with_name("gpuplan"), {"GPUPLAN_HOME": f"{name}/home"}
        subprocess.run(
            [command, "shell", "-c", "pass"], env=os.environ | home, check=True, capture_output=True
        )
        began = time.perf_counter()
        arguments = ["capacity", str(log), "--question", str(question), "--json"]
        output = subprocess.check_output([command, *arguments], env=os.environ | home)
        seconds = time.perf_counter() - began
    answer, used = json.loads(output), resource.getrusage(resource.RUSAGE_CHILDREN)
    print(*answer["verdict"], *answer["notes"], sep="\n")
    size = f"{answer['demand']['jobs']:,} jobs in {answer['demand']['days']} days"
    print(f"{size}: {seconds:.0f} s, {used.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
