from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.advice import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {"advice": api.AdviceViewSet}

urlpatterns = [path("advice/", views.advice_page, name="advice")]
