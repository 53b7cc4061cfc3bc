from typing import Any

from django.db import migrations, models


def reassign_outside_jobs(apps: Any, schema_editor: Any) -> None:
    """Mappings for launching now serve observing too. The next sync moves the jobs that have no team."""
    mappings = apps.get_model("fleet", "TeamMapping").objects.exclude(cluster=None).exclude(backend=None)
    unmapped = apps.get_model("planner", "SchedulerJob").objects.filter(
        was_mapped=False, job__is_external=True
    )
    for cluster_id, name, team_id in mappings.values_list("cluster", "name", "team"):
        unmapped.filter(cluster=cluster_id, account=name).exclude(team=team_id).update(team=None)
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.connection.check_constraints()


class Migration(migrations.Migration):
    dependencies = [("planner", "0028_job_logs"), ("fleet", "0014_one_connection")]

    operations = [
        migrations.AddField(
            "launch",
            "holds_until",
            models.DateTimeField(help_text="The end of the hold on its job or its pool.", null=True),
        ),
        migrations.RunPython(reassign_outside_jobs, migrations.RunPython.noop),
    ]
