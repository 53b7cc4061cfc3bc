from argparse import ArgumentParser
from datetime import timedelta
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.utils import timezone

from core.models import User
from core.services.tokens import token_create, token_revoke

MOST_DAYS = 3650


class Command(BaseCommand):
    help = "Print a new API token for a user. It is stored hashed, so it is shown only once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--name", default="Command line", help="what the token is for")
        parser.add_argument("--demo", action="store_true", help="use the demo's data folder")
        either = parser.add_mutually_exclusive_group()
        either.add_argument("--days", type=int, help="until it expires; default: never")
        either.add_argument("--list", action="store_true", help="list the user's tokens instead")
        either.add_argument("--revoke", type=int, metavar="ID", help="revoke one of them instead")

    def handle(self, *args: Any, user: str, name: str, demo: bool, **options: Any) -> None:
        is_new = not options["list"] and options["revoke"] is None
        owner = User.objects.filter(username=user).first()
        if owner is None or (is_new and not owner.is_active):
            hint = "" if demo else " For a user of the demo, add --demo."
            raise CommandError(f"There is no active user named {user!r}.{hint}")
        if is_new:
            self._create(owner, name, options["days"])
        elif options["list"]:
            self._list(owner)
        elif token := owner.tokens.filter(pk=options["revoke"]).first():
            token_revoke(token, by=None)
            self.stdout.write(f"The token {token} no longer works.")
        else:
            raise CommandError(f"{owner} has no token {options['revoke']}. --list shows the ids.")

    def _create(self, owner: User, name: str, days: int | None) -> None:
        if days is not None and not 1 <= days <= MOST_DAYS:
            raise CommandError(f"--days must be from 1 to {MOST_DAYS}.")
        expires_at = timezone.now() + timedelta(days=days) if days else None
        self.stdout.write(token_create(owner, name=name[:100], expires_at=expires_at, by_owner=False))

    def _list(self, owner: User) -> None:
        for token in owner.tokens.all():
            end = f"{token.expires_at:%Y-%m-%d %H:%M} UTC" if token.expires_at else "never"
            state = "expired" if token.is_expired() else "expires"
            self.stdout.write(f"{token.pk}\t{token.name}\t{state} {end}")
