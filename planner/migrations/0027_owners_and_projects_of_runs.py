import django.db.models.deletion
from django.apps.registry import Apps
from django.conf import settings
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import OuterRef, Subquery


def fill(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    job = apps.get_model("planner", "Job").objects.filter(pk=OuterRef("job_id")).order_by()
    runs = apps.get_model("planner", "Run").objects
    runs.update(owner=Subquery(job.values("submitted_by")), project=Subquery(job.values("project")))
    # PostgreSQL adds no index to a table whose deferred checks are pending.
    schema_editor.connection.check_constraints()


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0012_members_and_viewers"),
        ("fleet", "0012_regions_bandwidth_and_interconnect"),
        ("planner", "0026_projects_sizes_and_member_limits"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="owner",
            field=models.ForeignKey(
                blank=True,
                help_text="The job's, when the run began.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="project",
            field=models.CharField(
                blank=True,
                db_index=True,
                default="",
                help_text="The job's, when the run began.",
                max_length=100,
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["project", "team", "group"], name="job_project"),
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
