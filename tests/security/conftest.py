import socket
import subprocess
from contextlib import contextmanager

import pytest
from django.core.cache import cache
from django.db import transaction

from tests.security.world import World


@pytest.fixture
def world(company, take, tmp_path, settings):
    settings.DATA_FOLDER = tmp_path
    yield World(company, take, tmp_path)
    cache.clear()  # The clock stands still, so these calls would count against later tests' tokens.


@pytest.fixture
def cut_off(db, monkeypatch):
    """No name is looked up, no connection made and no program started. Returns what was tried.

    Not even on loopback, where a made-up port may be someone's. The database is connected already.
    """
    tried = []

    def refuse(*arguments, **options):
        tried.append([each for each in arguments if isinstance(each, str | tuple | list)])
        raise ConnectionRefusedError("This test is cut off.")

    for name in ("connect", "connect_ex", "sendto", "sendmsg"):
        monkeypatch.setattr(socket.socket, name, refuse)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        monkeypatch.setattr(socket, name, refuse)
    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)
    return tried


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
