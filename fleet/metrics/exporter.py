"""The text that dcgm-exporter serves, or that Prometheus federates."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from core.slots import Instant
from fleet.metrics.readings import Labels, in_our_unit, labels_from, metric_named

NAME = re.compile(r"[A-Za-z_:][\w:]*(?=\s*\{|\s+\S+(\s+\S+)?$|$)")
# The parser is lax: it would take a line that is cut off, or a decimal comma, for something else.
WHOLE_LINE = re.compile(r"\w+\s*\{.*\}\s*[\w.+-]+(\s+[\d.e+]+)?")
SIGNS = re.compile(r"^\s*(# (HELP|TYPE) |(?i:DCGM_)\w+\s*\{)", re.MULTILINE)
YEAR_2000, YEAR_2100 = 946_684_800, 4_102_444_800


@dataclass
class Scrape:
    """One GPU or instance at one time: its first line, and its metrics in our units."""

    line: int
    labels: Labels
    at: Instant | None
    values: dict[str, float] = field(default_factory=dict)


@dataclass
class Exposition:
    samples: int = 0
    scrapes: list[Scrape] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)  # The file is damaged there.
    impossible: list[tuple[int, str]] = field(default_factory=list)  # The exporter wrote nonsense there.


def is_exposition(head: str) -> bool:
    return bool(SIGNS.search(head))


def read_exposition(lines: Iterable[str]) -> Exposition:
    found, latest = Exposition(), dict[tuple[Labels, Instant | None], Scrape]()
    for number, line in enumerate((line.strip("\ufeff\x1a\0 \t\r\n") for line in lines), start=1):
        if not (name := NAME.match(line)):
            continue
        found.samples += 1
        if not (metric := metric_named(name[0])):
            continue
        if not (sample := _sample(line)):
            shape = 'NAME{label="text",…} NUMBER, and perhaps a timestamp'
            found.faults.append((number, f"The line cannot be read: it should be {shape}."))
            continue
        try:
            at = None if sample.timestamp is None else _instant(float(sample.timestamp))
            labels, value = labels_from(sample.labels), in_our_unit(metric, sample.value)
        except (ValueError, OverflowError) as fault:
            found.impossible.append((number, f"The line cannot be used: {fault}."))
            continue
        scrape = latest.get((labels, at))
        if scrape is None or metric in scrape.values:  # Several scrapes may follow one another.
            scrape = latest[labels, at] = Scrape(number, labels, at)
            found.scrapes.append(scrape)
        if value is not None:
            scrape.values[metric] = value
    return found


def _sample(line: str) -> Sample | None:
    try:
        (family,) = text_string_to_metric_families(line) if WHOLE_LINE.fullmatch(line) else ()
        (sample,) = family.samples
    except (ValueError, IndexError):
        return None
    return sample


def _instant(parsed: float) -> Instant:
    """Convert a timestamp. The parser assumes milliseconds, but OpenMetrics counts in seconds."""
    for seconds in (parsed, round(parsed * 1000, 3)):
        if YEAR_2000 <= seconds < YEAR_2100:
            return int(seconds)
    raise ValueError("its timestamp is neither milliseconds nor seconds since 1970")
