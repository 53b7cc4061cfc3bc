"""The moves for the jobs that wait in Slurm or Kubernetes, ranked."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from core.models import Team
from core.pagination import DeferredJoinPaginator
from core.web.access import SignedIn
from core.web.pages import searched
from fleet.models import Cluster
from planner.advice import selectors
from planner.filters import Filter, choice

ROWS = 25


class AdviceFilter(Filter):
    cluster = forms.ModelChoiceField(Cluster.objects.all(), required=False, empty_label="All clusters")
    team = forms.ModelChoiceField(
        Team.objects.all(), required=False, to_field_name="slug", empty_label="All teams"
    )
    whose = choice("Submitted by anyone", [("mine", "Submitted by me")])
    by = choice("By hours saved", [("money", "By money saved")], label="Ranking")


def advice_page(request: SignedIn) -> HttpResponse:
    user, now, form = request.user, timezone.now(), AdviceFilter(request.GET)
    values = form.valid_values()
    if not user.sees_all_teams:
        form.fields["team"] = forms.ModelChoiceField(
            user.visible_teams(), required=False, to_field_name="slug", empty_label="All your teams"
        )
    if user.is_viewer:
        del form.fields["whose"]
    jobs = Q(job__team=values["team"]) if "team" in values else Q()
    jobs &= Q(job__submitted_by=user) if "whose" in values else Q()
    jobs &= Q(job__sites=values["cluster"].site_id) if "cluster" in values else Q()
    advice = searched(selectors.visible_advice(user).filter(jobs), request, ["key", "job__name"])
    ranked = selectors.ranked(advice, values.get("by", "hours"))
    clusters = list(Cluster.objects.all())
    context = {
        "filter": form,
        "page": DeferredJoinPaginator(ranked, ROWS).get_page(request.GET.get("page")),
        "totals": selectors.advised_totals(advice),
        "review": selectors.last_week(user, now, jobs),
        "clusters": clusters,
        "silent": [cluster for cluster in clusters if cluster.is_stale(now)],
        "filtered": any(value for name, value in request.GET.items() if name not in ("page", "by")),
    }
    return render(request, "planner/advice/list.html", context)
