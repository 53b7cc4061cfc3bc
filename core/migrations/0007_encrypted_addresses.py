from typing import Any

import django.core.validators
from django.db import migrations

import core.encryption
import core.models.notifications

COLUMNS = {"channel": "address", "delivery": "body"}


def encrypt(apps: Any, editor: Any) -> None:
    for model, column in COLUMNS.items():
        for row in apps.get_model("core", model).objects.all():
            row.save(update_fields=[column])


def decrypt(apps: Any, editor: Any) -> None:
    for model, column in COLUMNS.items():
        for pk, text in apps.get_model("core", model).objects.values_list("pk", column):
            editor.execute(f"UPDATE core_{model} SET {column} = %s WHERE id = %s", [text, pk])


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0006_session_salt"),
    ]

    operations = [
        migrations.AlterField(
            model_name="channel",
            name="address",
            field=core.encryption.EncryptedTextField(
                help_text="An Apprise address: jsons://host/path, slack://…, mailtos://… and many more. "
                "It is never shown again.",
                max_length=1000,
                validators=[
                    core.models.notifications.apprise_address,
                    django.core.validators.MaxLengthValidator(1000),
                ],
            ),
        ),
        migrations.AlterField(
            model_name="delivery",
            name="body",
            field=core.encryption.EncryptedTextField(),
        ),
        migrations.RunPython(encrypt, decrypt),
    ]
