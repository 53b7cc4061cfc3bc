"""A provider's runs, priced in each currency that it bills in. Their hours are matched only once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from billing.matching.types import ExpectedRun, Machine, Portion
from core.money import ZERO, to_fine


class RunsByCurrency:
    def __init__(self, priced: Mapping[str, Sequence[ExpectedRun]]) -> None:
        self.priced = {currency: {run.id: run for run in runs} for currency, runs in priced.items()}
        first: dict[int, ExpectedRun] = {}
        for runs in priced.values():
            for run in runs:
                first.setdefault(run.id, run)
        self.all = list(first.values())

    def priced_in(self, currency: str, run: ExpectedRun) -> ExpectedRun:
        """Without an exchange rate, the run keeps its hours and has no estimate."""
        known = self.priced[currency]
        if run.id not in known:
            known[run.id] = replace(
                run,
                prices=[(start, end, ZERO) for start, end, _ in run.prices],
                planned={},
                own_planned=ZERO,
                actual_gpu=ZERO,
                disk_price=ZERO,
                is_priced=False,
            )
        return known[run.id]

    def expected_as(self, run: ExpectedRun, portion: Portion) -> Decimal:
        """The portion's expected amount in the currency of `run`, which is its run."""
        if run is portion.run:
            return portion.expected
        ours, theirs = (sum((price for _, _, price in each.prices), ZERO) for each in (run, portion.run))
        if theirs:
            return to_fine(portion.expected * ours / theirs)
        return to_fine(run.actual_gpu * portion.seconds / max(1, run.gpus * (run.end - run.start)))

    def convert(self, machine: Machine) -> None:
        """Put a matched machine's runs into its own currency."""
        if len(self.priced) == 1:
            return
        machine.linked = [self.priced_in(machine.currency, run) for run in machine.linked]
        for index, portion in enumerate(machine.portions):
            run = self.priced_in(machine.currency, portion.run)
            machine.portions[index] = portion._replace(run=run, expected=self.expected_as(run, portion))
