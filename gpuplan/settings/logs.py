"""Logging, to standard error, and who may read the metrics."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured

from core.apprise_log import only_causes
from gpuplan.operations.logs import add_origin, hide_secret_path
from gpuplan.settings.base import env

METRICS_TOKEN = env.str("GPUPLAN_METRICS_TOKEN", default="")

_FORMATTERS = {
    "plain": {"format": "{asctime} {levelname} {name}: {message}", "style": "{"},
    "json": {
        "()": "pythonjsonlogger.json.JsonFormatter",
        "fmt": ["levelname", "name", "process", "message"],
        "rename_fields": {"levelname": "level", "name": "logger", "exc_info": "traceback"},
        "timestamp": "time",
    },
}
LOG_FORMAT = env.str("GPUPLAN_LOG_FORMAT", default="").lower() or "plain"
LOG_LEVEL = env.str("GPUPLAN_LOG_LEVEL", default="").upper() or "WARNING"
if LOG_FORMAT not in _FORMATTERS:
    raise ImproperlyConfigured(f"GPUPLAN_LOG_FORMAT is “{LOG_FORMAT}”; it can be plain or json.")
if LOG_LEVEL not in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
    raise ImproperlyConfigured(
        f"GPUPLAN_LOG_LEVEL is “{LOG_LEVEL}”; it can be DEBUG, INFO, WARNING or ERROR."
    )

# Below WARNING they report every tick, or the addresses, headers and bodies of calls, with their secrets.
_TALKATIVE = (
    *("celery", "kombu", "numba", "httpx", "httpcore", "oauthlib", "requests_oauthlib"),
    *("botocore", "aiobotocore", "s3fs", "kubernetes"),
)
LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"chosen": _FORMATTERS[LOG_FORMAT]},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "chosen", "filters": [add_origin]},
        "nowhere": {"class": "logging.NullHandler"},
    },
    "root": {"handlers": ["stderr"], "level": LOG_LEVEL},
    "loggers": {
        "django": {"handlers": []},
        "django.request": {"level": "ERROR", "filters": [hide_secret_path]},
        "django.security.csrf": {"filters": [hide_secret_path]},
        "gunicorn.error": {"handlers": [], "level": "WARNING", "propagate": True},
        "gunicorn.access": {"handlers": [], "propagate": False},
        **{name: {"level": "WARNING"} for name in _TALKATIVE},
        # Even their warnings quote channels' addresses. gpuplan logs a failed call itself.
        "urllib3": {"level": "CRITICAL"},
        "apprise": {"level": "DEBUG", "filters": [only_causes], "handlers": ["nowhere"], "propagate": False},
    },
}
