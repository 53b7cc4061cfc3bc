"""Reads and writes the durable location. Jobs write there too, so nothing in it is trusted."""

import errno
import json
import os
import secrets
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import fsspec

from core.slots import FOREVER
from fleet.backends.errors import BackendError, NeedsAdmin, Rejected, Unreachable
from fleet.backends.interface import Order
from fleet.backends.locations import clean_location, is_under
from fleet.backends.runner import runner
from fleet.backends.runner.receipts import LogPart, Outcome, Receipt
from fleet.backends.runner.runner import (
    HEAD_PIECES,
    MAX_LISTED,
    PIECE,
    STOP_NAME,
    TAIL_PIECES,
    is_s3,
    log_name,
    marker_name,
    receipt_name,
)

T = TypeVar("T")

MAX_RECEIPT_BYTES = 16_384
MAX_MARKER_BYTES = 2_000_000
MAX_PIECES = HEAD_PIECES + TAIL_PIECES
MAX_LOG_BYTES = 13 * PIECE * MAX_PIECES  # JSON takes up to 12 bytes for a character.
MAX_OFFSET = 2**53
TIMEOUT_SECONDS, SLOW_SECONDS = 30.0, 2.0
FSTAB = Path("/etc/fstab")
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def _is_int_between(value: object, low: int, high: int) -> TypeGuard[int]:
    return type(value) is int and low <= value <= high


def _printable(text: str, length: int) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text[:length])


def receipt_from(data: object) -> Receipt | None:
    """Parse a receipt, or return None if it is malformed. The caller checks the rank against its run."""
    if not isinstance(data, dict):
        return None
    rank, outcome, started_at, at = map(data.get, ("rank", "outcome", "started_at", "at"))
    checkpoint_at, percent, exit_code = map(data.get, ("checkpoint_at", "percent", "exit_code"))
    message, log_stored, log_length = (
        data.get("message", ""),
        data.get("log_stored", 0),
        data.get("log_length"),
    )
    if not (
        _is_int_between(rank, 0, 100_000)
        and isinstance(outcome, str)
        and outcome in list(Outcome)
        and _is_int_between(started_at, 0, FOREVER)
        and _is_int_between(at, 0, FOREVER)
        and (checkpoint_at is None or _is_int_between(checkpoint_at, 0, FOREVER))
        and (percent is None or (type(percent) in (int, float) and 0 <= percent <= 100))
        and (exit_code is None or _is_int_between(exit_code, -255, 255))
        and isinstance(message, str)
        and _is_int_between(log_stored, 0, MAX_OFFSET)
        and (log_length is None or _is_int_between(log_length, 0, MAX_OFFSET))
    ):
        return None
    percent = None if percent is None else float(percent)
    progress = (checkpoint_at, percent, exit_code, _printable(message, 500), log_stored, log_length)
    return Receipt(rank, Outcome(outcome), started_at, at, *progress)


def log_part_from(data: object, order: Order) -> LogPart | None:
    """Parse a part of the order's log, or return None if it is malformed or another run's."""
    if not isinstance(data, dict) or data.get("key") != order.key:
        return None
    rank, session, pieces = map(data.get, ("rank", "session", "pieces"))
    if not (
        _is_int_between(rank, 0, order.runners - 1)
        and _is_int_between(session, 0, MAX_OFFSET)
        and isinstance(pieces, list)
        and len(pieces) <= MAX_PIECES
        and all(isinstance(piece, list) and len(piece) == 2 for piece in pieces)
        and all(_is_int_between(offset, 0, MAX_OFFSET) for offset, _ in pieces)
        and all(isinstance(text, str) and len(text) <= PIECE for _, text in pieces)
    ):
        return None
    return LogPart(rank, session, [(offset, text) for offset, text in pieces])


def _is_mounted(root: str) -> bool:
    """Check the root against fstab, since a mount point exists even when its share is not mounted."""
    folder = Path(root).resolve()
    rows = []
    with suppress(OSError):
        rows = [line.partition("#")[0].split() for line in FSTAB.read_text(errors="replace").splitlines()]
    points = {Path(row[1].replace("\\040", " ")) for row in rows if len(row) > 1}
    return folder.is_dir() and all(point.is_mount() for point in points if folder.is_relative_to(point))


def _map_in_threads(ask: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    if len(items) <= 2:
        return list(map(ask, items))
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(ask, items))


class Store:
    """Its calls raise only BackendError, within TIMEOUT_SECONDS. A root that was slow to fail stays down."""

    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = tuple(roots)
        self._down: dict[str, Unreachable] = {}

    def receipts(self, order: Order) -> list[Receipt]:
        def receipt(state: str, rank: int) -> Receipt | None:
            data = self._json(f"{state}/{receipt_name(rank)}", MAX_RECEIPT_BYTES)
            found = receipt_from(data)
            return found if found and found.rank == rank and data.get("key") == order.key else None

        ranks = range(order.runners)
        found = self._guarded(order.state, lambda state: _map_in_threads(partial(receipt, state), ranks))
        return list(filter(None, found))

    def stored_log(self, order: Order, rank: int) -> LogPart | None:
        """Read what a runner could not post."""
        name = log_name(rank)
        data = self._guarded(order.state, lambda state: self._json(f"{state}/{name}", MAX_LOG_BYTES))
        return log_part_from(data, order)

    def batch_log(self, order: Order, max_bytes: int) -> bytes:
        """Read the end of the file that a batch script prints to, which lies beside a shared state folder."""

        def read_end(state: str) -> bytes:
            # A link, soft or hard, could name a file that gpuplan may read and the job's team may not.
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            with suppress(FileNotFoundError), os.fdopen(os.open(f"{state}.log", flags), "rb") as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                    file.seek(max(0, status.st_size - max_bytes))
                    return file.read(max_bytes)
            return b""

        return b"" if is_s3(order.state) else self._guarded(order.state, read_end)

    def missing_output(self, order: Order) -> str:
        """Say in a sentence what the output lacks. Empty if it is complete."""

        def inspect(output: str) -> str:
            problems = (self._missing_from_rank(order, output, rank) for rank in range(order.runners))
            return next(filter(None, problems), "")

        return self._guarded(order.output, inspect)

    def marker_key(self, output: str) -> str:
        """Return the key of the run that completed there last, or an empty string."""
        key = self.read_json(output, marker_name(0)).get("key")
        return key if isinstance(key, str) else ""

    def read_json(self, folder: str, name: str) -> dict[str, Any]:
        """Read a JSON object. Anything else gives an empty one."""
        return self._guarded(folder, lambda place: self._json(f"{place}/{name}", MAX_MARKER_BYTES))

    def write_json(self, folder: str, name: str, content: object) -> None:
        """Write a file that, in a shared folder, jobs cannot read."""
        self._guarded(folder, lambda place: self._write(f"{place}/{name}", content, mode=0o640))

    def reaches(self, location: str) -> bool:
        return any(is_under(location, root) for root in self.roots)

    def ask_to_stop(self, order: Order) -> None:
        self._guarded(order.state, lambda state: self._write(f"{state}/{STOP_NAME}", {"key": order.key}))

    def check(self, root: str) -> None:
        """Raise unless gpuplan can write, read and delete there."""

        def probe(folder: str) -> None:
            content = {"check": secrets.token_hex(8)}
            path = f"{folder}/_gpuplan-check-{content['check']}"
            self._write(path, content)
            try:
                if self._json(path, 100) != content:
                    raise Unreachable(f"A file written to {folder} could not be read back.")
            finally:
                self._files(path).rm_file(path)

        self._guarded(root, probe)

    def _missing_from_rank(self, order: Order, output: str, rank: int) -> str:
        name = f"completion marker of machine {rank}" if order.runners > 1 else "completion marker"
        marker = self._json(f"{output}/{marker_name(rank)}", MAX_MARKER_BYTES)
        if not marker:
            return f"There is no {name} in {output}."
        if marker.get("key") != order.key:
            return f"The {name} in {output} is from another run."
        files = marker.get("files")
        if (
            marker.get("rank") != rank
            or not isinstance(files, dict)
            or len(files) > MAX_LISTED
            or not all(_is_int_between(size, 0, 2**63) for size in files.values())
            or any({"", ".", ".."} & set(file.split("/")) for file in files)
        ):
            return f"The {name} in {output} is damaged."
        if not files and rank == 0:  # The other machines of a gang often write nothing.
            return f"The {name} in {output} lists no output."
        sizes = _map_in_threads(self._size, [f"{output}/{file}" for file in files])
        for (file, expected), size in zip(files.items(), sizes, strict=True):
            if size is None:
                return f"{_printable(file, 200)} is missing from {output}."
            if size != expected:
                return f"{_printable(file, 200)} in {output} has {size:,} bytes, not {expected:,}."
        return ""

    def _guarded(self, location: str, step: Callable[[str], T]) -> T:
        """Run `step` on the location, once it is known to be under a root and reachable."""
        roots = [clean_location(root) for root in self.roots if is_under(location, root)]
        if not roots:
            raise Rejected(f"{_printable(location, 200)} is not under a storage root that an admin has set.")
        location = clean_location(location)
        root = max(roots, key=len)

        def guarded() -> T:
            if is_s3(location):
                # Otherwise a missing bucket would read as a missing file.
                bucket, _, prefix = location.removeprefix("s3://").partition("/")
                self._s3.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix and f"{prefix}/", MaxKeys=1)
            elif not _is_mounted(root):
                raise Unreachable(f"{root} does not exist, or is not mounted.")
            elif not self._is_inside(location):
                raise Rejected(f"{location} is a link that leads out of the storage roots.")
            return step(location)

        if root in self._down:
            raise self._down[root]
        began = time.monotonic()
        try:
            return self._with_timeout(location, guarded)
        except Unreachable as error:
            if time.monotonic() - began >= min(SLOW_SECONDS, TIMEOUT_SECONDS):
                self._down[root] = error
            raise

    def _with_timeout(self, location: str, step: Callable[[], T]) -> T:
        """Run the step on a thread, since a call to a dead NFS server never returns."""
        answer: Future[T] = runner.background(step)
        if not wait([answer], TIMEOUT_SECONDS).done:
            raise Unreachable(f"{location} did not answer within {TIMEOUT_SECONDS:g} seconds.")
        try:
            return answer.result()
        except BackendError:
            raise
        except Exception as error:  # s3fs raises errors of botocore and aiohttp, which may not be installed.
            raise Unreachable(f"{location} cannot be used: {_printable(str(error), 300)}") from error

    @cached_property
    def _s3(self) -> Any:
        try:
            limits = {"connect_timeout": 5, "read_timeout": 10, "retries": {"total_max_attempts": 1}}
            files = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=limits)
        except ImportError:
            raise NeedsAdmin("An s3:// location needs s3fs. Install gpuplan[aws].") from None
        files.retries = 2
        return files

    def _files(self, path: str) -> Any:
        return self._s3 if is_s3(path) else fsspec.filesystem("file")

    def _is_inside(self, path: str) -> bool:
        real = Path(os.path.realpath(path))
        folders = (root for root in self.roots if root.startswith("/") and is_under(root, root))
        return any(real.is_relative_to(os.path.realpath(clean_location(folder))) for folder in folders)

    def _size(self, path: str) -> int | None:
        """Return the size of a plain file inside the roots, and otherwise None."""
        try:
            if is_s3(path):
                status = self._s3.info(path)
            elif self._is_inside(path):
                status = self._files(path).info(os.path.realpath(path))
            else:
                return None
        except (FileNotFoundError, ValueError):  # The second is for a name that no file can have.
            return None
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise
        return int(status["size"]) if status["type"] == "file" else None

    def _json(self, path: str, max_bytes: int) -> dict[str, Any]:
        """Read a JSON object of at most `max_bytes`. Anything else gives an empty one."""
        if not 0 < (self._size(path) or 0) <= max_bytes:
            return {}
        with suppress(FileNotFoundError):
            if is_s3(path):
                data = self._s3.cat_file(path, start=0, end=max_bytes)
            else:
                # It may have been swapped for a pipe since we looked.
                with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    data = file.read(max_bytes) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
            with suppress(ValueError, RecursionError):
                return found if isinstance(found := json.loads(data), dict) else {}
        return {}

    def _write(self, path: str, content: object, mode: int = 0o644) -> None:
        """Write JSON with exactly `mode`, whatever the umask: a job's user is not in gpuplan's group."""
        data = json.dumps(content).encode()

        def fill(draft: Path) -> None:
            draft.write_bytes(data)
            draft.chmod(mode)

        if is_s3(path):
            self._s3.pipe_file(path, data)
        else:
            runner.replace(Path(path), fill)  # by renaming, which follows no link and opens no pipe
