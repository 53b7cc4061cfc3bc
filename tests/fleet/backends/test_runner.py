import ast
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fleet.backends.errors import Unreachable
from fleet.backends.runner import example, runner
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.backends.runner.receipts import Outcome
from fleet.backends.runner.runner import EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED, EXIT_UNSAVED
from fleet.backends.storage import Store, receipt_from
from tests.fleet.backends.test_storage import order_in

RETRY = "gp-abcdefgh-7-retry2"
WRITE = 'echo done > "$GPUPLAN_OUTPUT/result"'
AWAIT_REQUEST = 'until [ -e "$GPUPLAN_SAVE" ]; do sleep 0.02; done'
ANSWER = 'rm "$GPUPLAN_SAVE"'
READY = 'echo 1 > "$GPUPLAN_PROGRESS"'


def until(condition):
    deadline = time.monotonic() + 40
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def items(count, seconds=0.02):
    return ["python3", example.__file__, "--items", str(count), "--seconds-each", str(seconds)]


def numbers(count):
    return "".join(f"{item}\n" for item in range(count))


class Machines:
    """Starts runners as a back end would."""

    def __init__(self, folder):
        self.folder, self.root, self.started = folder, folder / "root", []
        self.root.mkdir()
        self.store = Store([str(self.root), "s3://bucket"])

    def order(self, command, *, resumes=False, **changes):
        checkpoints = f"{self.root}/checkpoints" if resumes else ""
        return order_in(self.root, command=command, checkpoints=checkpoints, **changes)

    def retry(self, order, **changes):
        return replace(order, key=RETRY, state=order.state + "-2", **changes)

    def start(self, order, **variables):
        ours = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "GPUPLAN_INTERVAL_SECONDS": "0.05",
            "GPUPLAN_WORK": str(self.folder / "work"),
            "GPUPLAN_HOST": "127.0.0.1",
        }
        loopback = {k: v for k, v in os.environ.items() if k.startswith("AWS_") or k.lower() == "no_proxy"}
        env = loopback | ours | runner_variables(order) | variables
        self.started.append(subprocess.Popen(runner_command(), env=env, cwd=self.folder))
        return self.started[-1]

    def run(self, order, **variables):
        return self.start(order, **variables).wait(60)

    def receipt(self, order):
        return next(iter(self.store.receipts(order)), None)

    def await_receipt(self, order, field):
        return until(lambda: getattr(self.receipt(order), field, None))

    def output(self, name):
        return (self.root / "out" / name).read_text()


@pytest.fixture
def machines(tmp_path):
    machines = Machines(tmp_path)
    yield machines
    for process in machines.started:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()


@pytest.fixture
def server():
    """Answers a path from `answers`, or with 404, and keeps each request in `seen`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fake.seen.append((self.command, self.path, self.headers, body))
            status, text = fake.answers.get(self.path, (404, ""))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_PUT = do_POST = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as fake:
        fake.seen, fake.answers, fake.url = [], {}, f"http://127.0.0.1:{fake.server_port}"
        threading.Thread(target=fake.serve_forever, args=(0.01,), daemon=True).start()
        yield fake
        fake.shutdown()


def test_the_runner_fits_in_user_data_and_suits_old_pythons():
    text = runner_command()[2]
    assert len(text) < 10_240 and text.isascii()
    assert not set(text) & set("$'`\\{}\n")
    ast.parse(Path(runner.__file__).read_text(), feature_version=(3, 8))


def test_no_provider_can_expand_a_users_text():
    text = '{{ RUNPOD_SECRET_x }} $(HOME) "\\{ é\n'
    variables = runner_variables(order_in("/a", command=[text], environment={"A": text}, token="hush"))
    config = variables["GPUPLAN_RUN"]
    assert config.isascii() and not any(sign in config for sign in ("{{", "}}", "$", "\n", "hush"))
    assert json.loads(config)["command"] == [text] and json.loads(config)["environment"] == {"A": text}


def test_a_program_sees_its_folders_and_secrets_but_not_the_runners(machines):
    (machines.folder / "json.py").write_text("raise SystemExit('This hides the library.')")
    order = machines.order(
        'env > "$GPUPLAN_OUTPUT/env"', environment={"A": "$b {c}"}, input=str(machines.root)
    )
    assert machines.run(replace(order, token="hush"), SECRET="kept", RUNPOD_API_KEY="hush") == EXIT_COMPLETED
    seen = machines.output("env")
    assert {"A=$b {c}", "SECRET=kept", "GPUPLAN_JOB=7", f"GPUPLAN_INPUT={machines.root}"} <= set(
        seen.split("\n")
    )
    assert "hush" not in seen and "GPUPLAN_RUN=" not in seen
    assert machines.store.missing_output(order) == ""
    assert machines.receipt(order).outcome == Outcome.COMPLETED
    assert not list((machines.folder / "work").iterdir())


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        (f"{WRITE}; exit 75", {}, "exited with 75"),
        (f"{WRITE}; kill -9 $$", {}, "Signal 9"),
        ("true", {}, "no output"),
        (["/no/such/program"], {}, "/no/such/program"),
        (WRITE, {"input": "/no/such/input"}, "does not exist"),
    ],
)
def test_a_failure_says_why_and_leaves_no_marker(machines, command, changes, message):
    order = machines.order(command, **changes)
    (machines.root / "out").mkdir()
    (machines.root / "out/old").write_text("from another job")
    assert machines.run(order) == EXIT_FAILED
    assert message in machines.receipt(order).message
    assert "no completion marker" in machines.store.missing_output(order)


def test_a_marker_stays_small_for_a_large_output(machines):
    order = machines.order('cd "$GPUPLAN_OUTPUT"; mkdir a; cd a; touch $(seq 220); echo 1 > large')
    assert machines.run(order) == EXIT_COMPLETED
    marker = json.loads(machines.output(runner.marker_name(0)))
    assert (len(marker["files"]), marker["files"]["a/large"], marker["count"]) == (runner.MAX_LISTED, 2, 221)
    assert machines.store.missing_output(order) == ""


@pytest.mark.parametrize("cause", ["SIGTERM", "SIGUSR1", "file", "answer", "notice"])
def test_an_interrupted_job_checkpoints_and_its_retry_resumes(machines, server, capfd, cause):
    under_a_shell = shlex.join(items(50, 0.2)) + "; true"
    order = machines.order(
        under_a_shell if cause == "SIGTERM" else items(50, 0.2),
        resumes=True,
        report_url=server.url + "/report",
        metadata_url=server.url,
    )
    server.answers["/latest/api/token"] = 200, "imds"
    process = machines.start(order)
    machines.await_receipt(order, "percent")
    if cause == "file":
        machines.store.ask_to_stop(order)
    elif cause == "answer":
        server.answers["/report"] = 200, '{"stop": true}'
    elif cause == "notice":
        server.answers["/latest/meta-data/spot/instance-action"] = 200, '{"action": "terminate"}'
    else:
        process.send_signal(signal.Signals[cause])
    assert process.wait(30) == EXIT_STOPPED
    receipt = machines.receipt(order)
    assert receipt.outcome == (Outcome.STOPPED if cause in ("file", "answer") else Outcome.INTERRUPTED)
    assert receipt.checkpoint_at and machines.store.missing_output(order)
    assert {sent["X-aws-ec2-metadata-token"] for verb, _, sent, _ in server.seen if verb == "GET"} == {"imds"}

    capfd.readouterr()
    assert machines.run(machines.retry(order, command=items(50, 0), report_url="", metadata_url="")) == 0
    assert "Starting with 0 " not in capfd.readouterr().out
    assert machines.output("items.txt") == numbers(50)


def test_the_example_yields_each_item_once_however_often_its_machine_dies(machines):
    pid = machines.folder / "pid"
    order = machines.order(
        f"echo $$ > {pid}; exec {shlex.join(items(150))}", resumes=True, checkpoint_seconds=0
    )
    percent = 0
    for pause in (0, 0.03, 0.07):
        process = machines.start(order)
        until(lambda least=percent: (now := machines.receipt(order)) and (now.percent or 0) > least + 3)
        time.sleep(pause)
        process.kill()
        os.kill(int(pid.read_text()), signal.SIGKILL)
        process.wait()
        percent = machines.receipt(order).percent
    assert machines.run(replace(order, command=items(150, 0))) == EXIT_COMPLETED
    assert machines.output("items.txt") == numbers(150)


def test_only_acknowledged_checkpoints_count_and_old_ones_go(machines):
    state = '"$GPUPLAN_CHECKPOINTS/state"'
    steps = [WRITE, *(f"{AWAIT_REQUEST}; echo {n} > {state}; {ANSWER}" for n in ("one", "two"))]
    command = "; ".join([*steps, AWAIT_REQUEST, f"echo half > {state}; exit 1"])
    order = machines.order(command, resumes=True, checkpoint_seconds=0)
    saved = machines.root / "checkpoints/job-7/rank-0/saved"
    (saved / "half-uploaded").mkdir(parents=True)
    assert machines.run(order) == EXIT_FAILED
    assert len(list(saved.iterdir())) == 1

    assert machines.run(machines.retry(order, command=f'cp {state} "$GPUPLAN_OUTPUT"')) == EXIT_COMPLETED
    assert (machines.output("state"), machines.output("result")) == ("two\n", "done\n")

    next(saved.glob("*/state")).write_text("")
    damaged = replace(order, state=order.state + "-3")
    assert machines.run(damaged) == EXIT_FAILED
    assert "damaged" in machines.receipt(damaged).message


def test_a_checkpoint_that_changes_while_it_is_copied_is_dropped(machines, monkeypatch):
    monkeypatch.setenv("GPUPLAN_RANK", "0")
    run = runner.Run(json.loads(runner_variables(machines.order("", resumes=True))["GPUPLAN_RUN"]))
    run.work = machines.folder
    state = run.work / "checkpoints/state"
    state.parent.mkdir()
    state.write_text("good")
    run.save()
    monkeypatch.setattr(runner, "copy", lambda *args, **options: state.write_text("changed"))
    with pytest.raises(OSError, match="changed"):
        run.save()
    monkeypatch.undo()
    run.restore()
    assert state.read_text() == "good"


def test_exiting_with_zero_when_told_to_stop_is_not_completion(machines):
    order = machines.order(f"trap 'exit 0' TERM; {WRITE}; {READY}; sleep 30 & wait")
    process = machines.start(order)
    machines.await_receipt(order, "percent")
    process.terminate()
    assert process.wait(30) == EXIT_STOPPED
    assert (machines.receipt(order).outcome, machines.receipt(order).exit_code) == (Outcome.INTERRUPTED, 0)
    assert machines.store.missing_output(order)


def test_a_program_that_knows_no_protocol_is_left_alone(machines):
    order = machines.order(f"kill -USR1 $$; sleep 0.2; {WRITE}", resumes=True, checkpoint_seconds=0)
    assert machines.run(order) == EXIT_COMPLETED
    assert machines.receipt(order).checkpoint_at is None


def test_the_answers_to_its_reports_move_its_deadline(machines, server):
    server.answers["/report"] = 200, '{"stop": false, "deadline": 1}'
    order = machines.order("sleep 30", deadline=2**32, report_url=server.url + "/report")
    assert machines.run(order) == EXIT_STOPPED
    assert "reached its deadline" in machines.receipt(order).message


def test_a_deaf_program_is_killed_after_its_time_limit_and_grace(machines):
    stop_at = int(time.time()) + 2
    order = machines.order("trap '' TERM; sleep 30", resumes=True, stop_at=stop_at, grace_seconds=1)
    assert machines.run(order) == EXIT_STOPPED
    receipt = machines.receipt(order)
    assert (receipt.outcome, receipt.exit_code) == (Outcome.STOPPED, -signal.SIGKILL)
    assert "did not finish in time" in receipt.message and stop_at <= receipt.at <= stop_at + 5


def test_a_run_stopped_beforehand_never_starts(machines):
    order = machines.order("touch ran")
    machines.store.ask_to_stop(order)
    assert machines.run(order) == EXIT_STOPPED
    assert not (machines.folder / "ran").exists()


def test_a_stop_that_is_meant_for_another_run_is_ignored(machines):
    order = machines.order(WRITE)
    machines.store.ask_to_stop(replace(order, key="gp-abcdefgh-99-zzzzzz"))
    assert machines.run(order) == EXIT_COMPLETED


def test_a_restarted_container_reports_and_stops_its_pod_but_runs_nothing(machines, server):
    order = machines.order(f"echo ran >> runs; {WRITE}", report_url=server.url + "/report", token="hush")
    server.answers |= {"/pods/pod1/action": (200, "{}"), "/report": (302, "")}
    pod = {"GPUPLAN_RUNPOD_URL": server.url, "RUNPOD_POD_ID": "pod1", "RUNPOD_API_KEY": "own"}
    for _ in range(2):
        server.seen.clear()
        assert machines.run(order, **pod) == EXIT_COMPLETED
        report, stop = [
            (verb, sent["Authorization"], json.loads(body)) for verb, _, sent, body in server.seen[-2:]
        ]
        assert report[:2] == ("POST", "Bearer hush") and receipt_from(report[2]).outcome == Outcome.COMPLETED
        assert stop == ("POST", "Bearer own", {"action": "stop"})
        assert "/elsewhere" not in [path for _, path, _, _ in server.seen]
    assert (machines.folder / "runs").read_text() == "ran\n"


def test_a_job_without_checkpoints_does_not_start_anew_after_a_restart(machines):
    order = machines.order("echo ran >> runs; kill -9 $PPID")
    assert machines.run(order) == -signal.SIGKILL
    assert machines.run(order) == EXIT_STOPPED
    assert machines.receipt(order).outcome == Outcome.INTERRUPTED
    assert (machines.folder / "runs").read_text() == "ran\n"


def test_output_that_cannot_be_saved_is_kept_and_saved_on_a_restart(machines):
    order = machines.order(f"echo ran >> runs; {WRITE}", report_url="http://127.0.0.1:9/report")
    (machines.root / "out").write_text("in the way")
    assert machines.run(order) == EXIT_UNSAVED
    assert machines.receipt(order).outcome == Outcome.UNSAVED
    (machines.root / "out").unlink()
    assert machines.run(order) == EXIT_COMPLETED
    assert (machines.output("result"), (machines.folder / "runs").read_text()) == ("done\n", "ran\n")


def test_a_gang_starts_together_and_knows_its_leader(machines):
    order = machines.order(
        'echo "$GPUPLAN_LEADER $GPUPLAN_MACHINES" > "$GPUPLAN_OUTPUT/$GPUPLAN_RANK"', machines=3
    )
    early = [machines.start(order, SLURM_NODEID="1"), machines.start(order, JOB_COMPLETION_INDEX="2")]
    until(lambda: len(machines.store.receipts(order)) == 2)
    time.sleep(0.3)
    assert not (machines.root / "out").exists()
    assert machines.run(order, GPUPLAN_RANK="0", SLURM_NODEID="5", GPUPLAN_HOST="127.0.0.7") == EXIT_COMPLETED
    assert [process.wait(30) for process in early] == [EXIT_COMPLETED] * 2
    assert {machines.output(rank) for rank in "012"} == {"127.0.0.7 3\n"}
    assert machines.store.missing_output(order) == ""


def test_a_machine_that_waits_for_its_gang_can_be_stopped(machines):
    order = machines.order("touch ran", machines=2)
    process = machines.start(order)
    machines.await_receipt(order, "at")
    machines.store.ask_to_stop(order)
    assert process.wait(30) == EXIT_STOPPED and not (machines.folder / "ran").exists()


def test_s3_without_the_aws_command_is_reported(machines, server):
    (machines.folder / "python3").symlink_to(sys.executable)
    order = order_in("s3://bucket", report_url=server.url)
    assert machines.run(order, PATH=str(machines.folder)) == EXIT_FAILED
    assert "needs the aws command" in json.loads(server.seen[-1][3])["message"]


def test_a_job_is_interrupted_and_resumed_through_s3(machines, monkeypatch, capfd):
    import boto3
    import fsspec
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
    forget_endpoint = fsspec.get_filesystem_class("s3").clear_instance_cache
    forget_endpoint()
    store, slow = machines.store, {"GPUPLAN_INTERVAL_SECONDS": ""}  # Each call of aws takes a second.
    try:
        order = order_in("s3://bucket/a b", checkpoints="s3://bucket/saved", input="s3://bucket/in")
        with pytest.raises(Unreachable):
            store.receipts(order)
        s3 = boto3.client("s3", region_name="us-east-1")
        s3.create_bucket(Bucket="bucket")
        s3.put_object(Bucket="bucket", Key="in/given", Body=b"input")
        s3.put_object(Bucket="bucket", Key="saved/job-7/rank-0/saved/half/state", Body=b"")
        store.check("s3://bucket")
        assert store.receipts(order) == []

        command = (
            f'cp "$GPUPLAN_INPUT/given" "$GPUPLAN_OUTPUT"; kill $PPID; exec {shlex.join(items(50, 0.5))}'
        )
        first = replace(order, command=command, state=f"{machines.root}/state")
        assert machines.run(first, **slow) == EXIT_STOPPED
        assert machines.receipt(first).checkpoint_at and store.missing_output(order)
        assert s3.list_objects_v2(Bucket="bucket", Prefix="saved/job-7/rank-0/saved/")["KeyCount"] == 1

        capfd.readouterr()
        retry = machines.retry(order, command=items(50, 0), input="")
        assert machines.run(retry, **slow) == EXIT_COMPLETED
        assert "Starting with 0 " not in capfd.readouterr().out
        assert store.missing_output(retry) == "" and machines.receipt(retry).outcome == Outcome.COMPLETED
        assert s3.get_object(Bucket="bucket", Key="a b/out/items.txt")["Body"].read().decode() == numbers(50)
        s3.delete_object(Bucket="bucket", Key="a b/out/given")
        assert "given is missing" in store.missing_output(retry)
        store.ask_to_stop(retry)
        s3.head_object(Bucket="bucket", Key="a b/state-2/stop")
    finally:
        moto.stop()
        forget_endpoint()
