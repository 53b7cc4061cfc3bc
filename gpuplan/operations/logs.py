"""What every log record is told about the request or task that it came from."""

import logging
from contextvars import ContextVar

from celery import current_task

request_id = ContextVar("request_id", default="")


def add_origin(record: logging.LogRecord) -> bool:
    # Django reports a failed response after the middleware has returned, but passes the request.
    if known := request_id.get() or getattr(getattr(record, "request", None), "id", ""):
        record.request_id = known
    if current_task:
        record.task = current_task.name
    return True
