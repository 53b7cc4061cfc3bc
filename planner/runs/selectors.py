from django.db.models import QuerySet

from core.models import User
from planner.models import Run


def visible_runs(user: User) -> QuerySet[Run]:
    runs = Run.objects.select_related("job", "team", "owner", "pool__site", "pool__gpu_type")
    return runs if user.sees_all_teams else runs.filter(team__in=user.team_ids)
