"""Where the sampled weeks are played. A new process imports this module before Django is set up."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import django

PROCESSES = 2


@contextmanager
def workers(*, is_heavy: bool) -> Iterator[Executor]:
    """A process takes seconds to start, so light work gets a thread."""
    executor: Executor = ThreadPoolExecutor(1)
    if is_heavy:  # Not forked: they would share the database connections.
        executor = ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"), _start)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _start() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    django.setup()


def _end_with_parent() -> None:
    """Also if that was killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
