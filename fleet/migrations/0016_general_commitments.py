from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0015_unavailable_slices"),
    ]

    operations = [
        migrations.AlterField(
            model_name="commitment",
            name="kind",
            field=models.CharField(
                choices=[
                    ("reservation", "GPUs reserved for a term"),
                    ("spend", "Spend committed per hour"),
                    ("savings_plan", "AWS Savings Plan"),
                    ("reserved_instances", "AWS Reserved Instances"),
                    ("capacity_block", "AWS Capacity Block"),
                    ("runpod_savings_plan", "RunPod savings plan"),
                ],
                default="reservation",
                max_length=30,
            ),
        ),
    ]
