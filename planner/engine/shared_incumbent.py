"""Lets workers that dive in parallel continue from the best of their results."""

import threading
from typing import Any, Self, TypeVar

T = TypeVar("T")
Rank = tuple[float, ...]


class IncumbentExchange:
    """One worker's side of the exchange. All workers call `best` equally often, inside a `with` block."""

    def __init__(self, index: int, barrier: threading.Barrier, offers: list[tuple[Rank, Any]]) -> None:
        self.index, self.barrier, self.offers, self.size = index, barrier, offers, len(offers)

    @staticmethod
    def for_workers(size: int) -> list["IncumbentExchange"]:
        barrier, offers = threading.Barrier(size), list[tuple[Rank, Any]]([((), None)] * size)
        return [IncumbentExchange(index, barrier, offers) for index in range(size)]

    def best(self, rank: Rank, offer: T) -> T:
        """Wait for all workers, and return the lowest-ranked offer, which nobody may change afterwards."""
        try:
            self.offers[self.index] = rank, offer
            self.barrier.wait()
            winner: T = min(self.offers, key=lambda each: each[0])[1]
            self.barrier.wait()
        except threading.BrokenBarrierError:
            return offer
        return winner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:  # The others must not wait for a worker that has failed.
            self.barrier.abort()
