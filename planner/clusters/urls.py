from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from fleet.models import Backend
from planner.clusters import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "clusters": api.ClusterViewSet,
    "accounts": api.AccountViewSet,
    "backends": api.BackendViewSet,
    "team-mappings": api.TenancyViewSet,
    "slurm-reports": api.SlurmReportViewSet,
}

urlpatterns = [
    path("fleet/clusters/<id:pk>/state/", views.connection_page, name="cluster"),
    path("fleet/clusters/<id:pk>/test/", views.run_test, name="cluster-test"),
    path("launches/back-ends/<id:pk>/state/", views.connection_page, {"part": Backend}, name="backend"),
    path("launches/back-ends/<id:pk>/test/", views.run_test, {"part": Backend}, name="backend-test"),
    path("fleet/clusters/<id:pk>/sync/", views.sync_now, name="cluster-sync"),
    path("fleet/clusters/set-up/<slug:kind>/", views.setup_file, name="cluster-set-up"),
    path("plans/reality/", views.adherence_page, name="adherence"),
]
