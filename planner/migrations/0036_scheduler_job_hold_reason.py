from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("planner", "0035_advice_on_kept_gpus"),
    ]

    operations = [
        migrations.AddField(
            model_name="schedulerjob",
            name="hold_reason",
            field=models.CharField(
                blank=True,
                default="",
                help_text="While it is held, in the scheduler's words.",
                max_length=200,
            ),
        ),
    ]
