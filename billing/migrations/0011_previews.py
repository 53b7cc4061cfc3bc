from typing import Any

from django.db import migrations, models


def note_providers_names(apps: Any, schema_editor: Any) -> None:
    invoices = apps.get_model("billing", "Invoice").objects.using(schema_editor.connection.alias)
    for provider_id, name in set(invoices.values_list("provider", "provider__name")):
        invoices.filter(provider=provider_id).update(provider_name=name)


class Migration(migrations.Migration):
    dependencies = [("billing", "0010_chargeback_totals")]

    operations = [
        migrations.RemoveField(model_name="batch", name="sample"),
        migrations.AddField(
            model_name="source",
            name="staged",
            field=models.TextField(
                blank=True, default="", help_text="JSON: what was read, until it is imported."
            ),
        ),
        migrations.AddField(
            model_name="source",
            name="upload_key",
            field=models.UUIDField(help_text="Of the upload whose preview has read it.", null=True),
        ),
        migrations.AddField(
            model_name="invoice",
            name="provider_name",
            field=models.CharField(
                blank=True, default="", help_text="What the provider was called then.", max_length=200
            ),
        ),
        migrations.RunPython(note_providers_names, migrations.RunPython.noop),
    ]
