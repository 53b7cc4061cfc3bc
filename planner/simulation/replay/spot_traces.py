"""When spot GPUs cannot be had, from a trace of their availability."""

import json
from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from core.imports.errors import Unreadable
from core.slots import DAY, FOREVER
from planner.engine import ScenarioError
from planner.engine.fields import Fields, list_of, whole
from planner.scheduling.snapshot import Span, pairs

MAX_BYTES = 10 * 2**20


@dataclass(frozen=True)
class SpotTrace:
    """Times are seconds from the replay's start. After `period` the trace begins again."""

    name: str
    period: int
    outages: tuple[Span, ...]

    def next_outage(self, at: int) -> Span:
        """The first outage that ends after `at`. It may have begun."""
        if not self.outages:
            return FOREVER, FOREVER
        rounds, offset = divmod(at, self.period)
        later, index = divmod(bisect_right(self.outages, offset, key=lambda span: span[1]), len(self.outages))
        start, end = self.outages[index]
        return (rounds + later) * self.period + start, (rounds + later) * self.period + end

    @property
    def share_out(self) -> float:
        return sum(end - start for start, end in self.outages) / self.period

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["name"], stored["period"], pairs(stored["outages"]))


def read_spot_trace(name: str, content: bytes) -> SpotTrace:
    """Read one JSON series, or one on each line, which are played in turn. Raises Unreadable."""
    if len(content) > MAX_BYTES:
        raise Unreadable(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MB.")
    at, outages = 0, list[Span]()
    try:
        for number, document in enumerate(_documents(content), start=1):
            series = Fields(document, f"series {number}")
            tick = series.require("metadata", Fields).require("gap_seconds", whole(1, DAY))
            for is_out, ticks in groupby(series.require("data", list_of(whole(0, 1)))):
                start, at = at, at + tick * len(list(ticks))
                if is_out:
                    outages.append((outages.pop()[0] if outages and outages[-1][1] == start else start, at))
    except ScenarioError as error:
        raise Unreadable(f"{name} is no spot trace: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{name} is not valid JSON: {error}.") from None
    if not at:
        raise Unreadable(f"{name} has no data.")
    return SpotTrace(name, at, tuple(outages))


def _documents(content: bytes) -> list[object]:
    text, decoder = content.decode(json.detect_encoding(content)).rstrip(), json.JSONDecoder()
    documents, end = [], 0
    while end < len(text):
        if text[end].isspace():
            end += 1
        else:
            document, end = decoder.raw_decode(text, end)
            documents.append(document)
    return documents
