from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.capacity import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {"capacity-plans": api.CapacityPlanViewSet}

urlpatterns = [
    path("capacity/", views.plan_list, name="capacity-plan-list"),
    path("capacity/add/", views.plan_ask, name="capacity-plan-add"),
    path("capacity/compare/", views.plan_comparison, name="capacity-plan-compare"),
    path("capacity/<id:pk>/", views.plan_page, name="capacity-plan"),
    path("capacity/<id:pk>/export/", views.plan_export, name="capacity-plan-export"),
    path("capacity/<id:pk>/delete/", views.plan_delete, name="capacity-plan-delete"),
]
