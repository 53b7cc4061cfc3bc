from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("fleet", "0013_stored_servers_keep_large_jobs")]

    operations = [
        migrations.AddField(
            model_name="sharednodes",
            name="unavailable",
            field=models.JSONField(blank=True, default=dict, editable=False),
        ),
    ]
