"""Keeps a copy of the database from acting on the machines of the original, whose id it shares."""

import hashlib
from datetime import datetime
from pathlib import Path

from django.db import connection
from django.urls import reverse

from core.locks import writing
from core.services import audit
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.models import LaunchRules

COPIED = "database is a copy"
COPIED_TEXT = (
    "This database is a copy, or has moved. It starts, stops and deletes no machine, so finished ones may "
    "still be billed. If the original is permanently shut down, press Resume launches to take its machines "
    "over."
)


def database_identity() -> str:
    """A digest of where the database is. Nothing inside it would do, since a copy has all of that."""
    name = connection.settings_dict["NAME"]
    facts: list[object] = [name]
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT system_identifier, oid FROM pg_control_system(), pg_database "
                "WHERE datname = current_database()"
            )
            # A server that was started from a snapshot differs only in its address.
            facts += [*cursor.fetchone(), connection.settings_dict["HOST"], connection.settings_dict["PORT"]]
    elif Path(name).exists():  # Otherwise it is in memory.
        facts.append(Path(name).stat().st_ino)
    return hashlib.sha256(" ".join(map(str, facts)).encode()).hexdigest()[:32]


def detect_copy(*, now: datetime, is_restored: bool = False) -> LaunchRules:
    """Returns the launch rules. A copy has `is_copy` set until someone lets it launch again.

    A database that has no identity yet counts as the original, unless it comes from a backup.
    """
    rules = LaunchRules.load()
    identity = database_identity()
    if rules.database_identity == identity:
        if not rules.is_copy:
            alarms_clear(COPIED, now=now)
        return rules
    with writing(LaunchRules, rules.pk):
        rules.refresh_from_db()
        if rules.database_identity != identity and (rules.database_identity or is_restored):
            rules.is_copy = rules.is_stopped = True
            alarms_clear(COPIED, now=now)
            alarm_raise(COPIED, COPIED_TEXT, reverse("launch-list"), now=now)
        rules.database_identity = identity
        return audit.save(rules, by=None, now=now)
