"""Whole installations of real processes, whose clocks all start on the same Tuesday morning."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path

import time_machine
from django.conf import settings

from benchmarks.live import wait_for
from core.services.tokens import token_create
from tests.company import Company, local
from tests.fleet.backends.fake_runpod import H100
from tests.planner.dispatch.launching import give, rent, submit

BILL_DAYS = cycle(range(1, 29))
ROOT = Path(__file__).resolve().parents[2]
LAUNCHED_JOBS = 6
RECOVERY_SECONDS = 60


def furnish(launches):
    """Runs in a process of its own. With `launches`, jobs are planned to start at RunPod at 09:15."""
    with time_machine.travel(local("09:05"), tick=False) as clock:
        company = Company(clock)
        company.rules(solve_seconds=1)
        if launches:
            (storage := settings.DATA_FOLDER / "storage").mkdir()
            give(company, rent(company, H100, "EU-RO-1", 1), storage, "runpod", volume="volume")
            for number in range(LAUNCHED_JOBS):
                submit(company, gpus=2, name=f"launched {number}")
            company.plan()
            company.add_pool(company.north, "H100", 128)
        print(token_create(company.admin, name="test"), token_create(company.planner, name="test"))


def furnished(folder, *, launches=False, **variables):
    """Its database must be migrated. Returns the users' tokens, and the variables with which to serve it."""
    variables |= {"GPUPLAN_HOME": str(folder / "home"), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    script = f"import django; django.setup(); from {__name__} import furnish; furnish({launches})"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables, cwd=ROOT)
    offset = local("09:15").timestamp() - time.time()
    (folder / "sitecustomize.py").write_text(
        f"import time, time_machine\ntime_machine.travel(time.time() + {offset}).start()\n"
        "time.time()  # It starts to tick when it is first read.\n"
    )
    tokens = dict(zip(("admin", "planner"), printed.decode().split(), strict=True))
    return tokens, variables | {"PYTHONPATH": f"{folder}:{ROOT}"}


def urgent_job(name):
    return {"name": name, "team": "language", "kind": "batch", "gpus": 1, "hours": 0.25, "urgent": True}


def bill(folder, number, lines=1200):
    """Too large to be read in the request. It comes to one euro a line."""
    day = f"2026-02-{next(BILL_DAYS):02}"  # The same amounts on the same day would look like a correction.
    rows = (f"Cloudco,{number},EUR,{day} 10:00,{day} 11:00,Disk {n},1.00\n" for n in range(lines))
    path = folder / f"{number}.csv"
    path.write_text("provider,number,currency,start,end,description,amount\n" + "".join(rows))
    return path


@dataclass
class Submitter:
    """A user who submits jobs until told to stop, and notes each answer."""

    server: object
    acknowledged: dict = field(default_factory=dict)
    refusals: list = field(default_factory=list)

    @contextmanager
    def at_work(self):
        stop = threading.Event()
        (thread := threading.Thread(target=self._submit, args=[stop])).start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def _submit(self, stop):
        for number in count():
            name = f"job {id(self)} {number}"
            try:
                self.acknowledged[self.server.api("jobs/", urgent_job(name))["id"]] = name
            except (RuntimeError, OSError) as refusal:
                self.refusals.append(str(refusal))
            if stop.wait(0.5):
                return

    def wait_for_another(self):
        so_far = len(self.acknowledged)
        wait_for(lambda: len(self.acknowledged) > so_far, "a job to be acknowledged", RECOVERY_SECONDS)


def assert_planned(server, jobs):
    """Every one of `jobs`, by id, is there and in the one current plan."""
    plan = server.settled_plan()
    placed = {int(each["job"]) for each in server.api(f"plans/{plan['id']}/plan/")["placements"]}
    stored = {job["id"]: job["name"] for job in server.api("jobs/?page_size=1000")["results"]}
    assert jobs.items() <= stored.items()
    assert jobs.keys() <= placed
    assert len(set(stored.values())) == len(stored), "a job was stored twice"
    assert [each["id"] for each in server.api("plans/?state=current")["results"]] == [plan["id"]]


def wait_for_state(server, upload, state):
    def has_ended():
        found = server.api(f"uploads/{upload['id']}/")
        return found if found["state"] not in ("reading", "applying") else None

    found = wait_for(has_ended, f"the file to be {state}", every=0.25)
    assert found["state"] == state, found["report"]["errors"]
