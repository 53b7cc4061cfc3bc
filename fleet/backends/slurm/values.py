"""Parsers for Slurm's GRES, host lists and durations."""

import re

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR

HOST_RANGE = re.compile(r"\[([\d,-]+)\]")
MAX_HOSTS = 100_000
# `gres/gpu:a100=4` in a TRES, `gres:gpu:a100:4` in a request, `gpu:a100:4(IDX:0-3)` for a node.
GPUS = re.compile(
    r"(?:gres[/:])?gpu(?::(\(null\)|[^:=(]+))??(?::no_consume)?(?:[:=](\d{1,9}))?(?:\(.*)?", re.IGNORECASE
)
LENGTH = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,5}):)?(\d{1,2}):(\d\d)(?:\.\d+)?")


def gpus_in(resources: str) -> tuple[int, str]:
    """Return the GPUs' number, and their type if they have one. A TRES lists each twice: typed and not."""
    counts = gpus_by_type(resources)
    types = {name for name, _ in counts if name}
    untyped = sum(gpus for name, gpus in counts if not name)
    return untyped or sum(gpus for _, gpus in counts), types.pop() if len(types) == 1 else ""


def gpus_by_type(resources: str) -> list[tuple[str, int]]:
    found = filter(None, map(GPUS.fullmatch, resources.strip().split(",")))
    return [((match[1] or "").replace("(null)", ""), int(match[2] or 1)) for match in found]


def seconds_in(length: str) -> int | None:
    """Parse `1-02:03:04`, `02:03:04` or `03:04`. None for words such as UNLIMITED."""
    if not (match := LENGTH.fullmatch(length.strip())):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return days * DAY + hours * HOUR + minutes * 60 + seconds


def hosts_in(hosts: str) -> list[str]:
    """Expand a host list: `gpu[01-03,07],login` gives five names."""
    names = []
    patterns = re.split(r",(?![^\[]*\])", hosts)[::-1]
    while patterns:
        pattern = patterns.pop()
        if not (match := HOST_RANGE.search(pattern)):
            names.append(pattern)
            continue
        for span in reversed(re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", match[1])):
            numbers = range(int(span[1] or span[0]), int(span[0]) - 1, -1)
            if len(numbers) + len(names) + len(patterns) > MAX_HOSTS:
                raise Unreadable(f"{hosts[:60]} names more than the limit of {MAX_HOSTS:,} nodes.")
            patterns += [
                f"{pattern[: match.start()]}{number:0{len(span[0])}}{pattern[match.end() :]}"
                for number in numbers
            ]
    return names
