"""The server's address and the token: from the environment, or as `gpuplan login` stored them."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuplan.client.errors import Failure


class Credentials(NamedTuple):
    url: str
    token: str


def login_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gpuplan" / "login.json"


def clean_url(text: str) -> str:
    fault = Failure(f"The address must look like https://gpuplan.example.com, and is {text[:100]!r}.")
    try:
        parts = urlsplit(text.strip())
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise fault from None
    if parts.username is not None:
        raise Failure("The address cannot hold a user name or a password.")
    if not is_whole or parts.query or parts.fragment or not re.fullmatch(r"[!-~]+", text.strip()):
        raise fault
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/api/v1')}"


def clean_token(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise Failure("That is not a token. Create one on your account page.")
    return text.strip()


def current() -> Credentials:
    url, token = os.environ.get("GPUPLAN_URL"), os.environ.get("GPUPLAN_TOKEN")
    if url and token:
        return Credentials(clean_url(url), clean_token(token))
    stored = _stored()
    if stored is None:
        raise Failure("Run gpuplan login ADDRESS, or set GPUPLAN_URL and GPUPLAN_TOKEN.")
    if url and clean_url(url) != stored.url:
        raise Failure(
            f"The stored token is for {stored.url}, and GPUPLAN_URL is {clean_url(url)}. "
            "Set GPUPLAN_TOKEN too, or run gpuplan login."
        )
    return Credentials(stored.url, clean_token(token or stored.token))


def store(credentials: Credentials) -> Path:
    path = login_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A new file, since the old one may be open to others.
    draft = path.with_name(f".login-{os.urandom(8).hex()}")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump(credentials._asdict(), file)
    return draft.replace(path)


def _stored() -> Credentials | None:
    try:
        found = json.loads(login_file().read_bytes())
        return Credentials(clean_url(str(found["url"])), str(found["token"]))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise Failure(f"{login_file()} is damaged. Run gpuplan login again.") from None
