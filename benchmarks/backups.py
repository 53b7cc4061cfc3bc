"""Time and peak memory of backup and restore on a large installation: `python -m benchmarks.backups`."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.live import GPUPLAN, own_environment
from benchmarks.servers import running_postgresql


def gpuplan(place: dict[str, str], *arguments: object) -> str:
    """Returns its time, processor time and peak memory, as cells."""
    environment = own_environment(
        Path(place["GPUPLAN_HOME"]), **place, PYTHONPATH=str(Path(__file__).parents[1])
    )
    began = time.perf_counter()
    process = subprocess.Popen([*GPUPLAN, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"gpuplan {arguments[0]} failed.")
    took, worked = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return f"{took:.0f} s | {worked:.0f} s | {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000, help="of the invoice")
    parser.add_argument("--jobs", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, running_postgresql(fsync=True) as postgresql:
        folder = Path(name)
        bill, backup = folder / "bill.csv.gz", folder / "backup.zip"
        first, server, last = ({"GPUPLAN_HOME": str(folder / each)} for each in ("first", "server", "last"))
        server["DATABASE_URL"] = postgresql.url()
        invent = f"reference_day(); invent('large', {options.jobs}, {options.lines}, {str(bill)!r})"
        gpuplan(first, "shell", "-c", f"from benchmarks.invoice_files import *; {invent}")
        gpuplan(first, "import", "invoice", bill)
        print("| | time | processor time | peak memory |\n|---|---|---|---|")
        for label, place, command in (
            ("backup of SQLite", first, "backup"),
            ("restore into PostgreSQL", server, "restore"),
            ("backup of PostgreSQL", server, "backup"),
            ("restore into SQLite", last, "restore"),
        ):
            print(f"| {label} | {gpuplan(place, command, backup)} |", flush=True)
        database = (folder / "first" / "gpuplan.sqlite3").stat().st_size
        print(f"SQLite has {database / 2**20:.0f} MB, and the backup {backup.stat().st_size / 2**20:.0f} MB.")


if __name__ == "__main__":
    main()
