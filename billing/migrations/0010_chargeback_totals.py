from datetime import date
from decimal import Decimal
from typing import Any

import django.db.models.deletion
from dateutil.relativedelta import relativedelta
from django.db import migrations, models


def freeze_rates(apps: Any, schema_editor: Any) -> None:
    """Give each closed month the last stored rates up to its end, so that later ones change nothing."""
    rates = apps.get_model("fleet", "ExchangeRate").objects.order_by("-day")
    own = apps.get_model("core", "Installation").objects.values_list("currency", flat=True).first()

    def per_euro(currency: str, last: date) -> tuple[Decimal, date] | None:
        stored = rates.filter(currency=currency, day__lte=last).values_list("per_euro", "day")
        return (Decimal(1), last) if currency == "EUR" else stored.first()

    for closed in apps.get_model("billing", "ClosedMonth").objects.all():
        last = closed.month + relativedelta(months=1, days=-1)
        for currency in set(closed.entries.values_list("currency", flat=True)) - {own}:
            if (source := per_euro(currency, last)) and (target := per_euro(own, last)):
                factor, day = target[0] / source[0], min(source[1], target[1])
                note = f"1 {currency} = {factor:.6g} {own}, at the rate of {day}"
                closed.exchange_rates[currency] = {"factor": str(factor), "note": note, "day": str(day)}
        closed.save(update_fields=["exchange_rates"])


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0015_unavailable_slices"),
        ("billing", "0009_stored_disputes_and_rules"),
    ]

    operations = [
        migrations.AddField(
            model_name="chargebackentry",
            name="invoice",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="billing.invoice"
            ),
        ),
        migrations.AddField(
            model_name="closedmonth",
            name="exchange_rates",
            field=models.JSONField(default=dict, help_text="By currency: the factor, its day and a note."),
        ),
        migrations.AddField(
            model_name="closedmonth",
            name="usage",
            field=models.JSONField(
                help_text="GPU hours by payer and GPU type. Null: not recorded.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="chargebackentry",
            name="remainder",
            field=models.CharField(blank=True, max_length=40),
        ),
        migrations.RunPython(freeze_rates, migrations.RunPython.noop),
    ]
