import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("billing", "0001_initial"),
        ("core", "0001_initial"),
        ("fleet", "0001_initial"),
        ("planner", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="billrule",
            name="provider",
            field=models.ForeignKey(
                blank=True,
                help_text="Empty: all.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="fleet.provider",
            ),
        ),
        migrations.AddField(
            model_name="billrule",
            name="team",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="core.team",
            ),
        ),
        migrations.AddField(
            model_name="chargebackentry",
            name="provider",
            field=models.ForeignKey(
                help_text="Null: own GPUs.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="fleet.provider",
            ),
        ),
        migrations.AddField(
            model_name="chargebackentry",
            name="team",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="core.team"
            ),
        ),
        migrations.AddField(
            model_name="closedmonth",
            name="user",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="chargebackentry",
            name="closed",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="entries", to="billing.closedmonth"
            ),
        ),
        migrations.AddField(
            model_name="decision",
            name="provider",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="+", to="fleet.provider"
            ),
        ),
        migrations.AddField(
            model_name="decision",
            name="user",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="internalrate",
            name="gpu_type",
            field=models.OneToOneField(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="fleet.gputype",
                verbose_name="GPU type",
            ),
        ),
        migrations.AddField(
            model_name="invoice",
            name="provider",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="invoices", to="fleet.provider"
            ),
        ),
        migrations.AddField(
            model_name="batch",
            name="invoice",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="batches",
                to="billing.invoice",
            ),
        ),
        migrations.AddField(
            model_name="item",
            name="batch",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.DO_NOTHING, related_name="items", to="billing.batch"
            ),
        ),
        migrations.AddField(
            model_name="match",
            name="run",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="+", to="planner.run"
            ),
        ),
        migrations.AddField(
            model_name="reconciliation",
            name="invoice",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="reconciliations",
                to="billing.invoice",
            ),
        ),
        migrations.AddField(
            model_name="match",
            name="reconciliation",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="matches",
                to="billing.reconciliation",
            ),
        ),
        migrations.AddField(
            model_name="entry",
            name="reconciliation",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="entries",
                to="billing.reconciliation",
            ),
        ),
        migrations.AddField(
            model_name="source",
            name="user",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="rawblock",
            name="source",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="billing.source",
            ),
        ),
        migrations.AddField(
            model_name="batch",
            name="source",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="batches", to="billing.source"
            ),
        ),
        migrations.AddField(
            model_name="subject",
            name="reconciliation",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="subjects",
                to="billing.reconciliation",
            ),
        ),
        migrations.AddConstraint(
            model_name="decision",
            constraint=models.UniqueConstraint(
                fields=("provider", "month", "subject_key"), name="one_decision"
            ),
        ),
        migrations.AddConstraint(
            model_name="invoice",
            constraint=models.UniqueConstraint(
                condition=models.Q(("state", "current")),
                fields=("series", "basis"),
                name="one_current_version",
            ),
        ),
        migrations.AddConstraint(
            model_name="reconciliation",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_current", True)), fields=("invoice",), name="one_reconciliation"
            ),
        ),
        migrations.AddIndex(
            model_name="entry",
            index=models.Index(
                fields=["reconciliation", "subject_key"], name="billing_ent_reconci_768211_idx"
            ),
        ),
        migrations.AddConstraint(
            model_name="rawblock",
            constraint=models.UniqueConstraint(fields=("source", "number"), name="one_block"),
        ),
        migrations.AddConstraint(
            model_name="subject",
            constraint=models.UniqueConstraint(fields=("reconciliation", "key"), name="one_subject"),
        ),
    ]
