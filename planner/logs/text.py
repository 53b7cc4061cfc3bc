"""Turns a program's output into plain text, which is safe on a page and in a terminal."""

import re

from fleet.backends.runner.runner import REDACTED

ESCAPE_SEQUENCE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and the clipboard
    r"|\x1b[ -/]*[0-~]"
)
# Also halves of surrogate pairs, which no database stores, and the marks that reverse the text's direction.
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
# Those of runs, and those of users.
TOKEN = re.compile(r"gp-[a-z0-9]{8}-[0-9]{1,18}-[a-z0-9]{6}\.[0-9a-f]{64}|gpt_[A-Za-z0-9_-]{43}")


def plain_text(output: str) -> str:
    """Of a line that was drawn several times, such as a progress bar, only the last state is kept."""
    text = CONTROL.sub("", ESCAPE_SEQUENCE.sub("", output))
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    ending = "\n" if text.endswith("\r") and lines[-1] else ""
    return TOKEN.sub(REDACTED, "\n".join(lines) + ending)


def redraws_line(output: str) -> bool:
    """Whether it begins by drawing over the line before it."""
    return "\r" in output.partition("\n")[0].rstrip("\r")


def remark(sentence: str) -> str:
    """A line of gpuplan's own."""
    return f"[gpuplan] {plain_text(sentence)}\n"
