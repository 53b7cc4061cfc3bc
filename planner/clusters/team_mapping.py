"""Assigns the jobs that were submitted straight to a scheduler to teams, by their accounts."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from django.db import transaction
from django.db.models import F, Q, QuerySet

from core.models import Team
from fleet.models import Cluster
from planner.models import Job, Run, SchedulerJob
from planner.plans.replan_requests import request_replan
from planner.runs import unit_of_work
from planner.states import OPEN_RUN_STATES

# Scheduler jobs that have an account but no team, because they were stored before teams were recorded.
UNASSIGNED = Q(team=None, job__is_external=True) & ~Q(account="")
UNMAPPED = "These accounts have no team"
# For so long after a cluster's first sync, a change of its mappings is a correction of its imported history.
SET_UP_PERIOD = timedelta(days=7)


@dataclass(frozen=True)
class AccountTeams:
    """`mapped` has the team ids by account or namespace."""

    mapped: dict[str, int]
    default: int

    @classmethod
    def of(cls, cluster: Cluster) -> Self:
        by_slug = dict(Team.objects.values_list("slug", "pk"))
        mapped = dict(cluster.accounts.values_list("name", "team"))
        lower_case = {name.lower(): team for name, team in mapped.items()}  # as both schedulers report them
        return cls(by_slug | lower_case | mapped, cluster.default_team_id)

    def team_of(self, account: str) -> int:
        return self.mapped.get(account, self.default)


@transaction.atomic
def follow_accounts(cluster: Cluster, *, now: datetime) -> None:
    """Moves external jobs to the teams that their accounts have now."""
    unit_of_work.lock()
    teams = AccountTeams.of(cluster)
    external = cluster.scheduler_jobs.filter(job__is_external=True)
    unrecorded = external.filter(UNASSIGNED)
    unrecorded.filter(job__team=teams.default).update(team=teams.default, was_mapped=False)
    for account in set(unrecorded.values_list("account", flat=True)):
        unrecorded.filter(account=account).update(team=teams.team_of(account), was_mapped=True)
    guessed = Q(was_mapped=False)
    if cluster.first_synced_at and now < cluster.first_synced_at + SET_UP_PERIOD:
        guessed |= Q(ended_at__lt=cluster.first_synced_at)
    for account, team_id in set(external.exclude(team=None).values_list("account", "team").distinct()):
        if team_id != teams.team_of(account):
            _move(external.filter(account=account, team=team_id), team_id, teams.team_of(account), guessed)
            # The next sync warns again if any are left.
            kept = [each for each in cluster.warnings if not each.startswith(UNMAPPED)]
            Cluster.objects.filter(pk=cluster.pk).update(warnings=kept)
            request_replan("Outside jobs moved to another team", by=None, now=now)
    ongoing = external.filter(ended_at=None)
    ongoing.filter(account__in=teams.mapped).update(was_mapped=True)
    ongoing.exclude(account__in=teams.mapped).update(was_mapped=False)


def _move(scheduler_jobs: QuerySet[SchedulerJob], old: int, new: int, is_guessed: Q) -> None:
    """Moves jobs to the team `new`, except those that someone has already given to another team.

    A run that ended under a mapping keeps its payer. Without a mapping, the default team was only a guess.
    """
    jobs = Job.objects.filter(pk__in=scheduler_jobs.values("job"), team=old)
    guessed = scheduler_jobs.filter(is_guessed).values("job")
    runs = Run.objects.filter(Q(state__in=OPEN_RUN_STATES) | Q(job__in=guessed), job__in=jobs, team=old)
    runs.update(team=new, reservation_id=None)
    jobs.update(team=new, revision=F("revision") + 1)
    scheduler_jobs.update(team=new)
