"""Lets a burst of submissions share one reading of the fleet, which is a third of the cost of each."""

from datetime import datetime, timedelta

from core.models import ChangeRecord
from core.prepared import prepared
from fleet.dominated_pools import PoolFilter
from fleet.snapshot import Fleet

MAX_AGE = timedelta(seconds=1)


class RecentFleets:
    def __init__(self) -> None:
        # When they were read, and the last entry that the audit log had then.
        self._kept: tuple[datetime, int, dict[PoolFilter, Fleet]] | None = None

    def at(self, now: datetime) -> dict[PoolFilter, Fleet]:
        """The fleets read in the last second, to use and add to. A logged change discards them at once."""
        if self._kept:
            since, last_entry, fleets = self._kept
            changes = prepared(ChangeRecord).filter(pk__gt=last_entry).exclude(object_type="job")
            if since < now < since + MAX_AGE and not changes.exists():
                return fleets
        fleets = {}
        self._kept = (now, prepared(ChangeRecord).values_list("pk", flat=True).first() or 0, fleets)
        return fleets
