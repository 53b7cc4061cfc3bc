from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.sharing import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "shared-nodes": api.SharedNodesViewSet,
    "sharing-advice": api.SharingAdviceViewSet,
}
API_ROUTES = [path("jobs/<id:pk>/autoscaling/", api.AutoscalingView.as_view({"get": "retrieve"}))]
urlpatterns = [
    path("efficiency/sharing/", views.sharing_page, name="shared-nodes-list"),
    path("efficiency/sharing/add/", views.edit, name="shared-nodes-add"),
    path("efficiency/sharing/<id:pk>/", views.edit, name="shared-nodes-edit"),
    path("efficiency/sharing/<id:pk>/delete/", views.remove, name="shared-nodes-delete"),
    path("efficiency/sharing/<id:pk>/set-up/", views.set_up_page, name="shared-nodes-set-up"),
    path("efficiency/sharing/<id:pk>/set-up/<str:name>", views.set_up_file, name="shared-nodes-file"),
    path("jobs/<id:pk>/autoscaling/", views.autoscaling_page, name="job-autoscaling"),
]
