"""What an order needs to run a job as sbatch would: its script, its nodes and its array index."""

import math
from dataclasses import replace

from fleet.backends.launch import Script
from fleet.backends.slurm.sbatch import directives, forwarding
from fleet.backends.slurm.sbatch.arrays import array_from
from fleet.backends.slurm.sbatch.size import size_from
from fleet.backends.slurm.sbatch.times import limit_minutes
from fleet.models import Pool
from planner.jobs.gpu_spellings import GpuSpellings
from planner.jobs.launch_validation import script_text
from planner.jobs.models import MAX_SWEEP
from planner.models import Job


def job_variables(job: Job, num_gpus: int) -> dict[str, str]:
    """What the program is told on every back end."""
    variables = {"GPUPLAN_GPUS": str(num_gpus)}
    position = 0
    if job.group:
        position = Job.objects.filter(group=job.group, pk__lt=job.pk).count()
        variables["GPUPLAN_SWEEP_INDEX"] = str(position)
    if job.array:
        sweep = job.group if job.group and job.group.count > 1 else None
        variables |= array_from(job.array, MAX_SWEEP).variables((sweep or job).pk, position if sweep else 0)
    return variables


def script_elsewhere(job: Job) -> Script | None:
    return Script(is_batch=True) if job.batch_script and job.command else None


def script_on_slurm(job: Job, pool: Pool, num_gpus: int, largest_node: int) -> Script | None:
    """None for a plain command, which the runner starts by itself."""
    if not (job.batch_script and job.command):
        return Script(directory=job.working_directory) if job.working_directory else None
    options = directives.options_in(script_text(job))
    size = size_from(options)
    nodes = size.nodes_for(num_gpus, largest_node)
    passed = {
        name: option.value
        for name, option in forwarding.passed_on(options, GpuSpellings().is_gpu_name).items()
        if num_gpus == nodes * largest_node or not forwarding.needs_whole_nodes(option)
    }
    if job.memory_gb:
        passed = {name: value for name, value in passed.items() if name not in forwarding.MEMORY}
        passed["mem"] = f"{job.memory_gb}G"
    if job.cpus:
        passed["mincpus"] = str(job.cpus)
    given = {name: option.value for name, option in options.items()}
    told = {"SLURM_JOB_NAME": (job.group or job).name, "SLURM_SUBMIT_DIR": job.working_directory or "."}
    script = Script(
        is_batch=True,
        nodes=nodes,
        directory=job.working_directory,
        input=given.get("input", ""),
        output=given.get("output", ""),
        error=given.get("error", ""),
        append=given.get("open-mode", "").lower().startswith("a"),
        options=passed | forwarding.task_options(options, size, num_gpus, nodes),
        other_resources=list(size.other_resources),
        variables=told | forwarding.gpu_variables(options, size, num_gpus, nodes),
    )
    if minutes := limit_minutes(given.get("time", "0")):
        # The limit was written for the GPUs that the script names, and the plan may have chosen slower ones.
        slowdown = job.named_speed / (pool.gpu_type.speed or 1) * max(1, (job.gpus or 1) / num_gpus)
        allowed = max(minutes, (job.hours or 0) * 60) * max(1, slowdown) / min(1, job.gpu_share or 1)
        script = replace(script, minutes=math.ceil(round(allowed, 6)))
    return script
