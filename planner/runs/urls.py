from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.runs import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {"runs": api.RunViewSet}

urlpatterns = [
    path("runs/", views.run_list, name="run-list"),
    path("runs/review/", views.review, name="run-review"),
]
