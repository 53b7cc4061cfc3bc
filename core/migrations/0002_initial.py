import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0001_initial"),
        ("fleet", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="team",
            name="home_site",
            field=models.ForeignKey(
                help_text="Where the team's data is.",
                on_delete=django.db.models.deletion.PROTECT,
                related_name="teams",
                to="fleet.site",
            ),
        ),
        migrations.AddField(
            model_name="channel",
            name="team",
            field=models.ForeignKey(
                blank=True,
                help_text="It gets the news of this team's jobs. Without a team, it gets the planners' news.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                to="core.team",
            ),
        ),
        migrations.AddField(
            model_name="user",
            name="teams",
            field=models.ManyToManyField(
                blank=True,
                help_text="A team lead sees and manages these teams' jobs.",
                related_name="leads",
                to="core.team",
            ),
        ),
        migrations.AddField(
            model_name="upload",
            name="user",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddIndex(
            model_name="notification",
            index=models.Index(fields=["user", "read_at"], name="core_notifi_user_id_bd2d4b_idx"),
        ),
    ]
