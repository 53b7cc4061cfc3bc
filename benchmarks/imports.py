"""How fast large price files come in, and what they cost planning: `python -m benchmarks.imports`.

The files are invented, and go through the `gpuplan import` command into the running demo.
"""

import csv
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.live import Server, serving, wait_for

SPOT_ROWS = 100_000
REGIONS, SIZES, TYPES = 125, (1, 2, 4, 8), ("A100", "H100", "H200", "B200", "MI300X")


def spot_history(region: str) -> list[dict[str, str]]:
    """Five zones and four instance types, each with 5,000 changes over 90 days."""
    chance, now = random.Random(1), datetime.now(UTC)
    return [
        {
            "AvailabilityZone": f"{region}{'abcde'[row % 5]}",
            "InstanceType": ("p4de.24xlarge", "p5.48xlarge", "p5e.48xlarge", "p6-b200.48xlarge")[
                row // 5 % 4
            ],
            "ProductDescription": "Linux/UNIX",
            "SpotPrice": f"{chance.uniform(15, 30):.6f}",
            "Timestamp": (now - timedelta(seconds=78 * row)).isoformat(timespec="seconds"),
        }
        for row in range(SPOT_ROWS)
    ]


def catalog() -> list[dict[str, str]]:
    chance = random.Random(2)
    return [
        {
            "InstanceType": f"{name}.{size}x",
            "AcceleratorName": "A100-80GB" if name == "A100" else name,
            "AcceleratorCount": str(size),
            "Price": f"{size * chance.uniform(2, 8):.4f}",
            "SpotPrice": f"{size * chance.uniform(1, 4):.4f}",
            "Region": f"region-{region}",
        }
        for region in range(REGIONS)
        for name in TYPES
        for size in SIZES
    ]


def write_csv(path: Path, rows: list[dict[str, str]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def seconds(act: Callable[[], object]) -> float:
    began = time.perf_counter()
    act()
    return time.perf_counter() - began


def timed_import(server: Server, label: str, path: Path, offers: int, *options: str) -> None:
    reports: list[str] = []
    command = ("import", "quotes", str(path), "--json", "--currency", "EUR", *options)
    took = seconds(lambda: reports.append(server.run(*command)))
    if json.loads(reports[0])["summary"]["new"] != offers:
        raise RuntimeError(f"{label}: not every row was imported.")
    print(f"| {label} | {took:.1f} s |", flush=True)
    server.settled_plan()


def urgent_job(server: Server) -> None:
    before = server.api("plans/current/")["id"]
    server.api(
        "jobs/",
        {"name": "urgent", "team": "language", "kind": "finetune", "gpus": 64, "hours": 2, "urgent": True},
    )
    wait_for(lambda: server.api("plans/current/")["id"] != before, "a new plan", every=0.1)


def timed_replan(server: Server, label: str) -> None:
    took = statistics.median(seconds(lambda: urgent_job(server)) for _ in range(5))
    pools = len(server.api(f"plans/{server.settled_plan()['id']}/scenario/")["pools"])
    print(f"| urgent job to published plan, {label} ({pools} pools planned on) | {took:.1f} s |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name), "--demo") as server:
        server.settled_plan()
        (folder / "spot.json").write_text(json.dumps({"SpotPriceHistory": spot_history("json-1")}, indent=4))
        print("| | time |\n|---|---|")
        timed_import(server, "100,000 spot prices as JSON", folder / "spot.json", SPOT_ROWS)
        timed_import(
            server,
            "100,000 spot prices as CSV",
            write_csv(folder / "spot.csv", spot_history("csv-1")),
            SPOT_ROWS,
        )
        timed_replan(server, "before the catalog")
        path = write_csv(folder / "catalog.csv", catalog())
        timed_import(
            server, "a catalog of 5,000 offers, all allowed", path, 5000, "--provider", "Invented", "--allow"
        )
        timed_replan(server, "with the catalog")


if __name__ == "__main__":
    main()
