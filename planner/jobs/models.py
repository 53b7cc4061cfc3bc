from decimal import Decimal

from django.db import models
from django.db.models.functions import Cast
from django.urls import reverse
from django.utils import timezone

from core.fields import CodeListField, CountListField, ExactDecimalField
from core.models import Team, User
from core.slots import HOUR, instant
from core.validators import Between, known_time_zone, plausible_time
from fleet.models import GpuType, Platform, Pool, Site, Window
from fleet.models.hardware import MAX_GPUS
from planner.engine.rules import efficiency
from planner.plans.rules import AMOUNT, VALUE
from planner.scheduling.finish_range import FinishRange, finish_range
from planner.scheduling.run_times import factor_at
from planner.states import KINDS_WITH_DEADLINE, OPEN_JOB_STATES, STARTED_JOB_STATES, Cleanup, JobState, Kind

MAX_HOURS = 366 * 24
MAX_SWEEP = 5_000
SIZE = Between(0, 10**9)
DISKS = ("container_disk_gb", "volume_disk_gb", "network_volume_gb")
LOCATIONS = ("input_location", "checkpoint_location", "output_location")
# What a launch needs besides the image, command, deadline and cost limit.
LAUNCH_RECORD = (
    *("cpus", "memory_gb", *LOCATIONS, "environment"),
    *("retry_limit", "max_active_hours", "cleanup", "useless_after_deadline"),
    *("batch_script", "array", "working_directory"),
)
SECRET_PREFIX = "secret:"
DEFAULT_RETRIES = 3
FOR_ESTIMATE = "Total over its rented machines, for the estimate."
TOP_LEVEL = models.Q(group=None)
SORTED = ("gpus", "planned_start", "planned_finish", "deadline", "planned_pool")


class Job(models.Model):
    """A job, or a group of them: a sweep's jobs, a recurring job's times or an inference profile's blocks.

    A group is what people submit, see and cancel. Only its members are planned.
    """

    name = models.CharField(max_length=200)
    team = models.ForeignKey(Team, models.PROTECT, related_name="jobs")
    kind = models.CharField(max_length=20, choices=Kind.choices)
    project = models.CharField(
        max_length=100, blank=True, default="", help_text="Any name. Lists and costs can be grouped by it."
    )
    submitted_by = models.ForeignKey(
        User, models.PROTECT, null=True, blank=True, related_name="+", editable=False
    )
    submitted_at = models.DateTimeField(editable=False)
    group = models.ForeignKey(
        "self", models.CASCADE, null=True, blank=True, related_name="members", editable=False, db_index=False
    )
    count = models.PositiveIntegerField(
        "sweep size",
        default=1,
        validators=[Between(1, MAX_SWEEP)],
        help_text="The number of identical jobs.",
    )
    max_running = models.PositiveIntegerField(
        "maximum running at once",
        null=True,
        blank=True,
        validators=[Between(1, MAX_SWEEP)],
        help_text="Of a sweep's jobs. Empty: no limit.",
    )

    gpus = models.PositiveIntegerField("GPUs", null=True, blank=True, validators=[Between(1, MAX_GPUS)])
    gpu_choices = CountListField(
        "choice of sizes", help_text="GPU counts, such as 32, 64, 128. It gets one when it starts."
    )
    scaling_efficiency = models.FloatField(
        default=0.9,
        validators=[Between(0.51, 1)],
        help_text="Of each doubling: at 0.9, twice the GPUs are 1.8 times as fast.",
    )
    independent_workers = models.BooleanField(
        default=False, help_text="Its machines exchange little data, so they need no interconnect."
    )
    gpu_type = models.ForeignKey(
        GpuType,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="GPU type",
        help_text="The type that the size refers to. Default: A100. Others may be used.",
    )
    gpu_share = models.FloatField(
        "share of the GPU",
        null=True,
        blank=True,
        validators=[Between(0.001, 1)],
        help_text="Of one GPU's compute, such as 0.25. It may then run on a slice. Empty: whole GPUs.",
    )
    needs_isolation = models.BooleanField(
        "needs isolation", default=False, help_text="It gets a MIG instance or a whole GPU to itself."
    )
    hours = models.FloatField(
        null=True,
        blank=True,
        validators=[Between(0.001, MAX_HOURS)],
        help_text="Empty: gpuplan expects what the team's similar jobs took.",
    )
    profile = models.JSONField(
        "daily profile",
        null=True,
        blank=True,
        help_text='GPUs from each time of day on: [{"from": "06:00", "gpus": 96}].',
    )
    gpu_step = models.PositiveIntegerField(
        "GPUs in a replica", default=1, validators=[Between(1, 4096)], help_text="It gets whole replicas."
    )
    chosen_gpus = models.PositiveIntegerField(
        null=True, blank=True, editable=False, help_text="The size that it got, if it had a choice."
    )
    work = models.FloatField(default=0, editable=False, help_text="As expected, in A100 hours.")
    expected_hours = models.FloatField(
        null=True,
        blank=True,
        editable=False,
        help_text="The run time on its GPU type, as forecast from its estimate and its team's finished jobs.",
    )
    spread = models.FloatField(
        default=0, editable=False, help_text="The standard deviation of the logarithm of its run time."
    )
    throughput = models.FloatField(null=True, blank=True, editable=False, help_text="In A100 GPUs.")

    not_before = models.DateTimeField(
        null=True, blank=True, validators=[plausible_time], help_text="Empty: now."
    )
    deadline = models.DateTimeField(null=True, blank=True, validators=[plausible_time])
    cron = models.CharField(
        "schedule",
        max_length=100,
        blank=True,
        help_text="A cron rule: 30 2 * * * is every night at 02:30, and 0 6 * * 1 each Monday at 06:00.",
    )
    time_zone = models.CharField(
        max_length=60,
        blank=True,
        validators=[known_time_zone],
        help_text="The schedule's time zone. Default: the installation's.",
    )
    due_hours = models.FloatField(
        "deadline after each start, hours",
        null=True,
        blank=True,
        validators=[Between(0.01, MAX_HOURS)],
        help_text="Default for fine-tuning and batch: the next occurrence.",
    )
    repeats_until = models.DateTimeField("schedule ends", null=True, blank=True, validators=[plausible_time])
    after = models.ManyToManyField(
        "self",
        symmetrical=False,
        blank=True,
        related_name="followers",
        help_text="It starts once these have completed.",
    )
    important = models.BooleanField(default=False, help_text="Its deadline comes before other deadlines.")
    urgent = models.BooleanField(
        default=False, help_text="It goes ahead of all waiting work, renting if it must."
    )
    value = ExactDecimalField(
        null=True,
        blank=True,
        validators=[VALUE],
        help_text="For each A100 hour undone. Empty follows the rules.",
    )
    asynchronous = models.BooleanField(
        "no one waits for the result", default=False, help_text="The job can then wait for cheaper hours."
    )
    rerunnable = models.BooleanField(
        "safe to rerun", default=False, help_text="After a failure it is planned again."
    )
    checkpointable = models.BooleanField(
        "checkpointable", default=False, help_text="The job can then be paused, and can use spot GPUs."
    )
    # Submitting replaces None. Jobs that were never submitted with the choice keep it, and it means no.
    preemptible = models.BooleanField(
        null=True,
        blank=True,
        help_text="With checkpoints, it may be paused for urgent work, and moved between own GPUs and spot.",
    )
    checkpoint_minutes = models.PositiveIntegerField(
        "minutes between checkpoints", null=True, blank=True, validators=[Between(1, 10_080)]
    )

    window = models.ForeignKey(
        Window,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="time window",
        help_text="With checkpoints, it pauses when the window closes and goes on in the next.",
    )

    min_memory_gb = models.PositiveIntegerField(
        "minimum GPU memory, GB",
        null=True,
        blank=True,
        validators=[Between(0, 100_000)],
        help_text="Empty: that of the GPU type, or its share of that.",
    )
    platform = models.CharField(
        max_length=10,
        blank=True,
        choices=[("any", "Any"), *Platform.choices],
        help_text="Empty: that of the GPU type.",
    )
    sites = models.ManyToManyField(
        Site,
        blank=True,
        related_name="+",
        help_text="Where it may run. None: any site, or for online inference the team's home site.",
    )
    regions = CodeListField(
        "residency regions", help_text="It runs only at sites in these, such as EU. Empty: as its team."
    )
    data_sites = models.ManyToManyField(
        Site,
        blank=True,
        related_name="+",
        verbose_name="data location",
        help_text="Every site with a copy. Default: the team's home site.",
    )
    data_gb = models.FloatField("data to copy, GB", default=0, validators=[SIZE])
    container_disk_gb = models.PositiveIntegerField(
        "container disk, GB", default=0, validators=[SIZE], help_text=FOR_ESTIMATE
    )
    volume_disk_gb = models.PositiveIntegerField(
        "volume disk, GB", default=0, validators=[SIZE], help_text="It is also billed during a pause."
    )
    network_volume_gb = models.PositiveIntegerField("network volume, GB", default=0, validators=[SIZE])
    cost_ceiling = ExactDecimalField(
        null=True, blank=True, validators=[AMOUNT], help_text="The most rent and copying for one job."
    )
    image = models.CharField(max_length=500, blank=True, help_text="It needs python3. Slurm needs none.")
    command = models.JSONField(null=True, blank=True, help_text="A line of text, or a list of arguments.")
    batch_script = models.BooleanField(
        "the command is an sbatch script",
        default=False,
        help_text="It runs once, on the first node, and starts its own tasks.",
    )
    array = models.CharField(
        "array indexes", max_length=200, blank=True, default="", help_text="As for sbatch, such as 0-15:4."
    )
    working_directory = models.CharField(
        max_length=500, blank=True, default="", help_text="On Slurm. Empty: the Unix user's home."
    )
    cpus = models.PositiveIntegerField(
        "CPUs on each machine", null=True, blank=True, validators=[Between(1, 4096)]
    )
    memory_gb = models.PositiveIntegerField(
        "memory on each machine, GB", null=True, blank=True, validators=[Between(1, 100_000)]
    )
    input_location = models.CharField(
        "input", max_length=500, blank=True, help_text="A folder or s3://…, under a storage root."
    )
    checkpoint_location = models.CharField(
        "checkpoints", max_length=500, blank=True, help_text="Each job gets a folder of its own there."
    )
    output_location = models.CharField(
        "output", max_length=500, blank=True, help_text="Empty: under the connection's storage root."
    )
    environment = models.JSONField(
        default=dict, blank=True, help_text="Names and values. A secret is given as secret:its-name."
    )
    retry_limit = models.PositiveIntegerField(
        "retries after a failure",
        null=True,
        blank=True,
        validators=[Between(0, 100)],
        help_text="Empty: 3 if it is safe to rerun or writes checkpoints, and otherwise none.",
    )
    max_active_hours = models.FloatField(
        "maximum active time, hours",
        null=True,
        blank=True,
        validators=[Between(0.25, MAX_HOURS)],
        help_text="Total over all its runs.",
    )
    cleanup = models.CharField(
        "clean-up",
        max_length=10,
        choices=Cleanup.choices,
        default=Cleanup.TERMINATE,
        help_text="For rented machines. Kept disks are still billed.",
    )
    useless_after_deadline = models.BooleanField(
        "hard deadline", default=False, help_text="After its deadline the job is stopped, or never started."
    )
    scheduler_id = models.CharField(
        "scheduler job id",
        max_length=320,
        blank=True,
        help_text="If it is there without gpuplan's comment or label: 4711, or namespace/name.",
    )
    is_external = models.BooleanField(
        default=False,
        editable=False,
        db_column="is_foreign",
        help_text="It was submitted straight to a scheduler.",
    )

    pinned_pool = models.ForeignKey(
        Pool, models.SET_NULL, null=True, blank=True, related_name="+", editable=False
    )
    pinned_start = models.DateTimeField(null=True, blank=True, editable=False)
    held_until = models.DateTimeField(null=True, blank=True, editable=False)
    declined_pools = models.JSONField(default=list, blank=True, editable=False)
    approved_rent = ExactDecimalField(default=Decimal(0), editable=False)
    declined_pauses = models.BooleanField(default=False, editable=False)
    avoids_spot = models.BooleanField(default=False, editable=False, help_text="By the fallback rule.")
    is_skipped = models.BooleanField(
        default=False, editable=False, help_text="This one time or block was cancelled, and stays so."
    )
    set_aside_until = models.DateTimeField(
        null=True, blank=True, editable=False, help_text="Planning failed with it, and tries again then."
    )
    was_set_aside = models.BooleanField(default=False, editable=False)

    state = models.CharField(
        max_length=20, choices=JobState.choices, default=JobState.WAITING, editable=False, db_index=True
    )
    revision = models.PositiveIntegerField(default=0, editable=False)
    closed_at = models.DateTimeField(null=True, blank=True, editable=False, db_index=True)

    # Copied from its runs and the current plan, so that lists can sort by them.
    planned_start = models.DateTimeField(null=True, blank=True, editable=False)
    planned_finish = models.DateTimeField(null=True, blank=True, editable=False)
    planned_pool = models.ForeignKey(
        Pool, models.SET_NULL, null=True, blank=True, related_name="+", editable=False
    )
    planned_speed = models.FloatField(null=True, blank=True, editable=False, help_text="Of its GPU or slice.")
    planned_cost = ExactDecimalField(null=True, blank=True, editable=False)
    is_late = models.BooleanField(default=False, editable=False)
    is_outside_plan = models.BooleanField(
        default=False, editable=False, help_text="The current plan is full, or was made without it."
    )

    class Meta:
        ordering = ["-pk"]
        # A job's row is wide, and a year has very many. Lists find their page in these alone.
        indexes = [
            models.Index(fields=["submitted_at"], name="job_submitted"),
            # SQLite tells that a query suits it only from IS NOT NULL, and not from a negation.
            models.Index(
                fields=["group", "closed_at"], condition=models.Q(group__isnull=False), name="job_of_group"
            ),
            models.Index(
                fields=["team", "group", "state", "is_late", "kind", "name", *SORTED, "planned_cost"],
                name="job_of_team",
            ),
            models.Index(fields=["name", "team", "kind", "group"], name="job_name"),
            models.Index(fields=["project", "team", "group"], name="job_project"),
            models.Index(
                fields=["id", "state", "kind", "team", "name", "group"],
                condition=TOP_LEVEL,
                name="job_top_level",
            ),
            models.Index(fields=["id"], condition=models.Q(is_late=True), name="job_late"),
            models.Index(fields=["team"], condition=models.Q(is_outside_plan=True), name="job_outside_plan"),
            models.Index(
                fields=["set_aside_until"],
                condition=models.Q(set_aside_until__isnull=False),
                name="job_set_aside",
            ),
            *(
                models.Index(fields=[name, "id"], condition=TOP_LEVEL, name=f"job_by_{name}")
                for name in SORTED
            ),
            models.Index(
                Cast("planned_cost", models.FloatField()), "id", condition=TOP_LEVEL, name="job_by_cost"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("job", args=[self.pk])

    @property
    def is_profile(self) -> bool:
        return self.kind == Kind.INFERENCE and self.group_id is None

    @property
    def sweep_size(self) -> int:
        """Its size without the jobs that were cancelled one by one, which `visible_jobs` counts."""
        cancelled = 0 if self.state == JobState.CANCELLED else getattr(self, "num_cancelled", 0)
        return self.count - (cancelled or 0)

    @property
    def is_group(self) -> bool:
        return self.repeats or self.count > 1

    @property
    def repeats(self) -> bool:
        """Whether it gets new members day after day."""
        return self.is_profile or bool(self.cron)

    @property
    def named_speed(self) -> float:
        """The speed of the GPU type in which its size is given. An A100's is 1."""
        return (self.gpu_type and self.gpu_type.speed) or 1.0

    @property
    def size(self) -> int:
        """The GPUs for which `work` holds."""
        return self.chosen_gpus or self.gpus or 0

    @property
    def work_per_stated_hour(self) -> float:
        """The A100 hours that it needs at its `size` for each hour of its estimate."""
        scale = efficiency(self.size, self.gpus, self.scaling_efficiency) if self.gpus else 1
        return (self.gpus or 0) * self.named_speed / scale

    @property
    def stated_work(self) -> float:
        """In A100 hours, by its estimate. 0 without one."""
        return (self.hours or 0) * self.work_per_stated_hour

    @property
    def cautious_work(self) -> float:
        """What a limit must leave room for: at least its estimate, or without one the 90th percentile."""
        return max(self.work, self.stated_work or self.work * factor_at(0.9, self.spread))

    @property
    def expected_seconds(self) -> float:
        """On the GPU type in which its size is given."""
        return (self.expected_hours or self.hours or 0) * HOUR

    @property
    def learned_factor(self) -> float | None:
        """What its estimate was multiplied by. None if that made no difference worth a mention."""
        factor = self.expected_seconds / HOUR / self.hours if self.hours else 1
        return None if abs(factor - 1) < 0.05 else round(factor, 2 if factor < 0.1 else 1)

    @property
    def finish_range(self) -> FinishRange | None:
        """From its own row, so that lists can show it. None for a group, and for a job that is over."""
        if not (self.is_open and self.planned_start and self.planned_finish):
            return None
        if not (self.gpus and self.planned_speed):
            return None
        start, finish = instant(self.planned_start), instant(self.planned_finish)
        seconds = self.work / self.size / self.planned_speed * HOUR
        found = finish_range(start, finish, seconds, self.spread, instant(timezone.now()))
        if found and self.is_external and self.hours:  # Its scheduler ends it at its time limit.
            limit = max(finish, start + round(self.hours * HOUR))
            return FinishRange(min(found.p10, limit), min(found.p90, limit))
        return found

    @property
    def is_due(self) -> bool:
        """Whether it has a deadline. For a recurring job, whether its occurrences have."""
        if self.cron:
            return bool(self.due_hours) or (self.kind in KINDS_WITH_DEADLINE and not self.urgent)
        return self.deadline is not None

    @property
    def retries(self) -> int:
        default = DEFAULT_RETRIES if self.rerunnable or self.checkpointable else 0
        return default if self.retry_limit is None else self.retry_limit

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_JOB_STATES

    @property
    def has_started(self) -> bool:
        return self.state in STARTED_JOB_STATES


# Selects the jobs that are planned: everything but the groups.
PLANNED = models.Q(count=1, cron="") & ~models.Q(kind=Kind.INFERENCE, group=None)
