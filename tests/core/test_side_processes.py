import os
import subprocess
import sys

import pytest

from benchmarks.live import own_environment, wait_for
from core.side_processes import NICENESS, start_side_process

# It stands in for `python -m django`, which takes seconds to start.
SLOW_COMMAND = """
import time
from core.side_processes import end_with_worker
end_with_worker()
print("working", flush=True)
time.sleep(600)
"""
WORKER = """
import sys, time
from django.conf import settings
from core.side_processes import start_side_process
settings.configure(DATA_FOLDER=sys.argv[1])
sys.executable = sys.argv[2]
start_side_process("slow")
time.sleep(600)
"""


@pytest.fixture
def slow_python(tmp_path, settings):
    settings.DATA_FOLDER = tmp_path
    (script := tmp_path / "python").write_text(f"#!{sys.executable}\n{SLOW_COMMAND}")
    script.chmod(0o700)
    return script


def test_one_process_of_a_name_runs_at_a_time_and_at_a_low_priority(slow_python, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", str(slow_python))
    started = [first := start_side_process("slow"), start_side_process("other")]
    try:
        assert start_side_process("slow") is None
        assert os.getpriority(os.PRIO_PROCESS, first.pid) == min(19, os.nice(0) + NICENESS)
        first.kill()
        wait_for(lambda: "The process for slow stopped (exit status -9)" in caplog.text, "the warning", 60)
        started.append(start_side_process("slow"))
        assert all(started)
    finally:
        for child in filter(None, started):
            child.kill()


def test_it_ends_when_its_worker_is_killed(slow_python, tmp_path):
    command = [sys.executable, "-c", WORKER, tmp_path, slow_python]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=own_environment(tmp_path)) as worker:
        try:
            assert worker.stdout.readline() == b"working\n"
            assert start_side_process("slow") is None  # as a second worker
        finally:
            worker.kill()
        # The side process shares the pipe, which therefore ends only when both are gone.
        assert worker.communicate(timeout=60) == (b"", None)
