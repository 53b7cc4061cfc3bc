import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("planner", "0027_owners_and_projects_of_runs"),
    ]

    operations = [
        migrations.AddField(
            model_name="launch",
            name="exit_code",
            field=models.SmallIntegerField(help_text="The program's. 128 + N after signal N.", null=True),
        ),
        migrations.CreateModel(
            name="JobLog",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("length", models.BigIntegerField(default=0, help_text="With what has been cut.")),
                (
                    "open_rank",
                    models.IntegerField(help_text="The machine whose line is unfinished.", null=True),
                ),
                ("written_at", models.DateTimeField()),
                ("is_expired", models.BooleanField(default=False)),
                ("attempt", models.PositiveIntegerField(default=1)),
                ("attempt_start", models.BigIntegerField(default=0)),
                (
                    "received",
                    models.JSONField(default=dict, help_text="The runner's session and offset, by rank."),
                ),
                (
                    "backend_output",
                    models.JSONField(help_text="By rank, from the release to the close.", null=True),
                ),
                ("is_attempt_closed", models.BooleanField(default=False)),
                (
                    "note",
                    models.CharField(blank=True, help_text="Why it has left no output.", max_length=500),
                ),
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="log", to="planner.job"
                    ),
                ),
                (
                    "launch",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="planner.launch"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="LogChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("attempt", models.PositiveIntegerField()),
                ("start", models.BigIntegerField()),
                ("end", models.BigIntegerField()),
                ("text", models.TextField()),
                (
                    "log",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chunks",
                        to="planner.joblog",
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="joblog",
            index=models.Index(
                condition=models.Q(("is_expired", False)), fields=["written_at"], name="kept_logs"
            ),
        ),
        migrations.AddConstraint(
            model_name="logchunk",
            constraint=models.UniqueConstraint(fields=("log", "end"), name="one_chunk_per_end"),
        ),
    ]
