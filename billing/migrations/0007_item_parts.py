from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("billing", "0006_owners_and_projects")]

    operations = [
        migrations.AddField(
            "item",
            "is_host",
            models.BooleanField(
                default=False,
                help_text="A machine's cores or memory, where they are billed apart from its GPUs.",
            ),
        ),
        migrations.AddField(
            "item",
            "part",
            models.TextField(
                default="",
                help_text="The attached disk that it is for, or who has this share of a split charge.",
            ),
        ),
    ]
