import atexit
import gc
import os
from typing import Any

from celery import Celery, signals

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuplan.settings")

# Every process imports this module. Imports and plans make many objects, and few cycles to collect.
gc.set_threshold(50_000, 20, 50)
atexit.register(gc.freeze)  # Collecting them all at the end would be a quarter of a short command's time.

app = Celery("gpuplan")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()  # Web threads other than the importing one send tasks too.


@signals.setup_logging.connect
def keep_logging(**_: Any) -> None:
    """With a receiver here, Celery leaves Django's logging as it is."""


@signals.celeryd_after_setup.connect
def start_worker(**_: Any) -> None:
    """The solving worker takes no task, and so does not count as ready, until it can solve at once."""
    from gpuplan.operations.heartbeat import own_heartbeat

    own_heartbeat.begin(queues := list(app.amqp.queues.consume_from))
    if "solve" in queues:
        from planner.engine import warm_up

        warm_up()
        # A pass of the collector over the libraries' objects would add 0.15 s to some plans.
        gc.freeze()
    own_heartbeat.ready()


@signals.beat_init.connect
def start_clock_heartbeat(**_: Any) -> None:
    from gpuplan.operations.heartbeat import own_heartbeat

    own_heartbeat.begin(["clock"])
    own_heartbeat.ready()


@signals.worker_shutdown.connect
def stop_heartbeat(**_: Any) -> None:
    from gpuplan.operations.heartbeat import own_heartbeat

    own_heartbeat.end()
