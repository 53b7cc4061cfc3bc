from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("planner", "0006_long_lists")]

    operations = [
        migrations.RemoveIndex(model_name="job", name="job_members"),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("group__isnull", False)),
                fields=["group", "closed_at"],
                name="job_of_group",
            ),
        ),
    ]
