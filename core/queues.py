"""Starts a Celery task by name, because the tasks import the services that start them."""

import logging

from celery import current_app
from django.db import transaction
from kombu.exceptions import OperationalError

logger = logging.getLogger(__name__)


def enqueue_on_commit(task_name: str) -> None:
    """Start the task after the commit. A lost message only delays it until its next periodic run."""

    def send() -> None:
        try:
            current_app.send_task(task_name, expires=30, retry=False, ignore_result=True)
        except (OSError, OperationalError) as error:
            logger.warning("Could not reach the broker: %s", error)

    transaction.on_commit(send)
