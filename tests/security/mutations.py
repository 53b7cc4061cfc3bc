"""Spoiling files at random: a cell, a value of a document, or bytes."""

import csv
import gzip
import io
import json
import os
import re

# GPUPLAN_FUZZ=30 runs thirty times as many cases, and GPUPLAN_FUZZ_SEED others.
DEPTH, SEED = int(os.environ.get("GPUPLAN_FUZZ", 1)), int(os.environ.get("GPUPLAN_FUZZ_SEED", 0))

NUMBERS = ["0", "-1", "-0", "0.5", "1e-400", "1e30", "1e308", "1e999", "1E+999999999", "9" * 19, "9" * 5000]
NUMBERS += ["NaN", "sNaN", "inf", "-Infinity", "²", "٣", "1_0", "0x10", "1,2,3", "(5)", "5%", "2147483648"]
TIMES = [
    "0001-01-01",
    "9999-12-31T23:59:59-23:59",
    "0001-01-01T00:00+23:59",
    "2026-02-30",
    "2026-03-29 02:30",
]
TIMES += ["25:61", "99999999-00:00:00", "2026-03-03T10:00+99:00", "1970-01-01", "9999-12", "9" * 12 + " d"]
TEXTS = ["", " ", "\0", "a\0b", "\n", '"', "İß\u202e😀", "x" * 300, "a " * 3000, "(" * 2000, "../..", "%s{0}"]
TEXTS += [
    "[]",
    "{}",
    '{"a": {"b": 1}}',
    '{"\\u0000": "\\ud800"}',
    "[" * 2000,
    "null",
    "n[1-99999999]",
    "=1+1",
]
TEXTS += ["gpu:h100:" + "9" * 30, "gres/gpu=" + "9" * 400, "0x H100", "99999999999x H100", "* * 31 2 *"]
CELLS = NUMBERS + TIMES + TEXTS
VALUES = [None, True, [], {}, [[]], [None], {"a": {}}, -1, 0, 0.5, 1e308, 10**400, float("nan"), "\ud800"]


def spoil_cells(content, random):
    text = content.decode("utf-8-sig", errors="replace")
    delimiter = max(",\t|;", key=text.count)
    rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) if row]
    for _ in range(random.choice([1, 1, 1, 3])):
        row = random.choice(rows[1:] or rows)
        row[random.randrange(len(row))] = random.choice(
            CELLS if random.random() < 0.85 else random.choice(rows)
        )
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows)
    return out.getvalue().encode()


def spoil_document(content, random):
    places = []

    def collect(node):
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(len(node)):
                places.append((node, key))
                collect(node[key])

    collect(document := json.loads(content))
    node, key = random.choice(places)
    if random.random() < 0.15:
        del node[key]
    else:
        node[key] = random.choice(random.choice([VALUES, CELLS]))
    return json.dumps(document).encode()


def spoil_words(content, random):
    word = random.choice(list(re.finditer(random.choice([rb"[\w.]+", rb"[\d.]+|$"]), content)))
    return content[: word.start()] + random.choice(CELLS).encode() + content[word.end() :]


def spoil_bytes(content, random):
    at, length = random.randrange(len(content)), random.choice([1, 1, 4, 64, len(content)])
    instead = random.choice([b"", random.randbytes(min(length, 64)), content[at : at + length] * 2])
    return content[:at] + instead + content[at + length :]


def spoiled(content, random):
    if content.startswith(b"\x1f\x8b") and random.random() < 0.5:
        content = gzip.decompress(content)
    if b"\0" in content or random.random() < 0.15:
        return spoil_bytes(content, random)
    try:
        json.loads(content)
    except ValueError:
        return random.choice([spoil_cells, spoil_cells, spoil_words])(content, random)
    return spoil_document(content, random)
