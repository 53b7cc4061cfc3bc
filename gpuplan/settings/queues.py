"""Celery: the broker, the queues and the periodic tasks."""

from gpuplan.settings.base import DATA_FOLDER, env
from gpuplan.settings.broker_url import check_broker_url

CELERY_BROKER_URL = env.str("CELERY_BROKER_URL", default="") or "filesystem://localhost"
check_broker_url(CELERY_BROKER_URL)
if CELERY_BROKER_URL.startswith("filesystem://"):
    CELERY_BROKER_TRANSPORT = "gpuplan.broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "data_folder_in": str(DATA_FOLDER / "broker" / "messages"),
        "data_folder_out": str(DATA_FOLDER / "broker" / "messages"),
        "control_folder": str(DATA_FOLDER / "broker" / "control"),
        "polling_interval": 0.1,
    }
else:
    # A page must not wait for a broker that is down, nor a worker for ever on a dead connection.
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "max_retries": 0,
        "socket_connect_timeout": 2,
        "socket_timeout": 10,
        "socket_keepalive": True,
    }
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_TASK_PUBLISH_RETRY = False  # The next tick is the retry.
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_TASK_DEFAULT_QUEUE = "short"
# Each task's queue, and the seconds between its periodic runs. Every request for work is a row, so these
# runs also make up for lost messages and killed workers.
_TASKS = {
    "planner.tasks.replan": ("solve", 2),
    "planner.tasks.follow_clock": ("short", 5),
    "planner.tasks.refresh_results": ("short", 2),
    "planner.tasks.start_jobs": ("dispatch", 1),
    "planner.tasks.dispatch": ("dispatch", 1),  # Most passes call no back end: see dispatch/pace.py.
    "planner.tasks.measure_fairness": ("long", 60),
    "planner.tasks.refresh_prices": ("long", 300),
    "planner.tasks.answer_what_ifs": ("long", 15),
    "planner.tasks.start_simulations": ("long", 5),
    "planner.tasks.poll_clusters": ("short", 30),
    "planner.tasks.advise": ("long", 10),
    "planner.tasks.poll_metrics": ("long", 60),
    "core.tasks.deliver": ("short", 15),
    "core.tasks.read_uploads": ("long", 5),
    "billing.tasks.reconcile": ("long", 15),
    "gpuplan.tasks.tidy": ("long", 600),
}
CELERY_TASK_ROUTES = {task: {"queue": queue} for task, (queue, _) in _TASKS.items()}
CELERY_BEAT_SCHEDULE = {
    task: {"task": task, "schedule": seconds, "options": {"expires": max(30, 2 * seconds)}}
    for task, (_, seconds) in _TASKS.items()
}
