"""Renames in Python only: tables, columns and content types keep their names."""

from django.db import migrations, models

from planner.dispatch.models import random_word

RENAMES = [
    migrations.RenameField("job", "is_foreign", "is_external"),
    migrations.AlterField(
        "job",
        "is_external",
        models.BooleanField(
            default=False,
            editable=False,
            db_column="is_foreign",
            help_text="It was submitted straight to a scheduler.",
        ),
    ),
    migrations.AlterModelTable("sighting", "planner_sighting"),
    migrations.RenameModel("Sighting", "SchedulerJob"),
    migrations.AlterField(
        "schedulerjob",
        "cluster",
        models.ForeignKey("fleet.cluster", models.CASCADE, related_name="scheduler_jobs"),
    ),
    migrations.AlterField(
        "schedulerjob", "job", models.ForeignKey("planner.job", models.CASCADE, related_name="scheduler_jobs")
    ),
    migrations.RenameField("clock", "followed_to", "advanced_to"),
    migrations.AlterField("clock", "advanced_to", models.DateTimeField(null=True, db_column="followed_to")),
    migrations.RenameField("clock", "held_at", "frozen_at"),
    migrations.AlterField(
        "clock",
        "frozen_at",
        models.DateTimeField(
            null=True, db_column="held_at", help_text="Planning stays at this time until the next plan."
        ),
    ),
    migrations.RenameField("launchrules", "mark", "installation_id"),
    migrations.AlterField(
        "launchrules",
        "installation_id",
        models.CharField(
            max_length=8,
            default=random_word,
            editable=False,
            db_column="mark",
            help_text="On all that this installation starts.",
        ),
    ),
]


class Migration(migrations.Migration):
    dependencies = [("planner", "0018_plain_labels")]

    operations = [migrations.SeparateDatabaseAndState(state_operations=RENAMES)]
