from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.teams import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "standings": api.StandingViewSet,
    "top-ups": api.TopUpViewSet,
    "fairness-costs": api.FairnessCostViewSet,
}
urlpatterns = [
    path("teams/", views.team_list, name="standings"),
    path("teams/<id:pk>/", views.team_page, name="team"),
    path("teams/<id:pk>/job-defaults/", views.job_defaults, name="team-job-defaults"),
    path("teams/top-ups/<id:pk>/decide/", views.decide, name="top-up-decide"),
]
