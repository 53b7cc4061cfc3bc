"""Parsers for Slurm's GRES, host lists, durations and other values."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR
from fleet.backends.cluster_state import LONGEST_BACKFILL_WINDOW

Seconds = TypeVar("Seconds", int, float)

HOST_RANGE = re.compile(r"\[([\d,-]+)\]")
MAX_HOSTS = 100_000
# `gres/gpu:a100=4` in a TRES, `gres:gpu:a100:4` in a request, `gpu:a100:4(IDX:0-3)` for a node.
GPUS = re.compile(
    r"(?:gres[/:])?gpu(?::(\(null\)|[^:=(]+))??(?::no_consume)?(?:[:=](\d{1,9}))?(?:\(.*)?", re.IGNORECASE
)
REPLICAS = re.compile(r"(?:gres[/:])?(?:shard|mps)(?::(\(null\)|[^:=(]+))??(?:[:=](\d{1,9})(K)?)?(?:\(.*)?")
MIG_PROFILE = re.compile(r"\dg\.\d+gb(?:[+-][a-z.]+)?")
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


def time_limit(seconds: Seconds | None) -> Seconds | None:
    """None if the job has none. Slurm writes 365 days into such a job when it starts it by backfilling."""
    return None if seconds in (0, 365 * DAY) else seconds


def backfill_window(parameters: str) -> int | None:
    """In seconds, from the line with `SchedulerParameters`. Slurm takes a day for a value out of range."""
    if not parameters:
        return None
    found = re.search(r"\bbf_window=(\d{1,9})", parameters, re.IGNORECASE)
    seconds = 60 * int(found[1]) if found else 0
    return seconds if 0 < seconds <= LONGEST_BACKFILL_WINDOW else DAY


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


def number_in(text: str) -> int:
    """The number with which the text begins, as in `2-4` nodes. 0 without one."""
    digits = re.match(r"[0-9]{1,10}", text)
    return int(digits[0]) if digits else 0


def mig_profile(gpu_type: str) -> str:
    """`1g.10gb` for `nvidia_a100_1g.10gb`. Empty for a whole GPU."""
    return found[0] if (found := MIG_PROFILE.search(gpu_type)) else ""


def replicas_in(resources: str) -> int:
    """Return the number of shards, or parts of MPS. A TRES lists each twice: typed and not."""
    found = filter(None, map(REPLICAS.fullmatch, resources.strip().split(",")))
    counts = [(match[1], int(match[2] or 1) * (1024 if match[3] else 1)) for match in found]
    return sum(number for name, number in counts if not name) or sum(number for _, number in counts)


def project_in(comment: str, wckey: str) -> str:
    """`project=NAME` in the comment, or else the WCKey. A star marks a user's default one."""
    named = re.search(r"(?<![\w-])project=([^\s,;|]+)", comment)
    return named[1].strip("\"'") if named else wckey.removeprefix("*")


def spread(gpus: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """Share GPUs among nodes as evenly as the nodes' sizes allow, for want of the real allocation."""
    shares = dict.fromkeys(sizes, 0)
    for at, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[name] = min(sizes[name], math.ceil(gpus / (len(sizes) - at)))
        gpus -= shares[name]
    return shares
