from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.logs import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {}
API_ROUTES = [path("jobs/<id:pk>/log/", api.JobLogView.as_view(), name="api-job-log")]

urlpatterns = [
    path("jobs/<id:pk>/log/", views.log_part, name="job-log"),
    path("jobs/<id:pk>/log.txt", views.log_file, name="job-log-file"),
]
