from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("planner", "0020_price_of_waiting"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="preemptible",
            field=models.BooleanField(
                blank=True,
                help_text="With checkpoints, it may be paused for urgent work, and moved between own GPUs and spot.",
                null=True,
            ),
        ),
    ]
