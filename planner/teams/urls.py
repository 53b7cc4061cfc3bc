from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.teams import api, people_api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "standings": api.StandingViewSet,
    "top-ups": api.TopUpViewSet,
    "member-limits": people_api.MemberLimitViewSet,
    "team-usage": people_api.TeamUsageViewSet,
    "fairness-costs": api.FairnessCostViewSet,
}
urlpatterns = [
    path("teams/", views.team_list, name="standings"),
    path("teams/<id:pk>/", views.team_page, name="team"),
    path("teams/<id:pk>/job-defaults/", views.job_defaults, name="team-job-defaults"),
    path("teams/<id:pk>/members/<id:member>/", views.member_limits, name="member-limits"),
    path("teams/top-ups/<id:pk>/decide/", views.decide, name="top-up-decide"),
]
