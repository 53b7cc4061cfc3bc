"""Links a scheduler's users to people. One without an account gets a stand-in, which cannot sign in."""

import secrets
from collections import defaultdict
from functools import cached_property

from django.contrib.auth.hashers import make_password
from django.db import transaction

from core.models import Role, User
from planner.models import Job, Run
from planner.runs import unit_of_work


class People:
    """Reads the users once, however many jobs it is given. Writing needs the planning lock."""

    def __init__(self) -> None:
        self._owners: dict[str, int | None] = {"": None}

    def account_id(self, name: str) -> int | None:
        """By Unix user, else user name, else e-mail address. What several accounts share names nobody."""
        for key in (("unix_user", name), ("username", name.casefold()), ("email", name.casefold())):
            found = self._accounts.get(key, [])
            found = [user for user in found if user.is_active] or found
            if len(found) == 1:
                return found[0].pk
        return None

    def owner_id(self, name: str) -> int | None:
        if name not in self._owners:
            self._owners[name] = self.account_id(name) or _stand_in(name).pk
        return self._owners[name]

    def give(self, job_id: int, name: str, project: str) -> None:
        """Names the owner and project of an outside job that was recorded without them, and of its runs."""
        job = Job.objects.filter(pk=job_id, is_external=True)
        job.filter(submitted_by=None).update(submitted_by=self.owner_id(name))
        job.filter(project="").update(project=project)
        runs = Run.objects.filter(job__in=job)
        runs.filter(owner=None).update(owner=self.owner_id(name))
        runs.filter(project="").update(project=project)

    @cached_property
    def _accounts(self) -> dict[tuple[str, str], list[User]]:
        accounts = defaultdict(list)
        for user in User.objects.only("unix_user", "username", "email", "is_active"):
            accounts["unix_user", user.unix_user].append(user)
            accounts["username", user.username.casefold()].append(user)
            accounts["email", user.email.casefold()].append(user)
        return accounts


def _stand_in(name: str) -> User:
    if known := User.with_stand_ins.filter(scheduler_name=name, successor=None).first():
        return known
    username = name
    while User.with_stand_ins.filter(username=username).exists():  # An earlier stand-in may have it.
        username = f"{name[:120]} ({secrets.token_hex(2)})"
    return User.with_stand_ins.create(
        username=username,
        scheduler_name=name,
        role=Role.MEMBER,
        is_active=False,
        password=make_password(None),
    )


def follow_people() -> None:
    """Gives each stand-in's jobs and runs to the account that now matches it. Closed months keep its name."""
    people = People()
    for stand_in in User.with_stand_ins.filter(successor=None).exclude(scheduler_name=""):
        if account_id := people.account_id(stand_in.scheduler_name):
            with transaction.atomic():
                unit_of_work.lock()
                Job.objects.filter(submitted_by=stand_in).update(submitted_by=account_id)
                Run.objects.filter(owner=stand_in).update(owner=account_id)
                User.with_stand_ins.filter(pk=stand_in.pk).update(successor=account_id)
