import datetime
from decimal import Decimal

import django.db.models.deletion
from django.db import migrations, models

import core.fields
import core.validators
import planner.states


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0011_plain_labels"),
        ("planner", "0017_stored_results"),
    ]

    operations = [
        migrations.AlterField(
            model_name="job",
            name="asynchronous",
            field=models.BooleanField(
                default=False,
                help_text="The job can then wait for cheaper hours.",
                verbose_name="no one waits for the result",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="checkpointable",
            field=models.BooleanField(
                default=False,
                help_text="The job can then be paused, and can use spot GPUs.",
                verbose_name="checkpointable",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="cleanup",
            field=models.CharField(
                choices=[
                    ("terminate", "Terminate, once the output is safe"),
                    ("stop", "Stop, and keep its disks"),
                ],
                default=planner.states.Cleanup["TERMINATE"],
                help_text="For rented machines. Kept disks are still billed.",
                max_length=10,
                verbose_name="clean-up",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="container_disk_gb",
            field=models.PositiveIntegerField(
                default=0,
                help_text="Total over its rented machines, for the estimate.",
                validators=[core.validators.Between(0, 1000000000)],
                verbose_name="container disk, GB",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="count",
            field=models.PositiveIntegerField(
                default=1,
                help_text="The number of identical jobs.",
                validators=[core.validators.Between(1, 5000)],
                verbose_name="sweep size",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="cron",
            field=models.CharField(
                blank=True,
                help_text="A cron rule: 30 2 * * * is every night at 02:30, and 0 6 * * 1 each Monday at 06:00.",
                max_length=100,
                verbose_name="schedule",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="data_sites",
            field=models.ManyToManyField(
                blank=True,
                help_text="Every site with a copy. Default: the team's home site.",
                related_name="+",
                to="fleet.site",
                verbose_name="data location",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="due_hours",
            field=models.FloatField(
                blank=True,
                help_text="Default for fine-tuning and batch: the next occurrence.",
                null=True,
                validators=[core.validators.Between(0.01, 8784)],
                verbose_name="deadline after each start, hours",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="gpu_type",
            field=models.ForeignKey(
                blank=True,
                help_text="The type that the size refers to. Default: A100. Others may be used.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="fleet.gputype",
                verbose_name="GPU type",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="max_active_hours",
            field=models.FloatField(
                blank=True,
                help_text="Total over all its runs.",
                null=True,
                validators=[core.validators.Between(0.25, 8784)],
                verbose_name="maximum active time, hours",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="min_memory_gb",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="Empty: that of the GPU type, or its share of that.",
                null=True,
                validators=[core.validators.Between(0, 100000)],
                verbose_name="minimum GPU memory, GB",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="needs_isolation",
            field=models.BooleanField(
                default=False,
                help_text="It gets a MIG instance or a whole GPU to itself.",
                verbose_name="needs isolation",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="repeats_until",
            field=models.DateTimeField(
                blank=True,
                null=True,
                validators=[core.validators.plausible_time],
                verbose_name="schedule ends",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="rerunnable",
            field=models.BooleanField(
                default=False, help_text="After a failure it is planned again.", verbose_name="safe to rerun"
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="scheduler_id",
            field=models.CharField(
                blank=True,
                help_text="If it is there without gpuplan's comment or label: 4711, or namespace/name.",
                max_length=320,
                verbose_name="scheduler job id",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="time_zone",
            field=models.CharField(
                blank=True,
                help_text="The schedule's time zone. Default: the installation's.",
                max_length=60,
                validators=[core.validators.known_time_zone],
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="useless_after_deadline",
            field=models.BooleanField(
                default=False,
                help_text="After its deadline the job is stopped, or never started.",
                verbose_name="hard deadline",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="window",
            field=models.ForeignKey(
                blank=True,
                help_text="With checkpoints, it pauses when the window closes and goes on in the next.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="fleet.window",
                verbose_name="time window",
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="allowance",
            field=core.fields.ExactDecimalField(help_text="What is left of the job's cost limit.", null=True),
        ),
        migrations.AlterField(
            model_name="launch",
            name="disks_expire_at",
            field=models.DateTimeField(help_text="When the cost limit has them deleted.", null=True),
        ),
        migrations.AlterField(
            model_name="launch",
            name="ending",
            field=models.CharField(
                blank=True,
                choices=[
                    ("completed", "Completed"),
                    ("exited", "Its program ended"),
                    ("failed", "Its program failed"),
                    ("unsaved", "Its output is not in the durable location"),
                    ("lost", "Its machine was lost"),
                    ("reclaimed", "Its machine was reclaimed"),
                    ("paused", "Paused"),
                    ("cancelled", "Cancelled"),
                    ("ceiling", "Stopped before its cost limit"),
                    ("time_limit", "Stopped at its maximum active time"),
                    ("deadline", "Its deadline has passed"),
                    ("rejected", "The request was rejected"),
                    ("no_capacity", "No capacity"),
                    ("no_answer", "The provider did not answer"),
                    ("needs_admin", "The provider needs an admin"),
                    ("price", "The price has risen"),
                    ("mismatch", "The machine differs from the request"),
                    ("withdrawn", "Withdrawn"),
                    ("already_complete", "An earlier run has completed it"),
                    ("already_running", "An earlier run is still going"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="state",
            field=models.CharField(
                choices=[
                    ("intended", "Pending"),
                    ("requested", "Requested"),
                    ("running", "Running"),
                    ("releasing", "Releasing"),
                    ("released", "Released"),
                ],
                default="intended",
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="grace_seconds",
            field=models.PositiveIntegerField(
                default=120,
                validators=[core.validators.Between(5, 600)],
                verbose_name="checkpoint grace period, seconds",
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="is_stopped",
            field=models.BooleanField(
                default=False, help_text="Running jobs continue.", verbose_name="stop all new launches"
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="most_interruptions",
            field=models.PositiveIntegerField(
                default=5,
                help_text="After this many runs that were too short to pay off, a job moves to on demand.",
                validators=[core.validators.Between(1, 100)],
                verbose_name="spot interruptions in a row",
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="price_tolerance_percent",
            field=models.PositiveIntegerField(
                default=5,
                help_text="How far a fresh price may exceed the plan's. Cost limits and approvals are exact.",
                validators=[core.validators.Between(0, 100)],
                verbose_name="price tolerance, %",
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="start_minutes",
            field=models.PositiveIntegerField(
                default=20,
                help_text="A run that has not started by then gives back what it has, and is planned again.",
                validators=[core.validators.Between(3, 1440)],
                verbose_name="start timeout, minutes",
            ),
        ),
        migrations.AlterField(
            model_name="launchrules",
            name="unavailable_minutes",
            field=models.PositiveIntegerField(
                default=30,
                help_text="After it had no capacity, or took a spot machine back.",
                validators=[core.validators.Between(1, 1440)],
                verbose_name="back-off after no capacity, minutes",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="aging_percent",
            field=models.PositiveIntegerField(
                default=25,
                help_text="How much their value rises each day.",
                validators=[core.validators.Between(0, 1000)],
                verbose_name="daily ageing of waiting experiments, %",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="approval_above",
            field=core.fields.ExactDecimalField(
                blank=True,
                help_text="A job that costs more waits until a planner approves. Empty: never.",
                null=True,
                validators=[core.validators.Between(0, 1000000000000)],
                verbose_name="rent approval threshold",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="digest_time",
            field=models.TimeField(
                blank=True,
                default=datetime.time(7, 0),
                help_text="Empty: no digest.",
                null=True,
                verbose_name="morning digest time",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="half_life_hours",
            field=models.PositiveIntegerField(
                default=72,
                help_text="Past use counts against a team's fair share, and halves in this time.",
                validators=[core.validators.Between(1, 720)],
                verbose_name="fair-share decay half-life, hours",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="max_pauses",
            field=models.PositiveIntegerField(
                default=1,
                help_text="The most in one plan.",
                validators=[core.validators.Between(0, 20)],
                verbose_name="maximum pauses per job",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="move_price",
            field=core.fields.ExactDecimalField(
                default=Decimal("3.00"),
                help_text="What must be saved to move a start that is imminent. It is half that 12 hours ahead.",
                validators=[core.validators.Between(0, 1000000)],
                verbose_name="penalty for moving a job, per GPU",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="patience_hours",
            field=models.PositiveIntegerField(
                blank=True,
                default=24,
                help_text="After this wait, a job without a deadline gets the first free GPUs. Empty: never.",
                null=True,
                validators=[core.validators.Between(1, 10000)],
                verbose_name="starvation limit, hours",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="resume_minutes",
            field=models.PositiveIntegerField(
                default=15,
                help_text="Rounded up to a quarter hour.",
                validators=[core.validators.Between(0, 240)],
                verbose_name="restart overhead, minutes",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="saving_threshold",
            field=core.fields.ExactDecimalField(
                default=Decimal("50"),
                help_text="When nothing has changed, jobs move only if that saves this much.",
                validators=[core.validators.Between(0, 1000000000000)],
                verbose_name="minimum saving for a new plan",
            ),
        ),
        migrations.AlterField(
            model_name="planningrules",
            name="solve_seconds",
            field=models.PositiveIntegerField(
                default=10,
                help_text="After an event a first plan comes in about two seconds, and the search goes on this long.",
                validators=[core.validators.Between(1, 600)],
                verbose_name="search time, seconds",
            ),
        ),
        migrations.AlterField(
            model_name="rental",
            name="num_gpus",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="For an invoice that does not say.",
                null=True,
                validators=[core.validators.Between(1, 1000000)],
                verbose_name="GPUs",
            ),
        ),
        migrations.AlterField(
            model_name="rental",
            name="resource_id",
            field=models.CharField(
                help_text="As on the invoice, such as the instance or pod id.", max_length=400
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="is_billed",
            field=models.BooleanField(default=False, help_text="An invoice confirms it."),
        ),
        migrations.AlterField(
            model_name="run",
            name="planned_start",
            field=models.DateTimeField(help_text="As expected when the run was committed."),
        ),
        migrations.AlterField(
            model_name="run",
            name="state",
            field=models.CharField(
                choices=[
                    ("queued", "Queued"),
                    ("provisioning", "Preparing"),
                    ("running", "Running"),
                    ("completed", "Completed"),
                    ("checkpointed", "Checkpointed"),
                    ("retryable", "Interrupted, will resume"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                ],
                db_index=True,
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="tariff",
            field=models.JSONField(help_text="The quotes, frozen when the run was committed.", null=True),
        ),
        migrations.AlterField(
            model_name="runevent",
            name="state",
            field=models.CharField(
                choices=[
                    ("queued", "Queued"),
                    ("provisioning", "Preparing"),
                    ("running", "Running"),
                    ("completed", "Completed"),
                    ("checkpointed", "Checkpointed"),
                    ("retryable", "Interrupted, will resume"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="topup",
            name="state",
            field=models.CharField(
                choices=[("asked", "Requested"), ("approved", "Approved"), ("declined", "Declined")],
                default="asked",
                editable=False,
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="accrued",
            field=core.fields.ExactDecimalField(
                default=Decimal("0"), help_text="The cost up to `accrued_at`."
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="earlier_disk_rate",
            field=core.fields.ExactDecimalField(
                default=Decimal("0"),
                help_text="The hourly cost of the disks that the job's earlier runs keep.",
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="held_at",
            field=models.DateTimeField(help_text="When it got its GPUs.", null=True),
        ),
        migrations.AlterField(
            model_name="launch",
            name="is_followed",
            field=models.BooleanField(default=True, help_text="Its run is up to date with it."),
        ),
        migrations.AlterField(
            model_name="launch",
            name="keeps_disks",
            field=models.BooleanField(default=False, help_text="Nobody has asked to delete its disks."),
        ),
        migrations.AlterField(
            model_name="launch",
            name="kept_disk_rate",
            field=core.fields.ExactDecimalField(
                help_text="The kept disks' hourly cost. Null: not known.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="mismatch",
            field=models.CharField(
                blank=True, help_text="How the grant differs from the order.", max_length=300
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="most_usd",
            field=core.fields.ExactDecimalField(
                help_text="The highest hourly price for one machine.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="overrun",
            field=core.fields.ExactDecimalField(
                default=Decimal("0"), help_text="The cost above its cost limit."
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="overrun_seconds",
            field=models.PositiveIntegerField(default=0, help_text="The time past its first limit."),
        ),
        migrations.AlterField(
            model_name="launch",
            name="rate",
            field=core.fields.ExactDecimalField(
                default=Decimal("0"), help_text="The hourly cost of its machines and disks."
            ),
        ),
        migrations.AlterField(
            model_name="launch",
            name="released_at",
            field=models.DateTimeField(help_text="When the provider confirmed the release.", null=True),
        ),
        migrations.AlterField(
            model_name="launch",
            name="workers",
            field=models.JSONField(default=list, help_text="Every worker that it has had, as last seen."),
        ),
        migrations.AlterField(
            model_name="sighting",
            name="team",
            field=models.ForeignKey(
                help_text="The last team of its account.",
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="core.team",
            ),
        ),
    ]
