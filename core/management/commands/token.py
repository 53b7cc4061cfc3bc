from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandError

from core.models import User
from core.services.tokens import token_create


class Command(BaseCommand):
    help = "Print a new API token for a user. It is stored hashed, so it is shown only once."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--name", default="Command line", help="what the token is for")
        parser.add_argument("--demo", action="store_true", help="use the demo's data folder")

    def handle(self, *args: Any, user: str, name: str, demo: bool, **options: Any) -> None:
        owner = User.objects.filter(username=user, is_active=True).first()
        if owner is None:
            hint = "" if demo else " For a user of the demo, add --demo."
            raise CommandError(f"There is no active user named {user!r}.{hint}")
        self.stdout.write(token_create(owner, name=name[:100]))
