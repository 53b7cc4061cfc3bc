"""Wraps a job's command on the machine that runs it. docs/launching.md has the protocol.

It travels inside every launch request, so it stays small, and needs only Python 3.8's standard library.
"""

from __future__ import annotations

import codecs
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

EXIT_COMPLETED = 0
EXIT_FAILED = 1
EXIT_UNSAVED = 74
EXIT_STOPPED = 75  # or interrupted
STOP_NAME = "stop"
MAX_LISTED = 200  # files in a marker
PRIVATE = ("GPUPLAN_TOKEN", "GPUPLAN_RUN", "RUNPOD_API_KEY")
TICK_SECONDS = 0.05
PIECE = 65_536  # characters of the log in one request
HEAD_PIECES, TAIL_PIECES = 16, 48  # that are kept of a log, for all machines together
SHORTEST_SECRET = 4  # Redacting a shorter one would garble the log, and so give it away.
REDACTED = "[redacted]"

transfers: set[subprocess.Popen[bytes]] = set()


def receipt_name(rank: int) -> str:
    return f"receipt-{rank}.json"


def marker_name(rank: int) -> str:
    # Data loaders skip names that begin with an underscore.
    return f"_gpuplan-complete-{rank}.json"


def log_name(rank: int) -> str:
    return f"log-{rank}.json"


def log(text: str) -> None:
    with suppress(OSError):
        print("gpuplan:", text, file=sys.stderr, flush=True)


def is_s3(location: object) -> bool:
    return str(location).startswith("s3://")


def aws(*words: str, data: bytes = b"", timeout: float | None = None) -> bytes:
    if not shutil.which("aws"):
        raise OSError("An s3:// location needs the aws command, which is not installed on the machine.")
    pipe = subprocess.PIPE
    with subprocess.Popen(["aws", "s3", *words], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        transfers.add(process)
        try:
            answer, errors = process.communicate(data, timeout)
        except subprocess.TimeoutExpired:
            raise OSError("S3 did not answer.") from None
        finally:
            process.kill()
            transfers.discard(process)
    # 2 stands for skipped pipes and broken links, which `listing` leaves out as well.
    if process.returncode and not (process.returncode == 2 and b"Skipping file" in errors):
        kind = FileNotFoundError if b"(404)" in errors else OSError
        raise kind(errors.decode(errors="replace").strip()[-300:])
    return answer


def read(location: str) -> bytes | None:
    """Read a file, or return None if it is certainly absent. Any other failure raises."""
    try:
        return aws("cp", location, "-", timeout=60) if is_s3(location) else Path(location).read_bytes()
    except FileNotFoundError:
        return None


def replace(target: Path, fill: Callable[[Path], object]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(".gpuplan-" + os.urandom(8).hex())
    try:
        fill(draft)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write(location: str, content: object) -> None:
    data = json.dumps(content).encode()
    if is_s3(location):
        aws("cp", "-", location, data=data, timeout=60)
    else:
        replace(Path(location), lambda draft: draft.write_bytes(data))


def listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Return each file's size and modification time, by its relative name."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    found = {}
    for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if path.is_file() and not path.name.startswith(".gpuplan-"):
                    status = path.stat()
                    found[str(path.relative_to(folder))] = status.st_size, status.st_mtime_ns
    return found


def totals(files: dict[str, tuple[int, int]]) -> dict[str, int]:
    return {"count": len(files), "bytes": sum(size for size, _ in files.values())}


def copy(source: str | Path, target: str | Path, *, mirror: bool = False) -> None:
    """Copy a folder. A mirror skips unchanged files, and deletes those that the source lacks."""
    if is_s3(source) or is_s3(target):
        how = ["sync", "--delete"] if mirror else ["cp", "--recursive"]
        aws(*how, f"{source}/", f"{target}/", "--only-show-errors")
        return
    files, present = listing(Path(source)), listing(Path(target)) if mirror else {}
    for name in files:
        if files[name] != present.get(name):
            try:
                replace(Path(target, name), partial(shutil.copy2, Path(source, name)))
            except FileNotFoundError:  # The source of a mirror is still in use.
                if not mirror or Path(source, name).exists():
                    raise
    for name in present.keys() - files.keys():
        Path(target, name).unlink()


def retry(step: Callable[[], Any]) -> Any:
    for pause in (1, 4):
        with suppress(OSError):
            return step()
        time.sleep(interval(pause))
    return step()


def interval(seconds: float) -> float:
    return min(seconds, float(os.environ.get("GPUPLAN_INTERVAL_SECONDS") or seconds))


def background(step: Callable[[], Any]) -> Future[Any]:
    """Run the step on a daemon thread, so that a hung mount or server cannot keep the machine up."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(step())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def call(method: str, url: str, headers: dict[str, str], body: object = None, *, proxy: bool = True) -> bytes:
    # With no handler for redirects, a token goes nowhere but to its own address.
    opener, web = urllib.request.OpenerDirector(), urllib.request
    for handler in (web.ProxyHandler(None if proxy else {}), web.HTTPHandler(), web.HTTPSHandler()):
        opener.add_handler(handler)
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "gpuplan-runner", **headers}
    with opener.open(web.Request(url, data, headers, method=method), timeout=5) as answer:
        if answer.status >= 300:
            raise OSError(f"HTTP {answer.status}")
        return bytes(answer.read(65536))


def own_host() -> str:
    # A pod's name means nothing to other machines, and neither does a loopback address.
    name = socket.gethostname()
    with suppress(OSError):
        address = socket.gethostbyname(name)
        return name if address.startswith("127.") else address
    return name


class Output:
    """The beginning and the end of what the program prints, without secrets. Offsets count characters."""

    def __init__(self, secrets: list[str], machines: int) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        self.secrets = sorted((line for line in lines if len(line) >= SHORTEST_SECRET), key=len, reverse=True)
        self.head, self.tail = max(1, HEAD_PIECES // machines), max(2, TAIL_PIECES // machines)
        self.pieces: dict[int, str] = {}  # Piece i begins at i * PIECE.
        self.length = 0
        self.is_over = False
        self.lock = threading.Lock()

    def tee(self, source: int, target: int) -> None:
        """Copy a pipe to `target`, and keep its text. An unfinished line waits a little for its end."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        held, since = "", time.monotonic()
        while True:
            data, was_over = b"", self.is_over  # A daemon that the program has left may hold the pipe open.
            is_ready = select.select([source], [], [], 0.2)[0]
            if is_ready:
                data = os.read(source, PIECE)
            is_last = not data and bool(is_ready or was_over)
            since = since if held else time.monotonic()
            held += decode(data, is_last)
            for secret in self.secrets:
                held = held.replace(secret, REDACTED)
            end = len(held) if is_last else held.rfind("\n") + 1
            if not end and (len(held) > PIECE or time.monotonic() > since + interval(5)):
                end = self.safe_end(held)
            if end:
                self.add(held[:end])
                held, since = held[end:], time.monotonic()
            with suppress(OSError):  # A full disk must not end the copying, or the program would block.
                while data:
                    data = data[os.write(target, data) :]
            if is_last:
                return

    def safe_end(self, text: str) -> int:
        """Return where the text's last characters may be the beginning of a secret."""
        starts = range(max(0, len(text) - max(map(len, self.secrets), default=0)), len(text))
        return next((at for at in starts for each in self.secrets if each.startswith(text[at:])), len(text))

    def add(self, text: str) -> None:
        with self.lock:
            while text:
                index, used = divmod(self.length, PIECE)
                part, text = text[: PIECE - used], text[PIECE - used :]
                self.pieces[index] = self.pieces.get(index, "") + part
                self.length += len(part)
                if index - self.tail >= self.head:
                    self.pieces.pop(index - self.tail, None)

    def after(self, offset: int) -> list[tuple[int, str]]:
        with self.lock:
            pieces = [(index * PIECE, text) for index, text in self.pieces.items()]
        return [
            (max(at, offset), text[max(0, offset - at) :]) for at, text in pieces if at + len(text) > offset
        ]


class Run:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order, env = order, os.environ
        self.key, self.state = order["key"], order["state"]
        ranks = map(env.get, ("GPUPLAN_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"))
        self.rank = int(next(filter(None, ranks), 0))
        self.is_gang = order["machines"] > 1
        # Where checkpoints are kept: by job, so that a new job with an old one's path starts afresh.
        self.store = order["checkpoints"] and f"{order['checkpoints']}/job-{order['job_id']}/rank-{self.rank}"
        self.work = Path()
        self.receipt: dict[str, Any] = dict.fromkeys(("checkpoint_at", "percent", "exit_code"))
        self.receipt.update(key=self.key, rank=self.rank, outcome="running", message="")
        self.receipt.update(started_at=int(time.time()), at=int(time.time()))
        self.receipt["host"] = env.get("GPUPLAN_HOST") or (own_host() if self.is_gang else "localhost")
        self.ending: tuple[str, str] | None = None
        self.deadline = float("inf")
        self.over = threading.Event()
        self.writing, self.reporting, self.sending, self.storing = (threading.Lock() for _ in range(4))
        self.headers = {"Authorization": "Bearer " + env.get("GPUPLAN_TOKEN", "")}
        secrets = [env.get(name, "") for name in ("GPUPLAN_TOKEN", "RUNPOD_API_KEY", *order["secrets"])]
        self.output = Output(secrets, order["machines"])
        # After a restart the offsets begin anew, in a later session.
        self.log_source = {"key": self.key, "rank": self.rank, "session": time.time_ns() // 10**6}
        self.sent = self.stored = 0
        self.is_cut_off = not order["report_url"]

    def stop(self, outcome: str, message: str) -> None:
        if not self.ending:
            self.deadline = min(self.deadline, time.monotonic() + self.order["grace_seconds"])
            self.ending = outcome, message

    def is_ending(self) -> bool:
        if self.order["stop_at"] is not None and time.time() >= self.order["stop_at"]:
            self.stop("stopped", "It reached its time limit.")
        if (deadline := self.order["deadline"]) is not None and time.time() >= deadline:
            self.stop("stopped", "It reached its deadline.")
        return self.ending is not None

    def every(self, seconds: float, step: Callable[[], None], *, now: bool = True) -> None:
        def repeat() -> None:
            pause = 0 if now else interval(seconds)
            while not self.over.wait(pause):
                with suppress(Exception):
                    step()
                pause = interval(seconds)

        background(repeat)

    def receipt_of(self, rank: int) -> dict[str, Any] | None:
        found = json.loads(read(f"{self.state}/{receipt_name(rank)}") or "{}")
        return found if found.get("key") == self.key else None

    def record(self) -> None:
        with self.writing:  # An older receipt must not land after the final one.
            write(f"{self.state}/{receipt_name(self.rank)}", {**self.receipt, "at": int(time.time())})

    def report(self) -> None:
        if self.order["report_url"]:
            with self.reporting:
                receipt = {**self.receipt, "at": int(time.time())}
                answer = json.loads(call("POST", self.order["report_url"], self.headers, receipt))
                self.order["deadline"] = answer.get("deadline", self.order["deadline"])
            if answer["stop"] is True:
                self.stop("stopped", "It was asked to stop.")

    def send_log(self, most: int | None = 4) -> None:
        """Post what gpuplan has not confirmed. It ignores what it has already."""
        with self.sending:
            for offset, text in self.output.after(self.sent)[:most] if self.order["report_url"] else ():
                body = {**self.log_source, "pieces": [(offset, text)]}
                try:
                    call("POST", self.order["report_url"] + "log/", self.headers, body)
                except Exception:
                    self.is_cut_off = True
                    return
                self.sent, self.is_cut_off = offset + len(text), False

    def store_log(self, *, is_last: bool = False) -> None:
        """Leave what could not be posted in the durable location, where gpuplan fetches it."""
        with self.storing:
            length = self.output.length
            if (self.is_cut_off or is_last) and length > max(self.sent, self.stored):
                pieces = self.output.after(self.sent)
                write(f"{self.state}/{log_name(self.rank)}", {**self.log_source, "pieces": pieces})
                self.stored = self.receipt["log_stored"] = length

    def finish_log(self, readers: list[Future[Any]]) -> None:
        """Deliver the rest before the final receipt, after which the machine may be released."""

        def within(seconds: float) -> float:
            return min(seconds, max(0.5, self.deadline - time.monotonic()))

        self.output.is_over = True
        wait(readers, within(10))
        self.receipt["log_length"] = self.output.length
        if self.output.length > self.sent:
            wait([background(lambda: self.send_log(None))], within(3))
            wait([background(lambda: retry(lambda: self.store_log(is_last=True)))], within(20))

    def read_stop(self) -> None:
        # Another job may have made its own state folder a link to this one.
        if self.key.encode() in (read(f"{self.state}/{STOP_NAME}") or b""):
            self.stop("stopped", "It was asked to stop.")

    def read_progress(self) -> None:
        with suppress(OSError, ValueError), (self.work / "progress").open() as file:
            if 0 <= (percent := float(file.read(100))) <= 100:
                self.receipt["percent"] = percent

    def read_notice(self) -> None:
        # A new token each time, so none expires. No notice is a 404, which raises.
        url, header = self.order["metadata_url"].rstrip("/") + "/latest", "X-aws-ec2-metadata-token"
        token = call("PUT", url + "/api/token", {header + "-ttl-seconds": "60"}, proxy=False).decode()
        notice = call("GET", url + "/meta-data/spot/instance-action", {header: token}, proxy=False)
        if json.loads(notice)["action"]:
            self.stop("interrupted", "EC2 gave notice that it takes the spot machine back.")

    def prepare(self) -> dict[str, str]:
        """Fetches what the program needs, waits for the gang, and returns the program's variables."""
        order, work = self.order, self.work
        shutil.rmtree(work)
        work.mkdir(mode=0o700)
        for name in ("input", "output", "checkpoints"):
            (work / name).mkdir()
        source = order["input"]
        if is_s3(source):
            retry(lambda: copy(order["input"], work / "input"))
            if not listing(work / "input"):
                raise OSError(f"There are no files under {source}.")
        elif source and not Path(source).exists():
            raise OSError(f"The input {source} does not exist on the machine.")
        if self.store:
            retry(self.restore)
        hosts = {self.rank: self.receipt["host"]}
        for rank in range(order["machines"]):
            while rank not in hosts and not self.ending:
                if not (peer := retry(partial(self.receipt_of, rank))):
                    time.sleep(interval(2))
                elif peer["outcome"] in ("running", "completed"):
                    hosts[rank] = peer["host"]
                else:
                    self.stop("interrupted", f"Machine {rank} ended before this one started.")
        retry(self.read_stop)
        paths = {name.upper(): work / name for name in ("output", "checkpoints", "progress", "save")}
        more = {"JOB": order["job_id"], "RANK": self.rank, "MACHINES": order["machines"]}
        more.update(LEADER=hosts.get(0), INPUT=source if source and not is_s3(source) else work / "input")
        inherited = {name: value for name, value in os.environ.items() if name not in PRIVATE}
        ours = {"GPUPLAN_" + name: str(value) for name, value in {**paths, **more}.items()}
        # Python would hold its output back until it has 8 KB.
        return {"PYTHONUNBUFFERED": "1", **inherited, **order["environment"], **ours}

    def restore(self) -> None:
        if found := read(f"{self.store}/latest.json"):
            latest, folder = json.loads(found), self.work / "checkpoints"
            copy(f"{self.store}/saved/" + latest["name"], folder)
            if totals(listing(folder)) != latest["totals"]:
                raise OSError(f"The last checkpoint in {self.store} is damaged.")
            copy(f"{self.store}/output", self.work / "output")
            log("Resuming from the last checkpoint.")

    def save(self) -> None:
        """Copy a checkpoint into a folder of its own. It counts only once latest.json names it."""
        folder, saved = self.work / "checkpoints", f"{self.store}/saved"
        name, at, files = f"{self.key}-{time.time_ns()}", int(time.time()), listing(folder)
        try:
            copy(folder, f"{saved}/{name}")
            if listing(folder) != files:
                raise OSError("The program changed it while it was copied.")
            # The program will not write again what it wrote before this checkpoint.
            copy(self.work / "output", f"{self.store}/output", mirror=True)
            if self.over.is_set():
                raise OSError("Time ran out.")
        except OSError:
            with suppress(OSError):
                if is_s3(saved):
                    aws("rm", "--recursive", f"{saved}/{name}/")
                else:
                    shutil.rmtree(Path(saved, name))
            raise
        write(f"{self.store}/latest.json", {"name": name, "at": at, "totals": totals(files)})
        self.receipt.update(checkpoint_at=at)
        with suppress(OSError):
            if is_s3(saved):
                aws("rm", "--recursive", saved + "/", "--exclude", name + "/*", "--only-show-errors")
            else:
                for old in Path(saved).iterdir():
                    if old.name != name:
                        shutil.rmtree(old)

    def start(self, variables: dict[str, str]) -> tuple[subprocess.Popen[bytes], list[Future[Any]]]:
        """Start the program, and the threads that read its output."""
        command = self.order["command"]
        program = subprocess.Popen(
            ["/bin/sh", "-c", command] if isinstance(command, str) else command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # Where both go to one file, one pipe keeps their order.
            stderr=subprocess.STDOUT if os.path.sameopenfile(1, 2) else subprocess.PIPE,
            start_new_session=True,
            # Slurm may send its warning to every process of a step, and by default it kills.
            preexec_fn=partial(signal.signal, signal.SIGUSR1, signal.SIG_IGN),
        )
        self.every(max(2, self.order["machines"] / 4), self.send_log)
        self.every(15, self.store_log)
        pipes = enumerate(filter(None, (program.stdout, program.stderr)), 1)
        return program, [
            background(partial(self.output.tee, pipe.fileno(), target)) for target, pipe in pipes
        ]

    def supervise(self, program: subprocess.Popen[bytes]) -> None:
        """Asks for checkpoints until the program has ended, or is to be ended."""
        request, grace = self.work / "save", self.order["grace_seconds"]
        due = time.monotonic() + self.order["checkpoint_seconds"]
        saving: Future[Any] | None = None
        is_asked = is_last = False
        while time.monotonic() < self.deadline - min(5, grace / 10):  # The rest is for SIGTERM.
            has_exited, is_ending = program.poll() is not None, self.is_ending()
            if has_exited:
                self.deadline = min(self.deadline, time.monotonic() + grace)
            if saving:
                if saving.done():
                    error = saving.exception()
                    self.receipt["message"] = f"A checkpoint was not saved: {error}" if error else ""
                    saving, due = None, time.monotonic() + self.order["checkpoint_seconds"]
            elif is_asked and not request.exists():
                saving, is_asked, is_last = background(self.save), False, is_ending
            elif has_exited or is_last or (is_ending and not self.store):
                return
            elif self.store and not is_asked and (is_ending or time.monotonic() >= due):
                request.touch()
                is_asked = True
            time.sleep(TICK_SECONDS)
        self.receipt["message"] = "Its last checkpoint did not finish in time." if self.store else ""

    def end(self, program: subprocess.Popen[bytes]) -> None:
        """Ends the whole group: a shell dies at once, while its children may still be tidying up."""
        deadline = min(self.deadline, time.monotonic() + 10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(program.pid, signal.SIGTERM)
            while time.monotonic() < deadline:
                if program.poll() is not None:
                    with suppress(ChildProcessError):  # As a container's first process, we inherit orphans.
                        os.waitpid(-program.pid, os.WNOHANG)
                os.killpg(program.pid, 0)
                time.sleep(TICK_SECONDS)
            os.killpg(program.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.receipt["exit_code"] = program.wait(1)

    def deliver(self) -> tuple[str, str]:
        folder, target = self.work / "output", self.order["output"]
        try:
            for rank in range(self.order["machines"]):
                (folder / marker_name(rank)).unlink(missing_ok=True)
            files = listing(folder)
            if not files and self.rank == 0:
                return "failed", "The program exited with 0, but wrote no output to $GPUPLAN_OUTPUT."
            retry(lambda: copy(folder, target))
            largest = sorted(files, key=lambda name: (-files[name][0], name))[:MAX_LISTED]
            marker = {"key": self.key, "rank": self.rank, "files": {name: files[name][0] for name in largest}}
            retry(lambda: write(f"{target}/{marker_name(self.rank)}", {**marker, **totals(files)}))
        except OSError as error:
            return "unsaved", f"The output is only in {folder} on the machine: {error}"
        self.receipt["percent"] = 100.0
        return "completed", ""

    def execute(self) -> tuple[str, str]:
        retry(self.record)  # before the command, so that a restart knows of it
        self.every(15, self.record, now=False)
        self.every(15, self.report)
        self.every(5 if is_s3(self.state) else 1, self.read_stop, now=False)
        self.every(1, self.read_progress)
        if self.order["metadata_url"]:
            self.every(5, self.read_notice)
        ready = background(self.prepare)
        while not self.is_ending() and not ready.done():
            time.sleep(TICK_SECONDS)
        if not self.ending:
            program, readers = self.start(ready.result())
            try:
                self.supervise(program)
            finally:
                self.end(program)
                self.finish_log(readers)
            # Slurm and a shutdown signal every process, and the program's exit may come before our signal.
            time.sleep(interval(1))
            self.read_progress()
        if self.ending:  # Whatever the exit code: many programs answer SIGTERM with 0.
            return self.ending[0], " ".join((self.ending[1], self.receipt["message"])).strip()
        if (code := program.returncode) < 0:
            return "failed", f"Signal {-code} ended the program."
        if code:
            return "failed", f"The program exited with {code}."
        return self.deliver()

    def conclude(self) -> str:
        """Run the command unless this order has run already, and write the final receipt."""
        may_record = False
        try:
            earlier = retry(lambda: self.receipt_of(self.rank))
            self.receipt.update(earlier or {})
            before = self.receipt["outcome"]
            if before not in ("running", "unsaved"):
                return str(before)
            may_record = True
            name = f"gpuplan-{self.key}-{self.rank}"
            base = os.environ.get("GPUPLAN_WORK")
            self.work = Path(base, name).absolute() if base else Path(tempfile.mkdtemp(prefix=name))
            self.work.mkdir(parents=True, exist_ok=True)
            if before == "unsaved":
                outcome, message = self.deliver() if listing(self.work) else (before, self.receipt["message"])
            elif earlier and (self.is_gang or not self.store):
                outcome, message = "interrupted", "The machine restarted in mid-run."
            else:
                outcome, message = self.execute()
        except Exception as error:
            outcome, message = "failed", str(error) or repr(error)
        self.over.set()
        for process in list(transfers):
            process.kill()
        self.receipt.update(outcome=outcome, message=message[:500])
        if may_record:  # A receipt that could not be read may be a final one.
            wait([background(lambda: retry(self.record))], 90)
        return outcome


def main() -> int:
    env = os.environ
    run = Run(json.loads(env["GPUPLAN_RUN"]))
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, lambda got, _: run.stop("interrupted", f"It got {signal.Signals(got).name}."))
    outcome = run.conclude()
    log(" ".join((outcome + ".", run.receipt["message"])).strip())
    wait([background(run.report)], 10)
    if run.work.is_absolute() and outcome != "unsaved" and not run.order["keep_disks"]:
        shutil.rmtree(run.work, ignore_errors=True)
    url, pod, key = map(env.get, ("GPUPLAN_RUNPOD_URL", "RUNPOD_POD_ID", "RUNPOD_API_KEY"))
    if url and pod and key:
        # Stopping ends the charge for GPUs even if gpuplan is down. Deleting could lose unsaved output.
        action, headers = url.rstrip("/") + f"/pods/{pod}/action", {"Authorization": "Bearer " + key}
        wait([background(lambda: retry(lambda: call("POST", action, headers, {"action": "stop"})))], 30)
    codes = {"completed": EXIT_COMPLETED, "unsaved": EXIT_UNSAVED, "failed": EXIT_FAILED}
    return codes.get(outcome, EXIT_STOPPED)


if __name__ == "__main__":
    sys.exit(main())
