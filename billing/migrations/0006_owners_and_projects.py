import django.db.models.deletion
from django.apps.registry import Apps
from django.conf import settings
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import F


def fill(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Closed months stay as they were closed. Open invoices are matched again, which finds their owners."""
    apps.get_model("billing", "ClosedMonth").objects.update(is_itemized=False)
    results = apps.get_model("billing", "Reconciliation").objects
    for pk in list(results.values_list("pk", flat=True)):
        result = results.filter(pk=pk)
        rows = result.values_list("spend", flat=True).get()
        result.update(spend=[[day, team, None, "", *rest] for day, team, *rest in rows])
    invoices = apps.get_model("billing", "Invoice").objects.filter(state="current", is_frozen=False)
    invoices.update(stale_marks=F("stale_marks") + 1)


class Migration(migrations.Migration):
    dependencies = [
        ("billing", "0005_plain_labels"),
        ("planner", "0027_owners_and_projects_of_runs"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="chargebackentry",
            name="owner",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="chargebackentry",
            name="project",
            field=models.CharField(blank=True, default="", max_length=100),
        ),
        migrations.AddField(
            model_name="closedmonth",
            name="is_itemized",
            field=models.BooleanField(default=True, help_text="Its entries name owners and projects."),
        ),
        migrations.AddField(
            model_name="reconciliation",
            name="itemized",
            field=models.JSONField(
                default=list, help_text="Team id, owner id, project, amount: parts of the teams' chargeback."
            ),
        ),
        migrations.AlterField(
            model_name="reconciliation",
            name="spend",
            field=models.JSONField(
                help_text="Day, team id, owner id, project, kind of job, GPU type, purchase, billed, amortized."
            ),
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
