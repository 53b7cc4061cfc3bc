"""Whose costs a report covers."""

from dataclasses import dataclass
from functools import cached_property

from core.models import User

NO_OWNER, NO_PROJECT = "No owner", "No project"


@dataclass(frozen=True)
class PayerFilter:
    """Of the teams that the user sees. `owner` is a user name, and an empty value means any."""

    user: User
    team_id: int | None = None
    owner: str = ""
    project: str = ""

    @cached_property
    def usernames(self) -> dict[int | None, str]:
        people = User.with_stand_ins.values_list("pk", "scheduler_name", "username")
        return {pk: scheduler_name or username for pk, scheduler_name, username in people}

    def admits(self, team_id: int | None, owner_id: int | None, project: str) -> bool:
        return (
            (self.user.sees_all_teams or team_id in self.user.team_ids)
            and self.team_id in (None, team_id)
            and (not self.owner or self.owner == self.usernames.get(owner_id))
            and self.project in ("", project)
        )

    @property
    def admits_all(self) -> bool:
        return self.user.sees_all_teams and not (self.team_id or self.owner or self.project)
