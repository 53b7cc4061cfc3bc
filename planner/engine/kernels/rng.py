"""Random numbers from a state that the caller owns, so that results do not depend on threads."""

import math

import numpy as np
from numpy.typing import NDArray

from planner.engine.jit import inline
from planner.engine.problem import Ints

Rng = NDArray[np.uint64]


def new_rng(*seeds: int) -> Rng:
    sequence = np.random.SeedSequence([seed % 2**64 for seed in seeds])
    return sequence.generate_state(1, np.uint64).astype(np.uint64)


def generator(rng: Rng) -> np.random.Generator:
    """A NumPy generator that draws its seed from `rng`."""
    random = np.random.default_rng(rng)
    rng[:] = random.integers(2**63)
    return random


@inline
def uniform(rng: Rng) -> float:
    """A number strictly between 0 and 1, by SplitMix64."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = rng[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float(np.int64(bits >> np.uint64(24))) + 0.5) * 2.0**-40


@inline
def below(rng: Rng, count: int) -> int:
    """A whole number from 0 to `count` - 1."""
    return int(uniform(rng) * count)


@inline
def exponential(rng: Rng) -> float:
    """A positive number with mean 1."""
    return -math.log(uniform(rng))


@inline
def shuffle(rng: Rng, items: Ints) -> None:
    for index in range(1, len(items)):
        other = below(rng, index + 1)
        items[index], items[other] = items[other], items[index]
