"""Finds the nodes and their GRES in sinfo's output, whose columns and separators the user chooses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.imports.errors import Unreadable
from fleet.importers.cards import card_in

ADVICE = "Use sinfo -N -O NodeHost:40,Gres:200."
NODE_HEADINGS = ("NODELIST", "HOSTNAMES", "NODE_ADDR")
FEATURE_HEADINGS = ("AVAIL_FEATURES", "FEATURES", "ACTIVE_FEATURES")
HEADINGS = {*NODE_HEADINGS, *FEATURE_HEADINGS, "GRES", "GRES_USED", "PARTITION", "NODES", "STATE", "AVAIL"}
SIGNS = re.compile(
    r"""(?i:(?:^|[\s,|;"])gpu:[\w(])|\A[\w.\[\],-]+[ \t|;,]+\(null\)"""
    r"|^(?=.*\b(?:NODELIST|HOSTNAMES)\b)(?=.*\b(?:GRES|PARTITION)\b)",
    re.MULTILINE,
)
# The commas in `gpu[01,04]` and `(S:0,2)` separate nothing.
ITEM = re.compile(r"(?:\[[^\[\]]*\]|\([^()]*\)|[^,])+")
GPU = re.compile(r"(?i)(?:gres[/:])?gpu:(?:(\(null\)|[^:(]+):)??(?:no_consume:)?(\d{1,9})(\(.*)?")
RESOURCE = re.compile(r"(?i)[a-z][\w/-]*:\S+")
HOST = re.compile(r"(?i)[a-z](?:[\w.-]|\[[\d,-]+\])*|\d+(?:\.\d+){3}")
STATE = re.compile(
    r"(?i)up|down|inact|infinite|unlimited|none|yes|no|all|idle|alloc(ated)?|mix(ed)?|comp(leting)?|drng"
    r"|drain(ed|ing)?|fail(g|ing)?|maint|resv|reserved|plnd|planned|unk(nown)?|inval|futr|future|boot"
)
OF_SEVERAL = re.compile(r"(?i)up|infinite|[2-9]|\d+(/\d+)+|(\d+-)?\d+(:\d\d)+")
PARTITION_WORDS = re.compile(
    r"(?i)(?:gpus?|cpus?|batch|debug|normal|main|short|medium|long|compute|default|defq|general|standard|test"
    r"|dev(?:el)?|interactive|preempt(?:ible)?|shared|high|low|large|small|bigmem|train(?:ing)?|queue|[_-])+"
)


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that are alike, in Slurm's own notation."""

    line: int
    hosts: str
    gres: str
    features: str = ""
    memory_mb: str = ""


@dataclass(frozen=True)
class _Line:
    number: int
    cells: Sequence[str]
    header: Sequence[str]
    has_commas: bool  # between its cells, so that a list's items are cells too

    @property
    def gres(self) -> str:
        """The configured GPUs. GRES_USED looks alike, but names its devices by index."""
        found = [cell for cell in self.cells if _has_gpus(cell)]
        columns = [heading for heading in self.header if heading in ("GRES", "GRES_USED")]
        if columns[:1] == ["GRES_USED"]:
            found = found[1:]
        return next((cell for cell in found if not re.match(r"(?i)[^(]*(\(null\):\d+)?\(IDX", cell)), "")


def is_sinfo(head: str) -> bool:
    return bool(SIGNS.search(head))


def gpu_counts(gres: str) -> dict[str, int]:
    counts = Counter[str]()
    for found in filter(None, map(GPU.fullmatch, ITEM.findall(gres))):
        counts[(found[1] or "").replace("(null)", "")] += int(found[2])
    return +counts


def read_sinfo(text: str, name: str) -> Iterator[NodeGroup]:
    lines = list(_lines(text, name))
    for line in lines:
        _require_whole(line, name)
    column = _node_column([line for line in lines if line.gres and not line.header], name)
    for line in lines:
        cells = _by_heading(line)
        if line.header:
            hosts = next((cells[heading] for heading in cells if heading in NODE_HEADINGS), "")
        else:
            hosts = line.cells[column] if column < len(line.cells) else ""
        if _is_host_list(hosts):
            features = next((cells[heading] for heading in FEATURE_HEADINGS if heading in cells), "")
            yield NodeGroup(line.number, hosts, line.gres, features, cells.get("MEMORY", ""))
        elif line.gres:
            raise Unreadable(f"In line {line.number} of {name} the nodes are missing or cut off. {ADVICE}")


def _lines(text: str, name: str) -> Iterator[_Line]:
    """Yield the lines that have a GRES. Others are a date, a cluster's name, or a prompt."""
    header: list[str] = []
    header_has_commas = False
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if line.startswith("#") or re.search(r"\bsinfo +-", line):
            continue
        words = set(re.findall(r"\w+", line.upper()))
        is_header = len(words & HEADINGS) >= 2 and not re.search(r"(?i)gpu:|\(null\)|\d", line)
        cells = _cells(line)
        if is_header:
            header_has_commas = any("," in cell for cell in cells)
            header = [heading for cell in cells for heading in cell.upper().split(",")]
            if "GRES" not in header or not set(header) & set(NODE_HEADINGS):
                lacking = "GRES" if "GRES" not in header else "node names"
                raise Unreadable(f"{name} has no column of {lacking}. {ADVICE}")
        elif re.search(r"(?i)\(null\)|[a-z]:\w", line):
            has_commas = header_has_commas if header else _is_comma_separated(cells)
            yield _Line(number, _split_at_commas(cells) if has_commas else cells, header, has_commas)


def _cells(line: str) -> list[str]:
    mark = next((mark for mark in "|;" if mark in line), None)
    cells = line.split(mark)
    if mark and any(re.search(r"(?i)\sgpu:|gpu:\S+\s+\S|\sGRES\b|GRES\s+\S", cell.strip()) for cell in cells):
        cells = re.split(r"[\s|;]+", line)  # Both separate, or the mark is in a reason's text.
    return [cell.strip().replace('"', "") for cell in cells]


def _is_comma_separated(cells: Sequence[str]) -> bool:
    """Whether a GRES shares its cell with something that comes before it, or is alone in the line."""
    for items in map(ITEM.findall, cells):
        kinds = [item == "(null)" or bool(RESOURCE.fullmatch(item)) for item in items]
        if any(kinds) and not all(kinds) and (len(cells) == 1 or not kinds[0]):
            return True
    return any(cell.endswith(",") for cell in cells[:1])


def _split_at_commas(cells: Sequence[str]) -> list[str]:
    """Split all lists but a GRES, which ends where GRES_USED begins to repeat it."""
    split: list[str] = []
    for item in (item.strip() for cell in cells for item in ITEM.findall(cell)):
        last = split[-1] if split else ""
        if RESOURCE.fullmatch(item) and RESOURCE.fullmatch(last) and not _repeats(item, last):
            split[-1] += f",{item}"
        else:
            split.append(item)
    return split


def _repeats(item: str, gres: str) -> bool:
    if not (found := GPU.fullmatch(item)) or not _has_gpus(gres):
        return False
    detail = (found[3] or "").upper()
    if detail:
        return detail.startswith("(IDX") != ("(IDX" in gres.upper())
    return not found[1] or found[1] in gpu_counts(gres)


def _has_gpus(cell: str) -> bool:
    return any(map(GPU.fullmatch, ITEM.findall(cell)))


def _require_whole(line: _Line, name: str) -> None:
    """sinfo cuts a column off at its width, and lets the next one follow without a gap."""
    items = ITEM.findall(line.gres) or [item for cell in line.cells for item in ITEM.findall(cell)]
    is_cut = any("gpu:" in item.lower() and not GPU.fullmatch(item) for item in items)
    if is_cut or (line.gres and re.search(r"(?i),(g|gp|gpu)?$", line.gres)):
        raise Unreadable(f"In line {line.number} of {name} the GPUs are cut off. {ADVICE}")
    if not line.gres and not line.header and any(map(gpu_counts, line.cells)):
        raise Unreadable(f"Line {line.number} of {name} has only the GPUs that are in use. {ADVICE}")


def _by_heading(line: _Line) -> dict[str, str]:
    """Pair the cells with the headings. Surplus cells belong to the column that can hold several."""
    header, cells = list(line.header), list(line.cells)
    if not header or len(cells) <= len(header):
        return dict(zip(header, cells, strict=False))
    gres_at, cell_at = header.index("GRES"), cells.index(line.gres) if line.gres else -1
    sides = [(header[:gres_at], cells[:cell_at]), (header[gres_at + 1 :], cells[cell_at + 1 :])]
    paired: dict[str, str] = {}
    for headings, own in sides if line.gres else [(header, cells)]:
        lists = (*FEATURE_HEADINGS, "NODELIST") if line.has_commas else ()
        wide = [each for each in ("REASON", "COMMENT", "OS", *lists) if each in headings]
        if wide and (surplus := len(own) - len(headings)) > 0:
            at = headings.index(wide[0])
            own = [*own[:at], ",".join(own[at : at + surplus + 1]), *own[at + surplus + 1 :]]
            if "NODELIST" in wide[1:] and "[" in own[at]:
                return {}  # Part of the node list has landed in another column.
        paired |= dict(zip(headings, own, strict=False))
    return paired


def _node_column(lines: Sequence[_Line], name: str) -> int:
    """Without a header, tell the nodes from partitions, counts, states and features by their looks."""
    if not lines:
        return 0
    widths = {len(line.cells) for line in lines}
    columns = [*range(min(widths)), *([-1] if len(widths) > 1 else [])]
    values = {column: tuple(line.cells[column] for line in lines) for column in columns}
    ranks = {column: rank for column in columns if (rank := _rank(values[column], lines))}
    if not ranks:
        raise Unreadable(
            f"{name} names no nodes. Counts and partitions will not do, as a node can be in several. {ADVICE}"
        )
    best = [column for column in ranks if ranks[column] == max(ranks.values())]
    best = [column for column in best if 0 <= column < lines[0].cells.index(lines[0].gres)] or best
    if len({values[column] for column in best}) > 1 or any(_may_go_on(line, best[0]) for line in lines):
        raise Unreadable(f"{name} has no header that says which column has the nodes. {ADVICE}")
    return best[0]


def _rank(values: Sequence[str], lines: Sequence[_Line]) -> tuple[int, int, int] | None:
    """How much a column looks like nodes. None if it cannot be them."""
    if any(value.endswith("*") or not value[:1].isalnum() for value in values):
        return None
    gres_of = defaultdict[str, set[frozenset[tuple[str, int]]]](set)
    for value, line in zip(values, lines, strict=True):
        gres_of[value].add(frozenset(gpu_counts(line.gres).items()))
    likeness = sorted(map(_likeness, gres_of))
    if not likeness[(len(likeness) - 1) // 2] or any(len(each) > 1 for each in gres_of.values()):
        return None
    # Plain words beside a partition's state or a count of nodes are partitions.
    if likeness[-1] == 1 and any(OF_SEVERAL.fullmatch(cell) for line in lines for cell in line.cells):
        return None
    return likeness[-1], len(gres_of), likeness[0]


def _likeness(value: str) -> int:
    """3 for a range of hosts, 2 for a numbered host, 1 for another word, and 0 for what is none."""
    if re.match(r"(?i)[a-z][\w.,-]*\[\d", value):
        return 3
    if not _is_host_list(value):
        return 0
    return min(map(_name_likeness, value.split(",")))


def _name_likeness(name: str) -> int:
    words = re.split(r"[_-]", name)
    is_card = card_in(name) and not re.fullmatch(r"\d", words[-1])
    others = [word for word in words if not card_in(word)]
    if is_card or STATE.fullmatch(name.rstrip("-")) or PARTITION_WORDS.fullmatch("-".join(others) or "-"):
        return 0
    return 2 if re.search(r"\d", "".join(others)) and "_" not in name else 1


def _may_go_on(line: _Line, column: int) -> bool:
    """Whether the cell beside the nodes could be more of their list."""
    at = column % len(line.cells)
    beside = (*line.cells[max(0, at - 1) : at], *line.cells[at + 1 : at + 2])
    return line.has_commas and any(_likeness(cell) >= 2 and cell != line.cells[at] for cell in beside)


def _is_host_list(text: str) -> bool:
    return bool(text) and all(HOST.fullmatch(item) for item in ITEM.findall(text))
