"""The client against a server that plays back answers: logins, retries, paging and the terminal."""

import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuplan.client import credentials
from gpuplan.client.main import run

ME = {"username": "ada", "role": "member", "teams": ["language"]}
JOB = {"id": 7, "name": "x", "submitted_by": "ada", "team": "language", "kind": "training", "gpus": 8}
JOB |= {"state": "waiting", "is_late": False, "count": 1, "gpu_choices": []}
JOB |= dict.fromkeys(["planned_pool", "planned_start", "planned_finish", "closed_at"])
READ = {"job": {"name": "x"}, "slurm_only": [], "ignored": [], "notes": [], "currency": "EUR"}
PREVIEW = {"likely": None, "cheapest": None, "earliest": None, "helps": [], "note": ""}
HANG_UP = None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        answer = self.server.answers.pop(0)
        if answer is not HANG_UP:
            status, content, headers = answer if isinstance(answer, tuple) else (200, answer, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answers, server.pauses = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        variables = {"GPUPLAN_URL": server.url, "GPUPLAN_TOKEN": "from-env", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"XDG_CONFIG_HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("time.sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def gpuplan(server, capsys):
    def gpuplan(line, *answers):
        server.answers[:] = answers
        name, *arguments = line.split()
        return run(name, arguments), *capsys.readouterr()

    return gpuplan


def page(*jobs, more=False):
    return {"results": list(jobs), "next": "http://inside.invalid/?page=2" if more else None}


def log(text, offset, **more):
    return {"text": text, "offset": offset, "is_complete": False, "note": "", "exit_code": None} | more


def test_the_command_imports_nothing_of_the_server_and_makes_no_data_folder(server, tmp_path, monkeypatch):
    server.answers.append(page(JOB))
    monkeypatch.setenv("GPUPLAN_HOME", str(tmp_path / "data"))
    command = [sys.executable, "-X", "importtime", "-m", "gpuplan", "jobs", "--all"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    heavy = {"django", "celery", "numpy", "yaml", "httpx", "requests", "rich", "sqlite3"}
    assert "gpuplan" in modules and not modules & {*heavy, "core", "fleet", "planner", "billing"}
    assert "waiting" in done.stdout and not (tmp_path / "data").exists()


def test_a_login_is_private_and_its_token_goes_only_to_its_address(server, gpuplan, monkeypatch):
    credentials.login_file().parent.mkdir()
    credentials.login_file().touch(0o644)
    monkeypatch.setattr("sys.stdin", io.StringIO("stored\n"))
    assert "as ada, member" in gpuplan(f"login {server.url}/api/v1/", ME)[1]
    assert credentials.login_file().stat().st_mode & 0o777 == 0o600
    gpuplan("jobs --all", page())
    monkeypatch.delenv("GPUPLAN_TOKEN")
    gpuplan("jobs --all", page())
    monkeypatch.setenv("GPUPLAN_URL", f"{server.url}/other")
    status, _, error = gpuplan("jobs")
    assert status == 1 and "The stored token is for" in error
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == ["Bearer stored", "Bearer from-env", "Bearer stored"]


def test_a_token_that_is_refused_is_not_stored(server, gpuplan, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("wrong\n"))
    refusal = (401, {"code": "authentication_failed", "detail": "This token is unknown or revoked."}, {})
    assert gpuplan("login", refusal) == (1, "", "gpuplan: This token is unknown or revoked.\n")
    assert not credentials.login_file().exists()


@pytest.mark.parametrize("url", ["", "example", "file:///etc", "http://a:b@127.0.0.1", "http://127.0.0.1:x"])
def test_a_missing_or_wrong_address_is_one_line(gpuplan, monkeypatch, url):
    monkeypatch.setenv("GPUPLAN_URL", url)
    status, printed, error = gpuplan("jobs --json")
    assert (status, printed, error.count("\n")) == (1, "", 1) and "a:b" not in error


@pytest.mark.parametrize("status", [302, 307, 200, 404])
def test_an_answer_that_is_not_gpuplans_ends_it_and_no_redirect_is_followed(server, gpuplan, status):
    found = gpuplan("why 7", (status, b"<html>", {"Location": f"{server.url}/elsewhere"}))
    assert (found[0], found[1], found[2].count("\n"), len(server.requests)) == (1, "", 1, 1)


def test_a_submission_is_retried_with_one_key(server, gpuplan):
    busy = (429, {"code": "throttled", "detail": "Later."}, {"Retry-After": "9"})
    running = (409, {"code": "in_progress", "detail": "Wait."}, {})
    status, printed, _ = gpuplan("submit --json -G8 -- x", READ, PREVIEW, HANG_UP, busy, running, JOB)
    keys = [request.headers["Idempotency-Key"] for request in server.requests[2:]]
    assert (status, json.loads(printed)["id"], server.pauses) == (0, 7, [0.5, 9, 2])
    assert len(keys) == 4 and len(set(keys)) == 1 and keys[0]


def test_a_job_is_submitted_although_its_preview_fails(gpuplan):
    status, printed, _ = gpuplan("submit -G8 -- x", READ, *[(500, b"", {})] * 4, JOB)
    assert status == 0 and printed.startswith("Submitted job 7") and "There is no preview" in printed


def test_a_submission_without_an_answer_names_its_key(server, gpuplan):
    status, printed, error = gpuplan("submit -G8 -- x", READ, PREVIEW, *[(503, b"", {})] * 4)
    assert (status, printed) == (1, "")
    assert error.endswith(f"--idempotency-key {server.requests[-1].headers['Idempotency-Key']}\n")


@pytest.mark.parametrize(
    ("state", "code", "wanted"),
    [("completed", 0, 0), ("failed", 3, 3), ("failed", -9, 137), ("cancelled", 0, 1)],
)
def test_waiting_outlasts_a_restart_and_exits_with_the_jobs_status(gpuplan, state, code, wanted):
    ended = JOB | {"state": state, "closed_at": "2026-03-03T10:00:00+01:00"}
    answers = [READ, PREVIEW, JOB, JOB, *[HANG_UP] * 8, ended, log("", 0, exit_code=code)]
    status, printed, _ = gpuplan("submit --wait --json -G8 -- x", *answers)
    assert (status, json.loads(printed)["state"]) == (wanted, state)


def test_lists_are_paged_and_names_cannot_control_the_terminal(server, gpuplan):
    hostile = JOB | {"id": 8, "name": "a\x1b]0;b\x07\n\x9bc\u202e"}
    _, printed, _ = gpuplan("jobs --all --project p&q", page(hostile, more=True), page(hostile, JOB))
    assert [line.split()[0] for line in printed.splitlines()] == ["ID", "7", "8"]
    assert printed.replace("\n", "").isprintable()
    assert "project=p%26q" in server.requests[1].path and "page=2" in server.requests[1].path


@pytest.mark.parametrize(("state", "has_end"), [("held", False), ("cancelled", True)])
def test_a_held_job_has_no_end(gpuplan, state, has_end):
    _, printed, _ = gpuplan("jobs --all", page(JOB | {"state": state, "closed_at": "2026-03-03T12:00:00Z"}))
    assert ("Mar" in printed) == has_end


def test_a_log_is_followed_to_its_end(server, gpuplan):
    parts = [log("", 0, note="Not yet."), log("a", 1), HANG_UP, log("b\n", 3, is_complete=True)]
    assert gpuplan("logs 7 --follow", *parts) == (0, "ab\n", "gpuplan: Not yet.\n")
    assert [request.path[-1] for request in server.requests] == ["0", "0", "1", "1"]
    assert json.loads(gpuplan("logs 7 --json", log("a", 1), log("b", 2), log("", 2))[1])["text"] == "ab"


def test_on_a_terminal_a_log_keeps_only_its_colours(gpuplan, monkeypatch):
    part = log("\x1b[31mred\x1b[2J\x1b]52;c;x\x07\r\n", 9, is_complete=True)
    assert gpuplan("logs 7", part)[1] == part["text"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert gpuplan("logs 7", part)[1] == "\x1b[31mred]52;c;x\r\n\x1b[0m"


def test_a_job_that_cannot_be_cancelled_does_not_keep_the_next_running(gpuplan):
    missing = (404, {"code": "not_found", "detail": "No Job matches."}, {})
    status, printed, error = gpuplan("cancel 6 7", missing, JOB)
    assert (status, printed) == (1, "Stopping job 7: x\n")
    assert error == "gpuplan: Job 6 was not cancelled. There is no job 6 that you may see.\n"


def test_a_wrong_argument_is_one_line(gpuplan, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpuplan("why ../users")
    assert capsys.readouterr().err.count("\n") == 1
