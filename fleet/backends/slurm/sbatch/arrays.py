"""sbatch's job arrays."""

import re
from dataclasses import dataclass
from itertools import pairwise

from core.imports.errors import BadValue

SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


@dataclass(frozen=True)
class Array:
    spans: str  # as given, without the limit
    indexes: list[int]  # in order
    max_running: int | None

    def variables(self, job_id: int, position: int) -> dict[str, str]:
        """Return what Slurm would tell the task at that position."""
        steps = {later - earlier for earlier, later in pairwise(self.indexes)}
        values = {
            "JOB_ID": job_id,
            "TASK_ID": self.indexes[position],
            "TASK_COUNT": len(self.indexes),
            "TASK_MIN": self.indexes[0],
            "TASK_MAX": self.indexes[-1],
            "TASK_STEP": steps.pop() if len(steps) == 1 else 1,
        }
        return {f"SLURM_ARRAY_{name}": str(value) for name, value in values.items()}


def array_from(text: str, most: int) -> Array:
    """Parse `0-15:4,20%2`, which may have at most `most` indexes."""
    spans, percent, limit = re.sub(r"\s*,\s*", ",", text.strip()).partition("%")
    if percent and not re.fullmatch(r"[0-9]{1,9}", limit):
        raise BadValue("After % comes the number of jobs that may run at once.")
    spans = spans.removeprefix("[").removesuffix("]")
    indexes: set[int] = set()
    for span in spans.split(","):
        match = SPAN.fullmatch(span)
        if not match or int(match[2] or match[1]) < int(match[1]) or not int(match[3] or 1):
            raise BadValue("Write the indexes as 0-15, 0-15:4 or 1,3,8-10, and a limit as 0-15%4.")
        indexes.update(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))[: most + 1])
        if len(indexes) > most:
            raise BadValue(f"That is more than the limit of {most:,} jobs.")
    max_running = int(limit or 0)
    return Array(spans, sorted(indexes), max_running if 0 < max_running < len(indexes) else None)
