from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("planner", "0018_plain_labels")]

    operations = [
        migrations.RenameField("job", "is_foreign", "is_external"),
        migrations.AlterModelTable("sighting", "planner_sighting"),
        migrations.RenameModel("Sighting", "SchedulerJob"),
        migrations.AlterField(
            "schedulerjob",
            "cluster",
            models.ForeignKey("fleet.cluster", models.CASCADE, related_name="scheduler_jobs"),
        ),
        migrations.AlterField(
            "schedulerjob",
            "job",
            models.ForeignKey("planner.job", models.CASCADE, related_name="scheduler_jobs"),
        ),
    ]
