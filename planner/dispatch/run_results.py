"""Reads from the runners' receipts how a run went. The state of its machines does not show that."""

from collections.abc import Sequence
from dataclasses import dataclass

from core.slots import Instant
from fleet.backends.interface import Order
from fleet.backends.runner.receipts import Outcome, Receipt
from planner.dispatch.limits import Limit
from planner.dispatch.models import TrackedWorker
from planner.dispatch.orders import is_spot
from planner.states import Ending

CLOCK_SKEW_SECONDS = 60


@dataclass(frozen=True)
class RunResults:
    order: Order
    receipts: Sequence[Receipt]

    def with_outcome(self, *outcomes: Outcome) -> list[Receipt]:
        return [receipt for receipt in self.receipts if receipt.outcome in outcomes]

    @property
    def final_ranks(self) -> set[int]:
        return {receipt.rank for receipt in self.receipts if receipt.outcome != Outcome.RUNNING}

    @property
    def checkpoint_at(self) -> Instant | None:
        return max(filter(None, (receipt.checkpoint_at for receipt in self.receipts)), default=None)

    @property
    def claims_success(self) -> bool:
        return len(self.with_outcome(Outcome.COMPLETED, Outcome.UNSAVED)) >= self.order.runners

    @property
    def is_uploading(self) -> bool:
        return any(receipt.exit_code == 0 for receipt in self.with_outcome(Outcome.RUNNING))

    @property
    def last_receipt_at(self) -> Instant:
        return max((receipt.at for receipt in self.receipts), default=0)

    @property
    def exit_code(self) -> int | None:
        """As a shell gives it. Of a gang, that of the first machine that failed, which ended the others."""
        ended = [each for each in self.receipts if each.exit_code is not None]
        ended.sort(key=lambda each: (each.exit_code == 0, each.outcome != Outcome.FAILED, each.at))
        code = ended[0].exit_code if ended else None
        if code is None or (code == 0 and len(ended) < self.order.runners):
            return None
        return code if code >= 0 else 128 - code

    def has_succeeded(self, worker: TrackedWorker) -> bool:
        """Whether the worker's rank has succeeded, which lets it end before the others."""
        ranks = {receipt.rank for receipt in self.with_outcome(Outcome.COMPLETED, Outcome.UNSAVED)}
        return worker.machines == 1 and worker.rank in ranks

    def why_it_exited(self, workers: Sequence[TrackedWorker], limit: Limit | None) -> tuple[Ending, str]:
        """The ending and its detail, for a run that ended by itself and is not complete."""
        reason = next((worker.reason for worker in workers if worker.reason), "")
        interrupted = self.with_outcome(Outcome.INTERRUPTED)
        if any(worker.was_reclaimed for worker in workers):
            return Ending.RECLAIMED if self.receipts else Ending.NO_CAPACITY, reason
        if self.order.script and self.order.script.minutes and "TimeLimit" in reason:
            return Ending.TIME_LIMIT, "Slurm ended it at its script's --time."
        if interrupted and (is_spot(self.order) or self.checkpoint_at):
            return Ending.RECLAIMED, interrupted[0].message
        if failed := self.with_outcome(Outcome.FAILED):
            first = min(failed, key=lambda receipt: receipt.at)
            return Ending.FAILED, first.message or f"Its exit code was {first.exit_code}."
        if stopped := self.with_outcome(Outcome.STOPPED):
            if limit and stopped[0].at >= limit.stop_at - CLOCK_SKEW_SECONDS:
                return limit.ending, ""
            if len(stopped) == self.order.runners:
                return Ending.PAUSED, "It stopped at the limit that it was launched with."
        presumed = "It wrote no exit status." if self.receipts else "Its runner never began."
        return Ending.LOST, reason or presumed
