"""An example batch job for gpuplan. However often it is interrupted, its output has each item once.

    python3 example.py --items 100 --seconds-each 0.5

It writes one line for each item to items.txt. On several machines, each takes its share of the
items, and the others write items-1.txt and so on. Without gpuplan, it uses the current folder.
"""

import argparse
import json
import os
import time
from pathlib import Path


def process(item: int, seconds: float) -> str:
    """Your work goes here."""
    time.sleep(seconds)
    return f"{item}\n"


def write_whole(path: Path, text: str) -> None:
    """Write atomically: a kill at any moment leaves either the old file or the new one."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="An example batch job that resumes from its last item.")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--seconds-each", type=float, default=1.0)
    options, env = parser.parse_args(), os.environ
    rank, machines = int(env.get("GPUPLAN_RANK", 0)), int(env.get("GPUPLAN_MACHINES", 1))
    output = Path(env.get("GPUPLAN_OUTPUT", "."), f"items-{rank}.txt" if rank else "items.txt")
    checkpoint = Path(env.get("GPUPLAN_CHECKPOINTS", "."), "example-checkpoint.json")
    request = Path(env["GPUPLAN_SAVE"]) if "GPUPLAN_SAVE" in env else None

    # The results are also the position, so the two cannot disagree.
    results = json.loads(checkpoint.read_text()) if checkpoint.exists() else []
    items = range(rank, options.items, machines)
    print(f"Starting with {len(results)} of {len(items)} items done.", flush=True)
    for item in items[len(results) :]:
        results.append(process(item, options.seconds_each))
        if "GPUPLAN_PROGRESS" in env:
            Path(env["GPUPLAN_PROGRESS"]).write_text(str(100 * len(results) / len(items)))
        if request is None or request.exists():
            write_whole(checkpoint, json.dumps(results))
            if request:
                request.unlink()  # This says that the checkpoint is whole.
    write_whole(output, "".join(results))


if __name__ == "__main__":
    main()
