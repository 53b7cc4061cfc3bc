from typing import Any

from django.conf import settings
from django.db import migrations, models


def recognize_demo(apps: Any, editor: Any) -> None:
    """An earlier demo has only its marker file, and its three users, who have no passwords."""
    demo_users = apps.get_model("core", "User").objects.filter(
        username__in=["lead", "planner", "admin"], password__startswith="!"
    )
    is_marked = editor.connection.vendor == "sqlite" and (settings.DATA_FOLDER / "demo-day").exists()
    if is_marked and demo_users.count() == 3:
        apps.get_model("core", "Installation").objects.update(is_demo=True)


class Migration(migrations.Migration):
    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
        ("core", "0003_teams_and_workflows"),
    ]

    operations = [
        migrations.AddField(
            model_name="apitoken",
            name="expires_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="changerecord",
            name="address",
            field=models.CharField(
                blank=True, default="", help_text="The caller's, for sign-ins.", max_length=45
            ),
        ),
        migrations.AddField(
            model_name="installation",
            name="is_demo",
            field=models.BooleanField(default=False, editable=False),
        ),
        migrations.AddField(
            model_name="user",
            name="oidc_identity",
            field=models.TextField(
                blank=True, default="", editable=False, help_text="The provider's issuer and subject."
            ),
        ),
        migrations.AddIndex(
            model_name="changerecord",
            index=models.Index(fields=["action", "at"], name="core_change_action_1fab3b_idx"),
        ),
        migrations.AddIndex(
            model_name="changerecord",
            index=models.Index(fields=["object_type"], name="core_change_object__090675_idx"),
        ),
        migrations.AddConstraint(
            model_name="user",
            constraint=models.UniqueConstraint(
                condition=models.Q(("oidc_identity", ""), _negated=True),
                fields=("oidc_identity",),
                name="one_user_per_identity",
            ),
        ),
        migrations.RunPython(recognize_demo, migrations.RunPython.noop),
    ]
