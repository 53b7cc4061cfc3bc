"""The GPUs, nodes and tasks that a script asks for, however it spells them."""

import re
from dataclasses import dataclass

from core.imports.errors import BadValue
from fleet.backends.launch import fewest_nodes
from fleet.backends.slurm.sbatch.directives import Option, Options

GPUS = re.compile(r"(?:([^:,=\s]+)[:=])?([0-9]{1,9})")
GPU_RESOURCE = re.compile(r"(?:gres[/:])?gpu(?:[:=](.+))?", re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    """What the script leaves open is 0."""

    gpus: int
    gpu_name: str
    nodes: int
    tasks: int
    gpus_per_task: int
    other_resources: tuple[str, ...]  # of --gres

    def nodes_for(self, gpus: int, largest_node: int) -> int:
        """Return the nodes for a run on that many GPUs. They are filled as in the script, if they can be."""
        if not self.nodes:
            return fewest_nodes(gpus, largest_node)
        per_node = (self.gpus or gpus) // self.nodes
        is_kept = 0 < per_node <= largest_node and not gpus % per_node
        return gpus // per_node if is_kept else fewest_nodes(gpus, largest_node)

    def tasks_for(self, gpus: int, nodes: int) -> int:
        """One task on each node stays that. Any other number of tasks grows with the GPUs."""
        if self.tasks <= 1 and self.nodes != 1:
            return self.tasks
        if self.tasks == self.nodes and not self.gpus_per_task:
            return nodes
        return self.tasks and max(1, self.tasks * gpus // (self.gpus or gpus))


def gpus_from(text: str) -> tuple[str, int]:
    """Parse `8` or `h100:8`."""
    if "," in text:
        raise BadValue("All GPUs of a job are of one type.")
    if not (match := GPUS.fullmatch(text)):
        raise BadValue("Write it as 8, or with a type as h100:8.")
    return match[1] or "", int(match[2])


def size_from(options: Options) -> Size:
    def number(name: str) -> int:
        return options[name].parsed(_count) if name in options else 0

    asked, others = _gpu_requests(options)
    names = {name.lower(): name for name, _ in asked.values() if name}
    if len(names) > 1:
        raise BadValue(f"All GPUs of a job are of one type, and the script names {' and '.join(names)}.")
    counts = {name: count for name, (_, count) in asked.items()}
    total, per_task = counts.get("gpus", 0), counts.get("gpus-per-task") or counts.get("tres-per-task", 0)
    per_node = counts.get("gpus-per-node") or counts.get("gres", 0)
    if per_socket := counts.get("gpus-per-socket"):
        if not number("sockets-per-node"):
            raise options["gpus-per-socket"].fault("It needs --sockets-per-node.")
        per_node = per_node or per_socket * number("sockets-per-node")

    tasks, tasks_per_node, tasks_per_gpu = map(number, ("ntasks", "ntasks-per-node", "ntasks-per-gpu"))
    nodes = options["nodes"].parsed(_fewest_of_range) if "nodes" in options else 0
    total = total or tasks * per_task
    if tasks_per_gpu and not per_node:
        total = total or -(-tasks // tasks_per_gpu)
    per_node = per_node or (0 if total else tasks_per_node * per_task)
    if total and per_task:
        tasks = tasks or total // per_task
    if not nodes and tasks and tasks_per_node:
        nodes = -(-tasks // tasks_per_node)
    if not nodes and per_node:
        nodes = max(1, total // per_node)
    gpus = nodes * per_node or total or max(1, nodes) * per_task
    if total > gpus or counts.get("gpus", gpus) != gpus:
        raise BadValue(f"The script asks for {total:,} GPUs in all, and for {nodes:,} × {per_node:,}.")
    if nodes and gpus % nodes:
        raise BadValue(f"{gpus:,} GPUs do not divide evenly over {nodes:,} nodes.")
    tasks = tasks or nodes * tasks_per_node or gpus * tasks_per_gpu or (per_task and gpus // per_task)
    return Size(gpus, next(iter(names.values()), ""), nodes, tasks, per_task, tuple(others))


def _gpu_requests(options: Options) -> tuple[dict[str, tuple[str, int]], list[str]]:
    """Return the type and number that each option asks for, and the other resources of --gres."""
    plain = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
    asked = {name: options[name].parsed(gpus_from) for name in plain if name in options}
    others = []
    for option in filter(None, map(options.get, ("gres", "tres-per-task"))):
        for resource in option.value.split(","):
            if match := GPU_RESOURCE.fullmatch(resource):
                if option.name in asked:
                    raise option.fault("All GPUs of a job are of one type.")
                wanted = match[1] or "1"
                wanted += "" if GPUS.fullmatch(wanted) else ":1"
                asked[option.name] = Option(option.name, wanted, option.line).parsed(gpus_from)
            elif re.match(r"(gres[/:])?(mps|shard)\b", resource):
                raise option.fault("For part of a GPU, ask for one GPU and give gpuplan its --gpu-share.")
            elif option.name != "gres":
                raise option.fault("gpuplan reads only GPUs here. Use --cpus-per-task or --gres.")
            elif not re.fullmatch(r"[\w.:+-]+", resource):
                raise option.fault("Write it as gpu:8 or gpu:h100:8.")
            elif resource.lower() != "none":
                others.append(resource)
    return asked, others


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}[kK]?", text):
        raise BadValue("Give a whole number from 1 on.")
    return int(text[:-1]) * 1024 if text[-1] in "kK" else int(text)


def _fewest_of_range(text: str) -> int:
    return min(map(_count, text.split("-", 1)))
