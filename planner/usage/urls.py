from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.usage import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "use": api.UseViewSet,
    "right-sizing": api.RightSizingViewSet,
    "speed-corrections": api.SpeedCorrectionViewSet,
    "idle-costs": api.IdleCostViewSet,
    "metric-sources": api.MetricSourceViewSet,
}
urlpatterns = [
    path("efficiency/", views.efficiency, name="efficiency"),
    path("efficiency/speeds/<id:pk>/apply/", views.correct_speed, name="speed-correct"),
    *views.IDLE_COSTS.urls("efficiency/costs"),
    *views.SOURCES.urls("efficiency/sources"),
]
