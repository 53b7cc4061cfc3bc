"""Saying which request, task or process a log record or a query came from."""

import logging
import os
from contextvars import ContextVar

from celery import current_task

request_id = ContextVar("request_id", default="")


def add_origin(record: logging.LogRecord) -> bool:
    # Django reports a failed response after the middleware has returned, but passes the request.
    request = vars(record).pop("request", None)  # Its query may hold a secret.
    if known := request_id.get() or getattr(request, "id", ""):
        record.request_id = known
    if current_task:
        record.task = current_task.name
    return True


def hide_secret_path(record: logging.LogRecord) -> bool:
    """Log a failed request by its route, where its path is a credential: a feed's or a reset link's."""
    request = getattr(record, "request", None)
    match = getattr(request, "resolver_match", None)
    if request and match and match.kwargs.keys() & {"secret", "token"}:
        record.msg = record.getMessage().replace(request.path, f"/{match.route}")
        record.args = ()
    return True


def name_connections(part: str) -> None:
    """Set the name that PostgreSQL shows beside this process's queries and locks."""
    os.environ.setdefault("PGAPPNAME", f"gpuplan {part} {os.getpid()}")
