"""Finds a script's #SBATCH lines, and splits them into options as sbatch does."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from core.imports.errors import BadValue
from core.text import listing
from fleet.backends.slurm.sbatch.options import ALIASES, FLAGS, KNOWN, REFUSED, SHORT

T = TypeVar("T")

MARK = "#SBATCH"
DEFAULT_INTERPRETER = "/bin/bash"
LOOKS_LIKE_DIRECTIVE = re.compile(r"\s*#(SBATCH|PBS|BSUB)\s+-")


@dataclass(frozen=True)
class Option:
    name: str  # the long one
    value: str = ""
    line: int = 0  # 0: from the command line

    def __str__(self) -> str:
        return f"--{self.name}={self.value}" if self.value else f"--{self.name}"

    def fault(self, text: str) -> BadValue:
        return BadValue(f"{_place(self.line)}{str(self)[:80]}: {text}")

    def parsed(self, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.value)
        except BadValue as error:
            raise self.fault(str(error)) from None

    @property
    def directive(self) -> str:
        is_plain = re.fullmatch(r"[\w.,:@+=%/-]*", self.value)
        return f"{MARK} {self}" if is_plain else f'{MARK} --{self.name}="{self.value}"'


Options = dict[str, Option]


def normalised(script: str) -> str:
    """Return the script without what editors add: a byte order mark, DOS line ends, empty first lines."""
    return re.sub(r"\r\n?", "\n", script.removeprefix("\ufeff")).strip() + "\n"


def interpreter(script: str) -> list[str]:
    """Return the program of the #! line. As for the kernel, the rest of the line is one argument."""
    first = script.partition("\n")[0]
    return (first[2:].strip().split(maxsplit=1) if first.startswith("#!") else []) or [DEFAULT_INTERPRETER]


def options_in(script: str) -> Options:
    """Return the options by their long names. Of two with one name, the later counts."""
    found: Options = {}
    for number, line in enumerate(_header(script), start=1):
        if re.match(rf"{MARK}(\s|-|$)", line):
            try:
                words = shlex.split(line.removeprefix(MARK), comments=True)
            except ValueError:
                raise BadValue(f"{_place(number)}A quote is not closed, or the line ends in \\.") from None
            found |= options_from(words, number)
    return found


def options_from(words: Sequence[str], line: int = 0) -> Options:
    found = {}
    for option in _split(list(words), line):
        if option.name in REFUSED:
            raise option.fault(REFUSED[option.name])
        if not option.value.isprintable() or re.search(r'["\\]', option.value):
            raise option.fault("A value cannot hold double quotes, backslashes or control characters.")
        found[option.name] = option
    return found


def with_options(script: str, options: Options) -> str:
    """Add directives after the script's own, where they win over those."""
    lines, header = script.split("\n"), _header(script)
    last = max((at for at, line in enumerate(header, start=1) if line.startswith(("#!", MARK))), default=0)
    return "\n".join([*lines[:last], *(each.directive for each in options.values()), *lines[last:]])


def unread_lines(script: str) -> list[int]:
    """Return the numbers of lines that look like directives and do not count."""
    header = len(_header(script))
    return [
        number
        for number, line in enumerate(script.split("\n"), start=1)
        if LOOKS_LIKE_DIRECTIVE.match(line) and not (number <= header and line.startswith(MARK))
    ]


def _header(script: str) -> list[str]:
    """sbatch reads no directive after the first command."""
    return list(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.split("\n")))


def _split(words: list[str], line: int) -> Iterator[Option]:
    while words:
        word = words.pop(0)
        if word in ("hetjob", "packjob", ":"):
            raise BadValue(f"{_place(line)}gpuplan cannot run heterogeneous jobs.")
        if long := re.fullmatch(r"--([A-Za-z][A-Za-z0-9_-]*)(?:=(.*))?", word, re.DOTALL):
            name, value = _long_name(long[1], line), long[2]
        elif word[:1] == "-" and word[1:2] in SHORT:
            name, value = SHORT[word[1]], word[2:] or None
            if value and name in FLAGS and name != "no-kill":  # as in -Ov
                words.insert(0, f"-{value}")
                value = None
        else:
            raise BadValue(f"{_place(line)}{word[:60]!r} is not an option, such as --nodes=2.")
        if value is None and name not in FLAGS:
            if words and (name in KNOWN or not words[0].startswith("-")):
                value = words.pop(0)
            elif name in KNOWN:
                raise BadValue(f"{_place(line)}--{name} needs a value.")
        yield Option(name, value or "", line)


def _long_name(given: str, line: int) -> str:
    """sbatch takes any beginning of a name that fits only one. An unknown name may be a plugin's."""
    names = {name: name for name in KNOWN} | ALIASES
    if given in names:
        return names[given]
    meant = sorted({name for spelling, name in names.items() if spelling.startswith(given)})
    if len(meant) > 1:
        raise BadValue(f"{_place(line)}--{given} could be {listing([f'--{each}' for each in meant], 'or')}.")
    return meant[0] if meant else given


def _place(line: int) -> str:
    return f"Line {line}: " if line else ""
