"""Lets workers that dive side by side go on from the best of their results."""

import threading
from typing import Any, TypeVar

T = TypeVar("T")


class Team:
    """Every member must call `best` equally often, or else `disband`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.barrier = threading.Barrier(size)
        self.offers: list[tuple[float, Any]] = [(0.0, None)] * size

    def best(self, member: int, cost: float, offer: T) -> T:
        """Wait for all members, and return the cheapest offer, which nobody may change afterwards."""
        try:
            self.offers[member] = cost, offer
            self.barrier.wait()
            winner: T = min(self.offers, key=lambda each: each[0])[1]
            self.barrier.wait()
        except threading.BrokenBarrierError:
            return offer
        return winner

    def disband(self) -> None:
        """Let the others go on alone."""
        self.barrier.abort()
