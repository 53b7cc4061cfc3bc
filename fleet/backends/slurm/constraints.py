"""Which nodes a job's `--constraint` allows."""

import re
from collections.abc import Collection, Iterator

TOKEN = re.compile(r"[\[\]()&|,]|[^\[\]()&|,\s]+")


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Whether a node with these features can be one of the job's. Slurm reads from left to right.

    A count, as in `ib*2`, binds only that many of the job's nodes, so any node may be among the others.
    """
    tokens = TOKEN.findall(constraint)
    if "*" in constraint or sum(token in "([" for token in tokens) > 100:
        return True
    return _group(iter(tokens), features)


def _group(tokens: Iterator[str], features: Collection[str]) -> bool:
    result, operator = True, "&"
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            operator = token
        else:
            value = _group(tokens, features) if token in ("(", "[") else token in features
            result = (result or value) if operator == "|" else (result and value)
    return result
