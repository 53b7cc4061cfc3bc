"""Runs an order as a batch job."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from core.slots import Instant
from fleet.backends.errors import BackendError, NeedsAdmin, Unreachable
from fleet.backends.interface import Backend, Finding, Order, Worker, WorkerState, not_ours
from fleet.backends.slurm import commands
from fleet.backends.slurm.healthcheck import findings
from fleet.backends.slurm.isolation import check_member, check_output, check_team, own_user
from fleet.backends.slurm.script import order_script
from fleet.backends.slurm.workers import ended_workers, list_workers

SUBMIT = ("sbatch", "--parsable")


class SlurmBackend(Backend):
    @cached_property
    def _own_user(self) -> str:
        return own_user()

    def request(self, order: Order) -> dict[str, Any]:
        return {"command": list(SUBMIT), "script": order_script(order, self.config)}

    def by_hand(self, order: Order) -> tuple[str, str]:
        return ".sbatch", order_script(order, self.config)

    def launch(self, order: Order) -> Sequence[Worker]:
        script = order_script(order, self.config)
        # Slurm takes the same name twice. It also keeps a record of a job that it has refused.
        known = list_workers(f"--name={order.key}")
        if earlier := [each for each in known if each.nodes or not each.reason.startswith("FAILED")]:
            return earlier
        if not order.identity:
            raise NeedsAdmin(f"The team {order.team} has no Unix user.")
        if order.team_identity:
            check_member(order.identity, order.team_identity, self._own_user, self.config)
        else:
            check_team(order.team_prefix, order.identity, self._own_user, self.config)
        check_output(order.output)
        output = commands.run(*SUBMIT, stdin=script, user=order.identity)
        answer = re.search(r"^(\d+)(;\S+)?$", output, re.MULTILINE)
        if not answer:
            raise Unreachable("sbatch did not say which job it has made.")
        if not any(each.id == answer[1] for each in list_workers(f"--name={order.key}")):
            commands.run("scancel", "--quiet", answer[1], user=order.identity)
            raise NeedsAdmin(
                f"Slurm hides the teams' jobs from {self._own_user} (PrivateData), so gpuplan cannot follow "
                "them. Make that user an operator."
            )
        if order.least_seconds:
            # sbatch would refuse a minimum above the partition's limit. Such a job fits as it is.
            with suppress(BackendError):
                minimum = f"TimeMin={math.ceil(order.least_seconds / 60)}"
                commands.run("scontrol", "update", f"JobId={answer[1]}", minimum, user=order.identity)
        return [Worker(answer[1], order.key, WorkerState.PENDING, order.machines)]

    def workers(self) -> Sequence[Worker]:
        return list_workers()

    def forgotten_workers(self, key: str, since: Instant) -> Sequence[Worker]:
        return ended_workers(key, since)

    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        """Cancel the job: SIGTERM, and SIGKILL after KillWait. It has no disks of its own to keep."""
        if not self.owns(worker.key) or not worker.id.isdecimal():
            raise not_ours(f"Job {worker.id}")
        # Slurm uses an id again, so it must still go with the name.
        name = f"--name={worker.key}"
        for job in list_workers(name):
            if job.id == worker.id and job.state != WorkerState.GONE:
                # As its owner, since the team's mapping may have changed.
                user = "" if job.user == self._own_user else job.user
                commands.run("scancel", "--quiet", name, worker.id, user=user)

    def run_checks(self) -> Iterator[Finding]:
        return findings(self.config)
