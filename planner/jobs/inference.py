"""An inference profile repeats every day. Each of its blocks is planned as a job."""

import re
from datetime import datetime, time, timedelta
from itertools import pairwise
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Max, QuerySet

from core.models import Installation
from core.slots import FOREVER, SLOT, Instant, day_of, instant, midnight, on_the_clock, round_up, to_datetime
from fleet.models.hardware import MAX_GPUS
from planner.jobs.fields import member_of
from planner.models import Job
from planner.scheduling.horizon import MAX_DAYS
from planner.scheduling.inference_blocks import Demand
from planner.states import OPEN_JOB_STATES, JobState, Kind

QUARTER_HOUR = re.compile(r"([01]?[0-9]|2[0-3]):(00|15|30|45)")


def clean_profile(profile: object) -> list[dict[str, Any]]:
    """Validates the blocks, and returns them in order of time. Raises ValidationError."""
    if not isinstance(profile, list) or not profile:
        raise ValidationError("Say how many GPUs are needed from each time of day on.")
    blocks = {}
    for number, block in enumerate(profile, start=1):
        if not isinstance(block, dict) or set(block) != {"from", "gpus"}:
            raise ValidationError(f"Block {number} must have `from` and `gpus`, and nothing else.")
        start, gpus = str(block["from"]), block["gpus"]
        if not QUARTER_HOUR.fullmatch(start):
            raise ValidationError(f"Block {number} must begin on a quarter hour, such as 06:00 or 18:45.")
        if type(gpus) not in (int, float) or not (gpus == 0 or 0.001 <= gpus <= MAX_GPUS):
            raise ValidationError(f"Block {number} needs a number of GPUs from 0 to {MAX_GPUS:,}.")
        if start.zfill(5) in blocks:
            raise ValidationError(f"Two blocks begin at {start}.")
        blocks[start.zfill(5)] = gpus
    if not any(blocks.values()):
        raise ValidationError("At least one block must need GPUs.")
    return [{"from": start, "gpus": gpus} for start, gpus in sorted(blocks.items())]


def all_day(gpus: float) -> list[dict[str, Any]]:
    return [{"from": "00:00", "gpus": gpus}]


def profile_from_text(text: str) -> list[dict[str, Any]] | None:
    """Parses blocks such as `06:00 96`, each on a line or after a semicolon. Raises ValidationError."""
    blocks = []
    for line in filter(str.strip, re.split(r"[;\n]", text)):
        try:
            start, gpus = line.split()
            blocks.append({"from": start.zfill(5), "gpus": float(gpus)})
        except ValueError:
            message = f"Write a time and a number, such as 06:00 96, not “{line.strip()[:40]}”."
            raise ValidationError(message) from None
    return sorted(blocks, key=lambda block: str(block["from"])) or None


def profile_text(profile: list[dict[str, Any]], separator: str = "\n") -> str:
    return separator.join(f"{block['from']} {block['gpus']:.12g}" for block in profile)


def block_of(profile: Job, demand: Demand, *, now: datetime, **fields: Any) -> Job:
    return member_of(
        profile,
        now=now,
        name=f"{profile.name[:188]} {demand.label}",
        throughput=demand.throughput,
        not_before=to_datetime(demand.start),
        deadline=to_datetime(demand.end),
        **fields,
    )


def demands_of(profile: Job, *, since: Instant, now: datetime) -> list[Demand]:
    """The throughput that the profile needs from `since` to the end of the longest horizon."""
    since = round_up(max(since, instant(profile.not_before or now)))
    until = instant(profile.deadline) // SLOT * SLOT if profile.deadline else FOREVER
    zone = Installation.load().zone
    stated = profile.profile or []
    # The last block goes on over midnight until the first begins.
    blocks = {"00:00": stated[-1]["gpus"]} | {block["from"]: block["gpus"] for block in stated}
    demands = []
    for later in range(MAX_DAYS):
        day = day_of(instant(now), zone) + timedelta(days=later)
        starts = [on_the_clock(day, time.fromisoformat(label), zone) for label in blocks]
        for label, (start, end) in zip(blocks, pairwise([*starts, midnight(day, zone, 1)]), strict=True):
            start, end = max(start, since), min(end, until)
            if blocks[label] and start < end:
                demands.append(Demand(day, label, start, end, blocks[label] * profile.named_speed))
    return demands


def extend_profile(profile: Job, *, now: datetime) -> None:
    """Add the blocks that have come within the longest horizon."""
    standing = profile.members.exclude(state=JobState.CANCELLED, is_skipped=False)
    covered = standing.aggregate(until=Max("deadline"))["until"]
    demands = demands_of(profile, since=instant(max(now, covered or now)), now=now)
    Job.objects.bulk_create(block_of(profile, demand, now=now) for demand in demands)


def open_profiles() -> QuerySet[Job]:
    return Job.objects.filter(kind=Kind.INFERENCE, group=None, state__in=OPEN_JOB_STATES)


def extend_profiles(*, now: datetime) -> None:
    for profile in open_profiles():
        extend_profile(profile, now=now)
