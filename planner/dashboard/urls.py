from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.dashboard import api
from planner.dashboard.views import actions, daily_plan, queue

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "do-next": api.DoNextViewSet,
    "days": api.DayViewSet,
}

urlpatterns = [
    path("", daily_plan.daily_plan, name="daily-plan"),
    path("plan.csv", daily_plan.daily_csv, name="daily-csv"),
    path("fleet/", daily_plan.fleet_map, name="fleet-map"),
    path("upcoming/", queue.upcoming, name="upcoming"),
    path("do-next/", actions.do_next, name="do-next"),
    path("do-next/feed/", actions.new_feed, name="new-feed"),
    path("do-next/feed/<slug:secret>.ics", actions.feed, name="feed"),
    path("do-next/<slug:key>/", actions.answer, name="chore-answer"),
]
