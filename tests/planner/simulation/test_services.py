"""Queueing and answering a simulation, whatever its kind."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError, connection
from django.utils import timezone

from core.errors import Conflict
from core.leases import LEASE
from planner import tasks
from planner.models import Replay
from planner.simulation import services
from planner.simulation.services import MAX_WAITING, simulate_next, simulation_ask, simulation_delete
from tests.company import fresh


def ask(log=None):
    return simulation_ask(Replay(question={}, asked_at=timezone.now()), log)


def answer_with(answer):
    return simulate_next(Replay.objects.all(), timezone.now, answer)


def test_the_worker_starts_a_process_only_for_a_replay_that_nobody_plays(db, clock, monkeypatch):
    def starts():
        started = []
        monkeypatch.setattr(tasks, "start_side_process", lambda *arguments: started.append(arguments))
        tasks.start_simulations()
        return started

    assert starts() == []
    asked = ask()
    assert starts() == [("replays", "run_simulations", "replays")]
    assert fresh(asked).state == "queued"
    Replay.objects.update(state="running", heartbeat_at=timezone.now())
    assert starts() == []
    clock.shift(2 * LEASE)
    assert len(starts()) == 1
    Replay.objects.update(state="done")
    assert starts() == []


@pytest.mark.parametrize("share", [0, 0.5])
def test_deleting_a_simulation_stops_it(db, share):
    went_on = []

    def answer(asked, now, on_progress):
        simulation_delete(fresh(asked), by=None)
        on_progress(share)
        went_on.append(asked)

    ask()
    assert answer_with(answer)
    assert not went_on and not Replay.objects.exists()


def test_a_locked_database_loses_neither_the_work_nor_its_answer(db, monkeypatch):
    refused = []

    def lock_out(execute, sql, *arguments):
        if sql.startswith("UPDATE") and "percent_done" in sql and len(refused) < 3:
            refused.append(sql)
            raise OperationalError("database is locked")
        return execute(sql, *arguments)

    def answer(asked, now, on_progress):
        on_progress(0.5)
        return {"cost": 7}

    asked = ask()
    monkeypatch.setattr(services, "STORE_PAUSE_SECONDS", 0)
    # A worker has no transaction around its work, as this test has.
    monkeypatch.setattr(connection, "close_if_unusable_or_obsolete", lambda: connection.set_rollback(False))
    with connection.execute_wrapper(lock_out):
        answer_with(answer)
    asked = fresh(asked)
    assert (len(refused), asked.state, asked.answer, asked.attempts) == (3, "done", {"cost": 7}, 1)


def test_a_log_is_kept_until_its_last_simulation_is_deleted(db, settings, tmp_path):
    settings.DATA_FOLDER = tmp_path
    first = ask(SimpleUploadedFile("log.csv", b"submit"))
    second = ask(first)
    simulation_delete(first, by=None)
    assert second.log_path.read_bytes() == b"submit"
    simulation_delete(second, by=None)
    assert not second.log_path.exists()


def test_the_queue_has_a_limit(db):
    for _ in range(MAX_WAITING):
        ask()
    with pytest.raises(Conflict, match="10 replays are waiting"):
        ask()
