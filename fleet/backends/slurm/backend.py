"""Runs an order as a batch job."""

import re
from collections.abc import Sequence
from typing import Any

from fleet.backends.interface import (
    Capacity,
    Finding,
    Order,
    Product,
    Rejected,
    Setup,
    Unreachable,
    Worker,
    until_failure,
)
from fleet.backends.slurm import commands
from fleet.backends.slurm.diagnosis import findings
from fleet.backends.slurm.script import order_script
from fleet.backends.slurm.workers import list_workers

SUBMIT = ("sbatch", "--parsable")


class SlurmBackend:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def request(self, order: Order) -> dict[str, Any]:
        return {"command": list(SUBMIT), "script": order_script(order, self.setup)}

    def by_hand(self, order: Order) -> tuple[str, str]:
        return ".sbatch", order_script(order, self.setup)

    def launch(self, order: Order) -> Sequence[Worker]:
        script = order_script(order, self.setup)
        # Slurm takes the same name twice. It also keeps a record of a job that it has refused.
        known = list_workers(f"--name={order.key}")
        if earlier := [each for each in known if each.nodes or not each.reason.startswith("FAILED")]:
            return earlier
        answer = re.search(r"^(\d+)(;\S+)?$", commands.run(*SUBMIT, typed=script), re.MULTILINE)
        if not answer:
            raise Unreachable("sbatch did not say which job it has made.")
        return [Worker(answer[1], order.key, Capacity.PENDING, order.machines)]

    def workers(self) -> Sequence[Worker]:
        return list_workers()

    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        """The runner gets SIGTERM, and SIGKILL after KillWait. A job has no disks of its own to keep."""
        if not self.setup.owns(worker.key) or not worker.id.isdecimal():
            raise Rejected(f"Job {worker.id} does not carry this installation's mark, and is left alone.")
        # Slurm uses an id again, so it must still go with the name.
        name = f"--name={worker.key}"
        if any(each.id == worker.id and each.state != Capacity.GONE for each in list_workers(name)):
            commands.run("scancel", "--quiet", name, worker.id)

    def price(self, product: Product) -> None:
        return None

    def diagnose(self) -> Sequence[Finding]:
        return until_failure(findings(self.setup))
