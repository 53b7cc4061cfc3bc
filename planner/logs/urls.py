from django.urls import URLPattern, path
from rest_framework.viewsets import ViewSetMixin

from planner.logs import api

VIEWSETS: dict[str, type[ViewSetMixin]] = {}
API_ROUTES = [path("jobs/<id:pk>/log/", api.JobLogView.as_view(), name="api-job-log")]

urlpatterns: list[URLPattern] = []
