"""A back end that takes no time to start, stop or release a machine, as a replay assumes."""

from dataclasses import dataclass, field
from pathlib import Path

from django.utils import timezone

from fleet.backends.interface import WorkerState
from fleet.backends.runner.runner import STOP_NAME
from planner.dispatch.reconciler import reconcile
from planner.models import Launch, Run
from planner.states import OPEN_RUN_STATES
from tests.planner.dispatch.cloud import Cloud, leave_output, now


@dataclass
class InstantCloud(Cloud):
    own_gpus: int = 0
    resume_seconds: int = 0
    seconds_left: dict = field(default_factory=dict)  # by job id, as of its last checkpoint
    ends: dict = field(default_factory=dict)  # by the key of an order that is at work
    resumed: set = field(default_factory=set)

    def settle(self):
        """Runs the dispatcher until it has nothing more to do in this second."""
        self.live_on()
        due = Run.objects.filter(state__in=OPEN_RUN_STATES, starts_at__lte=timezone.now())
        is_busy = due.exclude(state="running", completes=True).exists() or self._has_ended()
        while is_busy:
            before = self._states()
            reconcile(timezone.now)
            self.live_on()
            is_busy = self._states() != before

    def release(self, worker, *, keep_disks):
        machine = next(each for each in self.machines if each.id == worker.id)
        machine.state, machine.let_go = WorkerState.GONE, machine.let_go or now()

    def live_on(self):
        for order in {each.order.key: each.order for each in self.billed()}.values():
            machines = [each for each in self.billed() if each.order.key == order.key]
            if not machines[0].outcome:
                self._start(order, machines)
            elif order.key in self.ends:
                self._go_on(order, machines)

    def _start(self, order, machines):
        """On own GPUs it waits for room, as in a scheduler's queue."""
        own = (each for each in self.billed() if each.order.product.purchase == "own")
        wanted = sum(each.order.product.gpus for each in own if each.outcome or each in machines)
        for machine in machines:
            machine.state = WorkerState.PENDING
        if order.product.purchase != "own" or wanted <= self.own_gpus:
            restart = self.resume_seconds * (order.job_id in self.resumed)
            self.ends[order.key] = now() + restart + self.seconds_left[order.job_id]
            for machine in machines:
                machine.state = WorkerState.RUNNING
                self._say(machine, "running", started_at=now())

    def _go_on(self, order, machines):
        if (left := self.ends[order.key] - now()) <= 0:
            leave_output(order)
        elif Path(order.state, STOP_NAME).exists():
            self.seconds_left[order.job_id] = min(left, self.seconds_left[order.job_id])
            self.resumed.add(order.job_id)
            for machine in machines:
                self._say(machine, "stopped", checkpoint_at=now())
        else:
            return
        del self.ends[order.key]

    def _has_ended(self):
        return any(each.order.key not in self.ends for each in self.billed())

    def _states(self):
        return list(Launch.objects.values_list("state", "ending", "closed_at")), len(self.billed())
