from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0009_plain_labels"),
    ]

    operations = [
        migrations.AddField(
            model_name="team",
            name="preemptible_by_default",
            field=models.BooleanField(
                default=False, help_text="For new jobs with checkpoints that do not say."
            ),
        ),
    ]
