from datetime import timedelta

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone

from core.locks import writing
from core.models import Installation, Role, Team
from core.services import audit
from core.web.access import SignedIn, button, needs, require
from core.web.forms import RecordForm
from core.web.pages import editing, posted, submitted
from fleet.selectors import main_gpu_type
from planner.filters import PERIODS, chosen_days
from planner.jobs.forecasts import accuracy_of
from planner.models import MemberLimit, TopUp
from planner.teams.fairness import cost_today
from planner.teams.member_limits import limit_remove, limit_save
from planner.teams.people import GROUPINGS, member_standings, usage_by
from planner.teams.selectors import standings
from planner.teams.services import top_up_ask, top_up_decide


class TopUpForm(RecordForm[TopUp]):
    class Meta(RecordForm.Meta):
        model = TopUp
        fields = ["amount", "reason"]


class MemberLimitForm(RecordForm[MemberLimit]):
    class Meta(RecordForm.Meta):
        model = MemberLimit
        fields = ["max_gpus", "monthly_rent"]


def team_list(request: SignedIn) -> HttpResponse:
    rows = standings(request.user, chosen_days(request), timezone.now())
    context = {
        "standings": rows,
        "longest": max((max(row.entitled, row.used) for row in rows), default=0),
        "gpu_type": main_gpu_type(),
        "periods": PERIODS,
        "days": chosen_days(request),
        "fairness": cost_today(timezone.now()),
        "has_guarantees": any(row.team.guaranteed_percent for row in rows),
        "top_ups": TopUp.objects.filter(state=TopUp.State.ASKED, team__in=request.user.visible_teams()),
    }
    return render(request, "planner/teams/list.html", context)


def team_page(request: SignedIn, pk: int) -> HttpResponse:
    team = get_object_or_404(request.user.visible_teams(), pk=pk)
    if request.method == "POST":
        require(request.user, Role.LEAD)
    form = TopUpForm(posted(request), instance=TopUp(team=team))
    if submitted(form, lambda: top_up_ask(form.instance, by=request.user)):
        messages.success(request, "The top-up waits for an admin.")
        return redirect("team", pk)
    now = timezone.now()
    rows = standings(request.user, chosen_days(request), now)
    since = now - timedelta(days=chosen_days(request))
    context = {
        "team": team,
        "members": member_standings(team, request.user, now),
        "usage": {by: usage_by(by, team.runs.all(), since, now) for by in GROUPINGS},
        "accuracy": accuracy_of(team.pk),
        "standing": next(row for row in rows if row.team == team),
        "gpu_type": main_gpu_type(),
        "periods": PERIODS,
        "days": chosen_days(request),
        "form": form,
        "top_ups": team.top_ups.select_related("team", "asked_by", "decided_by")[:20],
    }
    return render(request, "planner/teams/team.html", context)


@needs(Role.LEAD)
def member_limits(request: SignedIn, pk: int, member: int) -> HttpResponse:
    back = reverse("team", args=[pk])
    with editing(request, Team, pk):
        team = get_object_or_404(request.user.visible_teams(), pk=pk)
        user = get_object_or_404(team.people, pk=member, role=Role.MEMBER)
        limit = team.member_limits.filter(user=user).first() or MemberLimit(team=team, user=user)
        form = MemberLimitForm(posted(request), instance=limit)
        form.fields["monthly_rent"].label = f"Maximum rent a month, {Installation.load().currency}"

        def store() -> None:
            if limit.max_gpus is not None or limit.monthly_rent is not None:
                limit_save(limit, by=request.user)
            elif limit.pk:
                limit_remove(limit, by=request.user)

        if submitted(form, store):
            messages.success(request, f"The limits of {user} are saved.")
            return redirect(back)
    about = "Jobs that have started go on. Others wait until they fit."
    return render(
        request, "core/form.html", {"form": form, "title": str(limit), "about": about, "back": back}
    )


@button(Role.LEAD)
def job_defaults(request: SignedIn, pk: int) -> str:
    with writing(Team, pk):
        team = get_object_or_404(request.user.visible_teams(), pk=pk)
        team.preemptible_by_default = "preemptible_by_default" in request.POST
        audit.save(team, by=request.user)
    return "The default is saved. It applies to new jobs."


@button(Role.ADMIN)
def decide(request: SignedIn, pk: int) -> str:
    top_up = get_object_or_404(TopUp, pk=pk)
    top_up_decide(top_up, approve="approve" in request.POST, by=request.user, now=timezone.now())
    return f"The top-up is {top_up.state}."
