import math
import re
import shlex

from fleet.backends.launch import Launch

# Slurm kills a job at its time limit, and estimates are rough.
LIMIT_FACTOR = 2


def sbatch_script(launch: Launch) -> str:
    options = {
        "job-name": _word(launch.name),
        "comment": f"gpuplan:{launch.job_id}",
        "account": _word(launch.owner),
        "partition": _word(launch.partition),
        "nodes": launch.nodes,
        "gres": ":".join(filter(None, ["gpu", _word(launch.selector), str(launch.gpus // launch.nodes)])),
        "begin": f"{launch.start:%Y-%m-%dT%H:%M}",
        "time": math.ceil(launch.seconds * LIMIT_FACTOR / 60),
    }
    command = launch.command or 'echo "Put the command into this script." >&2; exit 1'
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH --{name}={value}" for name, value in options.items() if value),
            f"# The start is in {launch.start.tzinfo}. Keep the comment: it ties the job to its plan.",
            "set -e",  # Slurm reads no option after the first command.
            *[f"export GPUPLAN_IMAGE={shlex.quote(launch.image)}"] * bool(launch.image),
            command if isinstance(command, str) else shlex.join(command),
            "",
        ]
    )


def _word(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text)[:100]
