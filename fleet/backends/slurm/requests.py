"""What Slurm's waiting jobs ask for, and whether free GPUs would start them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from fleet.backends.cluster_state import Request
from fleet.backends.slurm.constraints import satisfies
from fleet.backends.slurm.hosts import Host, Record
from fleet.backends.slurm.reservations import Reservation
from fleet.backends.slurm.states import LACKS_NODES, NEVER_STARTS, WAITS_FOR_OTHER_THINGS, cap_of
from fleet.backends.slurm.values import gpus_in, hosts_in, mig_profile, number_in, replicas_in

TIER = 2**32  # A higher tier comes first, whatever the jobs' own priorities, which have 32 bits.
MOST_PARTS = 100_000
TRES_FIELDS = ("tres-per-node", "tres-per-task", "tres-per-job")


class Requests:
    """For one report. Thousands of jobs ask for the same nodes, and share one set of them."""

    def __init__(self, hosts: Mapping[str, Host], reservations: Sequence[Reservation]) -> None:
        self.hosts = hosts
        self.reserved = {each.observed.name: each.hosts for each in reservations if not each.is_flexible}
        self.magnetic = [each for each in reservations if each.attracted]
        self.tiers = {name: tier for host in hosts.values() for name, tier in host.partitions.items()}
        self._sets: dict[frozenset[str], frozenset[str]] = {}
        self._hosts = cache(self._find_hosts)
        self._nodes = cache(self._find_nodes)

    def of(self, record: Record, gpus: int, selector: str) -> Request:
        queue, place = record.get("Partition", ""), self._place(record)
        tier = max(self.tiers.get(name, 0) for name in queue.split(","))
        return Request(
            priority=tier * TIER + number_in(record.get("PriorityLong", "")),
            nodes=self._nodes(place, selector),
            parts=_parts(record, gpus),
            queue=queue,
            reason="" if record["Reason"] == "None" else record["Reason"],
            capped_by=cap_of(record["Reason"]),
            max_running=number_in(record.get("Throttle", "")),
            reservations=record.get("Reservation", "") or self._attracting(record),
            tres=next(((name, record[name]) for name in TRES_FIELDS if gpus_in(record[name])[0]), ("", "")),
            working_directory=record.get("WorkDir", ""),
            constraint=record.get("Feature", ""),
            options=_options(record),
        )

    def of_slices(self, record: Record, number: int, gpu_type: str) -> Request:
        """For MIG instances of that type, or without one for shards or MPS."""
        request = self.of(record, number, gpu_type)
        if not gpu_type and (each := replicas_in(record["tres-per-node"])):
            request = replace(request, parts=(each,) * min(number // each, MOST_PARTS))
        return replace(request, slices=(mig_profile(gpu_type), number))

    def is_held(self, record: Record) -> bool:
        """Whether a pending job waits for something other than GPUs."""
        reason = record["Reason"]
        if record.get("PriorityLong") == "0":  # Every hold is this, whatever reason it gives.
            return True
        if LACKS_NODES.match(reason):
            hosts = self._hosts(self._place(record))
            return number_in(record["NumNodes"]) > len(hosts) or not any(host.fault[0] for host in hosts)
        return bool(NEVER_STARTS.match(reason) or WAITS_FOR_OTHER_THINGS.match(reason))

    def _attracting(self, record: Record) -> str:
        owner = record.get("UserName", ""), record["Account"]
        return ",".join(each.observed.name for each in self.magnetic if each.attracts(*owner))

    def _place(self, record: Record) -> tuple[str, ...]:
        required = record.get("ReqNodes", "")
        if required and len(hosts_in(required)) < number_in(record["NumNodes"]):
            required = ""  # It gets other nodes too.
        return required, *(
            record.get(name, "") for name in ("ExcNodes", "Partition", "Feature", "Reservation")
        )

    def _find_hosts(self, place: tuple[str, ...]) -> list[Host]:
        required, excluded, queue, constraint, reservations = place
        names = set(hosts_in(required) if required else self.hosts) - set(hosts_in(excluded))
        if self.reserved.keys() >= (own := set(reservations.split(","))):
            names &= {name for each in own for name in self.reserved[each]}
        partitions = set(queue.split(","))
        return [
            host
            for name, host in self.hosts.items()
            if name in names
            and host.partitions
            and not (queue and partitions.isdisjoint(host.partitions))
            and satisfies(host.features, constraint)
        ]

    def _find_nodes(self, place: tuple[str, ...], selector: str) -> frozenset[str]:
        names = frozenset(
            host.node_name(gpu_type)
            for host in self._hosts(place)
            for gpu_type in (host.gpus if selector else host.whole)
            if selector.lower() in ("", gpu_type.lower())
        )
        return self._sets.setdefault(names, names)


def _options(record: Record) -> tuple[tuple[str, str], ...]:
    """Those that the job may have got on the command line, so that its saved script lacks them."""
    cpus, tasks = (number_in(record.get(name, "")) for name in ("CpusPerTask", "TasksPerNode"))
    per_gpu = record.get("PerGpu", "")  # sbatch refuses a number for each GPU beside one of these.
    memory = {"mem": record.get("MemPerNode", ""), "mem-per-cpu": record.get("MemPerCpu", "")}
    wckey = record.get("WCKey", "")
    values = {
        "cpus-per-task": str(cpus) if cpus > 1 and "Cpus" not in per_gpu else "",
        "ntasks-per-node": str(tasks or ""),
        **{name: size for name, size in memory.items() if number_in(size) and "Mem" not in per_gpu},
        "qos": record.get("QOS", ""),
        "wckey": "" if wckey.startswith("*") else wckey,
        "comment": record["Comment"],
    }
    return tuple((name, value) for name, value in values.items() if value)


def _parts(record: Record, gpus: int) -> tuple[int, ...]:
    if record.get("NodeRange") == "1-1":
        return (gpus,)
    for name in ("tres-per-node", "tres-per-task"):
        each = gpus_in(record[name])[0]
        if each and not gpus % each and gpus // each <= MOST_PARTS:
            return (each,) * (gpus // each)
    return ()
