from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

# What is assumed of an estimate while its team has no history.
SPREAD = 0.4


def give_spread(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    jobs = apps.get_model("planner", "Job").objects.filter(closed_at=None)
    jobs.exclude(kind="inference").update(spread=SPREAD)


class Migration(migrations.Migration):
    dependencies = [("planner", "0023_run_time_forecasts")]

    operations = [migrations.RunPython(give_spread, migrations.RunPython.noop)]
