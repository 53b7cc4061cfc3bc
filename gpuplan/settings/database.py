"""SQLite in the data folder, or the server that DATABASE_URL names."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured

from gpuplan import home
from gpuplan.settings.base import DATA_FOLDER, env


def database_settings(url: str) -> dict[str, Any]:
    if url and not url.startswith(("postgres", "psql:", "pgsql:", "sqlite:")):
        raise ImproperlyConfigured("DATABASE_URL must begin with postgresql://, or be empty for SQLite.")
    database: dict[str, Any] = env.db_url_config(url) if url else {"ENGINE": "django.db.backends.sqlite3"}
    if database["ENGINE"].endswith("sqlite3"):
        options = {"init_command": "PRAGMA journal_mode=WAL", "transaction_mode": "IMMEDIATE", "timeout": 30}
        options["cached_statements"] = 1000  # A round of planning has more than the default of 128.
        # Connections are kept, since a new one parses the whole schema and starts with an empty cache.
        return {"NAME": DATA_FOLDER / home.DATABASE_FILE, "CONN_MAX_AGE": 600, **database, "OPTIONS": options}
    # A server that stops answering is given up within half a minute.
    timeouts = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
    database["OPTIONS"] = {**timeouts, **database.get("OPTIONS", {})}
    return {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True, **database}


DATABASES = {"default": database_settings(env.str("DATABASE_URL", default=""))}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
