from typing import Any

from axes.utils import reset as lift_blocks
from django.contrib.auth.management.commands import changepassword

from core.models import User
from core.services import changes


class Command(changepassword.Command):
    """Django's, with an entry in the audit log."""

    def handle(self, *args: Any, **options: Any) -> str | None:
        before = dict(User.objects.values_list("pk", "password"))
        message = super().handle(*args, **options)
        for user in User.objects.filter(pk__in=before):
            if user.password != before[user.pk]:
                lift_blocks(username=user.username)
                changes.log_access("password changed", user, by=None)
        return message
