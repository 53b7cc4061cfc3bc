from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.dispatch import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "launches": api.LaunchViewSet,
    "runner-reports": api.RunnerReportViewSet,
    "alarms": api.AlarmViewSet,
    "backends": api.BackendViewSet,
    "team-mappings": api.TenancyViewSet,
    "storage-roots": api.StorageRootViewSet,
}
API_ROUTES = [path("launch-rules/", api.LaunchRulesView.route())]

urlpatterns = [
    path("jobs/<id:pk>/launch/<slug:kind>/", views.launch_file, name="job-launch"),
    path("jobs/<id:pk>/launch/", views.launch_request_page, name="job-sending"),
    path("launches/", views.launch_list, name="launch-list"),
    path("launches/<id:pk>/", views.launch_page, name="launch"),
    path("launches/<id:pk>/discard-disks/", views.discard_disks, name="launch-discard-disks"),
    path("launches/<id:pk>/keep-disks/", views.keep_disks, name="launch-keep-disks"),
    path("launches/switch/", views.switch, name="launch-switch"),
    path("launches/example.py", views.example_job, name="example-job"),
    path("launches/runner.py", views.runner_file, name="runner-file"),
    path("launches/alarms/", views.alarm_list, name="alarm-list"),
    path("launches/alarms/<id:pk>/seen/", views.acknowledge, name="alarm-acknowledge"),
    path("launches/back-ends/<id:pk>/state/", views.backend_page, name="backend"),
    path("launches/back-ends/<id:pk>/prices/", views.refresh_prices, name="backend-prices"),
    path("launches/back-ends/<id:pk>/account.yaml", views.kubernetes_account, name="dispatcher-account"),
    path("launches/pools/<id:pk>/resume/", views.resume_pool, name="pool-resume"),
    path("launches/rules/", views.launch_rules, name="launch-rules"),
]
