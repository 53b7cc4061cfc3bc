from fleet.backends.base import BackendType, LaunchFile
from fleet.backends.launch import PlannedLaunch
from fleet.backends.slurm.script import sbatch_script
from fleet.choices import Purchase


class Slurm(BackendType):
    kind = "slurm"
    label = "Slurm"
    client = "fleet.backends.slurm.backend.SlurmBackend"
    credentials_help = (
        "jobs are submitted as each team's Unix user through GPUPLAN_SLURM_AS_USER, by default "
        "“sudo -n -u {user}”. Other commands go through GPUPLAN_SLURM_VIA, if it is set."
    )
    purchases = (Purchase.OWN,)
    spends_money = False
    needs_image = False
    runs_batch_scripts = True
    form_fields = ("queue",)
    mapping_fields = ("unix_user", "name")
    identity_name = "Unix user"

    def plain_file(self, launch: PlannedLaunch) -> LaunchFile:
        script = sbatch_script(launch)
        return LaunchFile({"script": script}, "sbatch", script)
