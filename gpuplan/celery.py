import os
from typing import Any

from celery import Celery
from celery.signals import celeryd_after_setup

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuplan.settings")

app = Celery("gpuplan")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()  # Web threads other than the importing one send tasks too.


@celeryd_after_setup.connect
def load_kernels(**_: Any) -> None:
    """The solving worker takes no task, and so does not count as ready, until it can solve at once."""
    if "solve" in app.amqp.queues.consume_from:
        from planner.engine import warm_up

        warm_up()
