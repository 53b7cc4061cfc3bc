"""Starts a user's script, or a command in a working directory, as sbatch would. The runner starts this.

Like the runner, it travels inside the launch request, and needs only Python 3.8's standard library.
"""

from __future__ import annotations

import getpass
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "GPUPLAN_SCRIPT"
EXIT_CODE_NAME = "exit-code"
CANNOT_START = 127
LAST_OUTPUT_SECONDS = 1


def say(text: str) -> None:
    print("gpuplan:", text, file=sys.stderr, flush=True)


def file_name(pattern: str) -> Path:
    """Fill in one of sbatch's file name patterns, such as %x-%4j.out."""
    env = os.environ
    job = env.get("SLURM_JOB_ID", "")
    values = {"%": "%", "j": job, "J": job, "s": "batch", "n": "0", "t": "0", "u": getpass.getuser()}
    values["A"] = env.get("SLURM_ARRAY_JOB_ID", job)
    values["a"] = env.get("SLURM_ARRAY_TASK_ID", "4294967294")  # Slurm's own stand-in
    values["N"] = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    values["x"] = env.get("SLURM_JOB_NAME", "").replace("/", "_")

    def fill(match: re.Match[str]) -> str:
        value = values.get(match[2], match[0])
        return value.zfill(min(10, int(match[1] or 0))) if value.isdecimal() else value

    return Path(re.sub(r"%([0-9]*)(.)", fill, pattern))


def open_copy(pattern: str, append: bool) -> list[int]:
    """Open a file that gets a copy of the log. The job can do without it."""
    if not pattern:
        return []
    path = file_name(pattern)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return [os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC), 0o666)]
    except OSError as error:
        say(f"{path} cannot be written: {error.strerror}.")
        return []


def enter(folder: str) -> None:
    try:
        os.chdir(folder or ".")
    except OSError as error:  # Slurm goes on too. The job may have come from another machine.
        say(f"{folder} cannot be entered: {error.strerror}. The job starts in {Path.cwd()}.")
    os.environ["PWD"] = str(Path.cwd())


def copy_output(program: subprocess.Popen[bytes], targets: dict[int, list[int]]) -> None:
    """Copy from each pipe until the program has ended. What it left in the background is not waited for."""
    until = float("inf")
    while targets and time.monotonic() < until:
        if program.poll() is not None:
            until = min(until, time.monotonic() + LAST_OUTPUT_SECONDS)
        for pipe in select.select(list(targets), [], [], 0.2)[0]:
            data = os.read(pipe, 1 << 20)
            for target in targets[pipe] if data else ():
                with suppress(OSError), open(target, "wb", closefd=False) as file:
                    file.write(data)
            if not data:
                del targets[pipe]


def run(task: dict[str, Any], output: Path) -> int:
    words = task["arguments"]
    os.environ["GPUPLAN_MACHINES"] = str(task["machines"])
    if task["text"]:
        script = output.with_name("script")
        script.write_bytes(task["text"].encode())
        script.chmod(0o700)
        words = [*task["interpreter"], str(script), *words]
    if task["on_slurm"]:
        os.umask(0o027)  # Outside gpuplan's folders, the group may be one that many users share.
        enter(task["directory"])
    source = file_name(task["input"]).open("rb") if task["input"] else None
    out = open_copy(task["output"], task["append"])
    errors = open_copy(task["error"], task["append"]) if task["error"] != task["output"] else []
    pipe = subprocess.PIPE if out or errors else None
    program = subprocess.Popen(words, stdin=source, stdout=pipe, stderr=pipe if errors else subprocess.STDOUT)
    streams = ((program.stdout, [*out, 1]), (program.stderr, [*errors, 2]))
    copy_output(program, {stream.fileno(): files for stream, files in streams if stream})
    return program.wait()


def main() -> int:
    output = Path(os.environ["GPUPLAN_OUTPUT"])
    # The program gets these too, and its last words are still to be copied.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    try:
        code = run(json.loads(os.environ.pop(VARIABLE)), output)
    except OSError as error:
        say(f"The job cannot start: {error}")
        return CANNOT_START
    # Such a job keeps its results where it likes, and a run counts as complete only with some output.
    if code == 0 and not any(path.is_file() for path in output.rglob("*")):
        (output / EXIT_CODE_NAME).write_text("0\n")
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
