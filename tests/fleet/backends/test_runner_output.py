"""What the runner does with a program's output."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from fleet.backends.runner import runner
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.backends.runner.runner import EXIT_COMPLETED, EXIT_STOPPED, PIECE, Output
from tests.fleet.backends import test_runner
from tests.fleet.backends.test_runner import WRITE, until

machines, server = test_runner.machines, test_runner.server
AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"


def posted(server):
    """The text that was posted, with each piece at its offset."""
    text = ""
    for body in (body for _, path, _, body in list(server.seen) if path == "/log/"):
        for offset, piece in json.loads(body)["pieces"]:
            assert offset <= len(text)
            text = text[:offset] + piece
    return text


def stored(machines, order):
    part = machines.store.stored_log(order, 0)
    return "".join(text for _, text in part.pieces) if part else ""


def test_output_is_posted_while_it_runs_and_still_goes_where_it_went(machines, server, capfd):
    server.answers["/log/"] = 204, ""
    python = "import os, time\nprint('out')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    order = machines.order(f'python3 -c "{python}"; printf err >&2; {WRITE}', report_url=server.url + "/")
    process = machines.start(replace(order, token="hush"))
    until(lambda: posted(server) == "out\n")
    (machines.folder / "go").touch()
    assert process.wait(30) == EXIT_COMPLETED
    assert (posted(server), stored(machines, order), machines.receipt(order).log_length) == (
        "out\nerr",
        "",
        7,
    )
    assert capfd.readouterr() == ("out\n", "errgpuplan: completed.\n")
    assert {headers["Authorization"] for _, _, headers, _ in server.seen} == {"Bearer hush"}


def test_during_an_outage_output_is_stored_and_afterwards_posted(machines, server):
    order = machines.order(f"echo before; {AWAIT_GO}; echo after; {WRITE}", report_url=server.url + "/")
    server.answers["/log/"] = 503, ""
    process = machines.start(order)
    assert machines.await_receipt(order, "log_stored") == 7 and stored(machines, order) == "before\n"
    server.seen.clear()
    server.answers["/log/"] = 204, ""
    (machines.folder / "go").touch()
    assert process.wait(30) == EXIT_COMPLETED
    assert posted(server) == "before\nafter\n"


def test_a_flood_passes_a_server_that_never_answers_and_its_ends_are_kept(machines):
    with socket.create_server(("127.0.0.1", 0)) as mute, (machines.folder / "log").open("wb") as log:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}/"
        order = machines.order(f"seq 3000000; {WRITE}", report_url=url)
        variables = {"PATH": os.defpath, "no_proxy": "127.0.0.1", **runner_variables(order)}
        words = [sys.executable, *runner_command()[1:]]
        process = subprocess.Popen(words, env=variables, stdout=log, stderr=log)
        machines.started.append(process)
        until(lambda: (receipt := machines.receipt(order)) and receipt.outcome == "completed")
    assert process.wait(30) == EXIT_COMPLETED
    whole, text = (machines.folder / "log").read_text(), stored(machines, order)
    assert whole.count("\n") == 3_000_001 and len(text) <= (runner.HEAD_PIECES + runner.TAIL_PIECES) * PIECE
    assert text.startswith("1\n2\n") and text.endswith("\n3000000\n")


def test_a_full_disk_under_its_own_output_does_not_fail_the_program(machines):
    order = machines.order(f"seq 100000 && {WRITE}")
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        variables = {"PATH": os.defpath, "GPUPLAN_INTERVAL_SECONDS": "0.05", **runner_variables(order)}
        done = subprocess.run([sys.executable, *runner_command()[1:]], env=variables, stdout=full, timeout=60)
    assert done.returncode == EXIT_COMPLETED and stored(machines, order).endswith("\n100000\n")


def test_a_daemon_that_holds_the_pipe_does_not_hold_the_runner(machines):
    order = machines.order(
        f"setsid sh -c 'touch up; {AWAIT_GO}' & until [ -e up ]; do :; done; echo x; {WRITE}"
    )
    try:
        assert (machines.run(order), stored(machines, order)) == (EXIT_COMPLETED, "x\n")
    finally:
        (machines.folder / "go").touch()


def test_the_last_words_of_a_stopped_program_are_kept(machines):
    order = machines.order("trap 'echo bye; exit' TERM; echo hello; sleep 30 & wait")
    process = machines.start(order)
    machines.await_receipt(order, "log_stored")
    process.terminate()
    assert (process.wait(30), stored(machines, order)) == (EXIT_STOPPED, "hello\nbye\n")


def test_secrets_are_redacted_line_by_line(machines):
    secrets = {"HF_TOKEN": "hub", "KEY": "key", "SHORT": "short"}
    order = machines.order(f'echo "$HF_TOKEN, $KEY, $SHORT, run-token"; {WRITE}', secrets=secrets)
    values = {"HF_TOKEN": "hf_abcdef", "KEY": "first line\nsecond line\n", "SHORT": "1"}
    assert machines.run(replace(order, token="run-token"), **values) == EXIT_COMPLETED
    assert stored(machines, order) == "[redacted], [redacted]\n[redacted]\n, 1, [redacted]\n"


@pytest.mark.parametrize(
    ("first", "shown", "second", "whole"),
    [
        (b"key: hf_ab", "key: ", b"cdef\n", "key: [redacted]\n"),
        (b"key: hf_ab", "key: ", b"out\n", "key: hf_about\n"),
        (b"caf\xc3", "caf", b"\xa9 \xff\xc3", "café \ufffd\ufffd"),
    ],
)
def test_an_unfinished_line_is_shown_without_half_a_secret_or_character(
    monkeypatch, tmp_path, first, shown, second, whole
):
    monkeypatch.setenv("GPUPLAN_INTERVAL_SECONDS", "0.01")
    output, (source, sink) = Output(["hf_abcdef"], 1), os.pipe()
    with (tmp_path / "copy").open("wb") as copy:
        reader = runner.background(lambda: output.tee(source, copy.fileno()))
        os.write(sink, first)
        assert until(lambda: output.after(0)) == [(0, shown)]
        os.write(sink, second)
        os.close(sink)
        reader.result(30)
    os.close(source)
    assert (output.after(0), (tmp_path / "copy").read_bytes()) == ([(0, whole)], first + second)
