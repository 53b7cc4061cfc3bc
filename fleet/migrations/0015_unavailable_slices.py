from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("fleet", "0014_one_connection")]

    operations = [
        migrations.AddField(
            model_name="sharednodes",
            name="unavailable",
            field=models.JSONField(blank=True, default=dict, editable=False),
        ),
    ]
