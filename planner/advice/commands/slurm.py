"""Moves a job that waits in Slurm."""

import re

from core.slots import DAY, HOUR
from fleet.models import Cluster
from planner.advice.commands.base import RecipeWriter, Step, line
from planner.scheduling.cluster_queue.moves import MoveKind

GPU_REQUEST = re.compile(r"\bgpu(?:[:=][^,]*|(?=,|$))")
# By squeue's field: sbatch's options for the number of parts, and for the GPUs of each.
SBATCH_OPTIONS = {
    "tres-per-node": ("--nodes", "--gpus-per-node="),
    "tres-per-task": ("--ntasks", "--gpus-per-task="),
    "tres-per-job": ("", "--gpus="),
}
SCONTROL_SETTINGS = {"tres-per-node": "TresPerNode", "tres-per-job": "TresPerJob"}


class SlurmWriter(RecipeWriter):
    suffix = ".sh"

    def is_scriptable(self) -> bool:
        return self.job.request.tres[0] in SBATCH_OPTIONS

    def change(self) -> list[Step]:
        """In place where that is safe, so that the job keeps its other options and its age.

        Slurm accepts another GPU type, or fewer nodes or tasks, and then leaves the job at BadConstraints.
        Only an operator may raise a time limit.
        """
        move, request = self.move, self.job.request
        field, value = request.tres
        settings = []
        if move.kind == MoveKind.GPU_TYPE and not self.job.selector:
            settings = [f"Partition={self.pool.partition}"] if self.pool.partition else []
            settings += ["Features="] if self._drops_constraint() else []
        elif move.kind == MoveKind.FEWER_GPUS and len(request.parts) <= 1 and field in SCONTROL_SETTINGS:
            # The rest is as Slurm wrote it: its prefix changes between releases.
            asked = GPU_REQUEST.sub(lambda _: f"gpu:{self._gpus(self.job.selector)}", value, count=1)
            settings = [f"{SCONTROL_SETTINGS[field]}={asked}"]
        if not settings or request.reservations or move.limit_seconds != self.job.traits.limit_seconds:
            return self.resubmit(self.source)
        return self.here(line("scontrol", "update", f"JobId={self.job.key}", *settings))

    def resubmit(self, cluster: Cluster) -> list[Step]:
        move, request = self.move, self.job.request
        stays = move.kind == MoveKind.FEWER_GPUS
        values = {
            "job-name": self.job.traits.name,
            "account": self.job.traits.account if cluster == self.source else self.target.account,
            "partition": request.queue if stays else self.pool.partition,
            "time": self._time_limit(),
            "array": self._task(),
            **self._other_options(cluster),
        }
        options = [f"--{name}={value}" for name, value in values.items() if value]
        if request.constraint:
            options.append(
                "--constraint=" if self._drops_constraint() else f"--constraint={request.constraint}"
            )
        if request.reservations:  # A move is to GPUs that nobody has reserved.
            options.append("--reservation=")
        number, gpus = SBATCH_OPTIONS[request.tres[0]]
        options += [f"{number}={len(move.parts)}"] if number and move.parts else []
        options.append(gpus + self._gpus(self.job.selector if stays else self.pool.selector))
        if request.tres[0] == "tres-per-node":  # The script may have asked with either option.
            others = (
                re.sub("^gres[:/]", "", each) for each in GPU_REQUEST.sub("", request.tres[1]).split(",")
            )
            options.append(f"--gres={','.join(filter(None, others)) or 'none'}")
        shown = line("sacct", "-XnP", f"--jobs={self.job.key}", "--format=SubmitLine")
        self.notes.append(
            f"Add any other options and arguments that it had on the command line. With accounting, {shown} "
            "shows them."
        )
        submit = Step(cluster.name, line("sbatch", *options, self.file))
        return [*self.here(*self._save()), submit, *self.here(self.cancel())]

    def hand_over(self) -> list[Step]:
        self.notes.append("First set the variable IMAGE to the container image that it needs there.")
        values = {"time": self._time_limit(), "array": self._task()}
        options = (f"--{name}={value}" for name, value in values.items() if value)
        return self.here(*self._save(), self.submit_to_gpuplan(*options, self.file))

    def cancel(self) -> str:
        return line("scancel", self.job.key)

    def _other_options(self, cluster: Cluster) -> dict[str, str]:
        request = self.job.request
        left_out = {"qos", "wckey"} if cluster != self.source else set()  # Each cluster has its own.
        if request.tres[0] != "tres-per-node" or self.move.parts[:1] != request.parts[:1]:
            left_out.add("ntasks-per-node")  # It goes with the GPUs of a node.
        return {name: value for name, value in request.options if name not in left_out}

    def _task(self) -> str:
        """Its index, if it is an array's task. The saved script would submit the whole array again."""
        return self.job.key.partition("_")[2]

    def _drops_constraint(self) -> bool:
        """Features may name the GPU type, and mean something else on another cluster."""
        if self.move.kind == MoveKind.FEWER_GPUS or not (constraint := self.job.request.constraint):
            return False
        if (note := f"This drops its constraint {constraint}.") not in self.notes:
            self.notes.append(note)
        return True

    def _save(self) -> list[str]:
        folder = self.job.request.working_directory
        return [
            folder and line("cd", folder),
            line("scontrol", "write", "batch_script", self.job.key, self.file),
        ]

    def _gpus(self, gpu_type: str) -> str:
        number = max(self.move.parts, default=self.move.gpus)
        return f"{gpu_type}:{number}" if gpu_type else str(number)

    def _time_limit(self) -> str:
        if not self.move.limit_seconds:
            return ""
        days, rest = divmod(-(-self.move.limit_seconds // 60) * 60, DAY)
        return f"{days}-{rest // HOUR:02}:{rest % HOUR // 60:02}:00"
