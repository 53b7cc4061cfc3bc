"""`gpuplan login`."""

import argparse
import getpass
import os
import sys
from urllib.parse import urlsplit

from gpuplan.client import output
from gpuplan.client.api import Api
from gpuplan.client.credentials import Credentials, clean_token, clean_url, store
from gpuplan.client.errors import Failure

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def login(given: argparse.Namespace) -> int:
    """The token is never an argument, which the shell's history and other users would see."""
    if not (address := given.address or os.environ.get("GPUPLAN_URL")):
        raise Failure("Name the server, as in gpuplan login https://gpuplan.example.com.")
    url = clean_url(address)
    if sys.stdin.isatty():
        token = getpass.getpass(f"Token (create one on your account page at {url}): ")
    else:
        token = sys.stdin.readline().strip() or os.environ.get("GPUPLAN_TOKEN", "")
    credentials = Credentials(url, clean_token(token))
    user = Api(credentials).get("me/")
    summary = f"Logged in to {url} as {user['username']}, {user['role']}."
    path = store(credentials)
    if url.startswith("http:") and urlsplit(url).hostname not in LOOPBACK:
        output.remark("This address is not https, so the token travels unencrypted.")
    if given.json:
        output.print_json(user | {"url": url, "file": str(path)})
    else:
        output.say(f"{summary} The token is kept in {path}.")
    return 0
