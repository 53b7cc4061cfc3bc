"""What a launch on Slurm passes on from a script's own options."""

import re
from collections.abc import Callable
from dataclasses import replace

from fleet.backends.slurm.sbatch.directives import Option, Options
from fleet.backends.slurm.sbatch.options import KNOWN, PASSED_ON
from fleet.backends.slurm.sbatch.size import Size

FEATURE = re.compile(r"[\w.+-]+")
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


def may_pass_on(name: str) -> bool:
    """An unknown option may be a plugin's, such as --container-image."""
    return name in PASSED_ON or name not in KNOWN


def needs_whole_nodes(option: Option) -> bool:
    """Whether it would keep other jobs from the GPUs that this one leaves free on its nodes."""
    return option.name == "exclusive" or bool(option.name == "mem" and re.fullmatch(r"0+\D*", option.value))


def passed_on(options: Options, is_gpu_name: Callable[[str], bool]) -> Options:
    """Leaves out the GPU types of --constraint, since the plan may choose another."""
    passed = {name: option for name, option in options.items() if may_pass_on(name)}
    constraint = passed.get("constraint")
    if constraint and any(map(is_gpu_name, FEATURE.findall(constraint.value))):
        terms = [] if re.search(r"[\[(]", constraint.value) else re.split("[&,]", constraint.value)
        kept = [term for term in terms if FEATURE.fullmatch(term) and not is_gpu_name(term)]
        passed["constraint"] = replace(constraint, value="&".join(kept))
        if not kept or "|" in constraint.value:
            del passed["constraint"]
    return passed


def task_options(options: Options, size: Size, gpus: int, nodes: int) -> dict[str, str]:
    """Return the script's tasks, for a run on that many GPUs and nodes."""
    tasks = size.tasks_for(gpus, nodes)
    per_node = options.get("ntasks-per-node")
    found = {"ntasks": str(max(tasks, nodes))} if tasks else {}
    is_spread = per_node or size.gpus_per_task or "ntasks-per-gpu" in options
    if tasks and is_spread:
        found["ntasks-per-node"] = str(-(-tasks // nodes))
    elif per_node:
        found["ntasks-per-node"] = per_node.value
    return found


def gpu_variables(options: Options, size: Size, gpus: int, nodes: int) -> dict[str, str]:
    """Return what sbatch would set for the script's spelling. A launch itself always asks with --gres."""
    found = {"SLURM_GPUS": gpus} if "gpus" in options else {}
    if "gpus-per-node" in options:
        found["SLURM_GPUS_PER_NODE"] = gpus // nodes
    if size.gpus_per_task and not gpus // nodes % size.gpus_per_task:
        found["SLURM_GPUS_PER_TASK"] = size.gpus_per_task
    return {name: str(value) for name, value in found.items()}
