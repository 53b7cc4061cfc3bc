"""Refuses a broker that gpuplan cannot work with, at start and not at the first lost message."""

import re
from importlib.util import find_spec
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

REDIS_SCHEMES = ("redis", "rediss", "redis+socket")


def check_broker_url(url: str) -> None:
    """No message quotes the address, which may hold a password."""
    if url.startswith("filesystem://"):
        return
    for address in url.split(";"):  # Celery tries each in turn.
        scheme = found[1] if (found := re.match(r"([\w+]{1,30})://", address)) else ""
        if scheme not in REDIS_SCHEMES:
            cause = f"{scheme}:// is not supported. " if scheme else ""
            raise ImproperlyConfigured(
                f"CELERY_BROKER_URL: {cause}It must begin with redis://, rediss:// or redis+socket://, "
                "or be empty for the embedded broker."
            )
        if scheme != "redis+socket" and not _is_well_formed(address):
            raise ImproperlyConfigured(
                "CELERY_BROKER_URL must look like redis://:PASSWORD@HOST:6379/0, with numbers for the port "
                "and the database. Percent-encode the password."
            )
    if not find_spec("redis"):
        raise ImproperlyConfigured(
            "CELERY_BROKER_URL needs Redis's client: pip install 'gpuplan[production]'."
        )


def _is_well_formed(address: str) -> bool:
    try:
        parts = urlsplit(address)
        return parts.port != 0 and bool(re.fullmatch(r"/?\d*", parts.path))
    except ValueError:
        return False
