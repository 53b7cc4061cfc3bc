"""Slurm's advance reservations, from `scontrol --oneliner show reservation`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from itertools import islice

from core.slots import DAY, HOUR, Instant, instant
from fleet.backends.cluster_state import ObservedReservation
from fleet.backends.slurm.hosts import Host
from fleet.backends.slurm.values import gpus_in, hosts_in, number_in, spread

LINE = re.compile(
    r"^ReservationName=(?P<name>.*?) StartTime=(?P<start>\d{1,12}) EndTime=(?P<end>\d{1,12})"
    r" .*?\bNodes=(?P<nodes>\S*) .*?\bFlags=(?P<flags>\S*)(?P<rest>.*?) State=(?P<state>\w+)",
    re.MULTILINE,
)
# By flag, the days of the week on which a reservation comes again. Monday is 0.
DAYS = {"DAILY": range(7), "WEEKDAY": range(5), "WEEKEND": range(5, 7)}
REPEATS = {*DAYS, "HOURLY", "WEEKLY"}
REPEATED_FOR, MOST_REPEATS = 7 * DAY, 24
MOST_CPUS_OF_A_PART = 0.75


@dataclass(frozen=True)
class Reservation:
    observed: ObservedReservation
    hosts: frozenset[str]
    marks_nodes: bool  # Its nodes show as reserved now.
    is_flexible: bool  # Its jobs may also use other nodes.
    # Of a magnetic one: the users and the accounts whose jobs get it without asking. A minus excludes one.
    attracted: tuple[frozenset[str], frozenset[str]] | None = None

    def attracts(self, user: str, account: str) -> bool:
        if not (self.attracted and any(self.attracted)):
            return False
        return all(
            name in names or (f"-{name}" not in names and all(each.startswith("-") for each in names))
            for name, names in zip((user, account), self.attracted, strict=True)
        )


def reservations_from(output: str, hosts: Mapping[str, Host]) -> list[Reservation]:
    found = []
    for line in LINE.finditer(output):
        flags = set(line["flags"].split(","))
        names = [name for name in hosts_in(line["nodes"]) if name in hosts]
        observed = ObservedReservation(
            name=line["name"],
            start=int(line["start"]),
            end=int(line["end"]),
            gpus=_gpus(line["rest"], [hosts[name] for name in names]),
            is_maintenance="MAINT" in flags,
            is_floating="TIME_FLOAT" in flags,
            repeats=min(flags & REPEATS, default=""),
        )
        marks_nodes = line["state"] == "ACTIVE" or observed.is_floating
        allowed = _names("Users", line["rest"]), _names("Accounts", line["rest"])
        attracted = allowed if "MAGNETIC" in flags else None
        found.append(Reservation(observed, frozenset(names), marks_nodes, "FLEX" in flags, attracted))
    return found


def _names(field: str, fields: str) -> frozenset[str]:
    found = re.search(rf" {field}=(\S*)", fields)
    return frozenset(found[1].split(",") if found else ()) - {"(null)", ""}


def _gpus(fields: str, hosts: list[Host]) -> dict[str, int | None]:
    """One of single cores holds only the GPUs that it names, which Slurm allows since 23.11."""
    sizes = {host.node_name(name): gpus for host in hosts for name, gpus in host.whole.items()}
    tres = re.search(r" TRES=(\S*)", fields)
    gpus, gpu_type = gpus_in(tres[1] if tres else "")
    cpus = re.search(r"\bcpu=(\d{1,9})", fields)
    # scontrol does not always list the cores. Those of a whole node may lack the few that its system keeps.
    all_cpus = sum(number_in(host.record.get("CPUs", "")) for host in hosts)
    is_of_cores = " CoreIDs=" in fields or (cpus and int(cpus[1]) <= MOST_CPUS_OF_A_PART * all_cpus)
    if not (is_of_cores or 0 < gpus < sum(sizes.values())):
        return dict.fromkeys([*sizes, *(host.name for host in hosts if host.gpus and not host.whole)])
    typed = {host.node_name(gpu_type): host.whole[gpu_type] for host in hosts if gpu_type in host.whole}
    return {name: number for name, number in spread(gpus, typed or sizes).items() if number}


def occurrences(first: ObservedReservation, zone: tzinfo, now: Instant) -> list[ObservedReservation]:
    """Slurm lists only the next time of a reservation that repeats. This adds those of the coming week."""
    starts = [first.start, *islice(_later_starts(first, zone, now + REPEATED_FOR), MOST_REPEATS)]
    return [replace(first, start=at, end=end) for at in starts if (end := at + first.end - first.start) > now]


def _later_starts(first: ObservedReservation, zone: tzinfo, until: Instant) -> Iterator[Instant]:
    if first.repeats == "HOURLY":
        yield from range(first.start + HOUR, until, HOUR)
    elif first.repeats and first.start < until:
        local = datetime.fromtimestamp(first.start, zone)
        weekdays = DAYS.get(first.repeats, [local.weekday()])
        while instant(local := local + timedelta(days=1)) < until:  # at the same time on the clock
            if local.weekday() in weekdays:
                yield instant(local)
