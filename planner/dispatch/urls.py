from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.dispatch import api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "launches": api.LaunchViewSet,
    "runner-reports": api.RunnerReportViewSet,
    "alarms": api.AlarmViewSet,
    "storage-roots": api.StorageRootViewSet,
}
API_ROUTES = [
    path("launch-rules/", api.LaunchRulesView.route()),
    path("jobs/<id:pk>/holds/", api.HoldViewSet.as_view({"get": "holds"})),
    path("jobs/<id:pk>/lift-hold/", api.HoldViewSet.as_view({"post": "lift_hold"})),
]

urlpatterns = [
    path("jobs/<id:pk>/launch/<slug:kind>/", views.launch_file, name="job-launch"),
    path("jobs/<id:pk>/launch/", views.launch_request_page, name="job-sending"),
    path("jobs/<id:pk>/lift-hold/", views.lift_hold, name="job-lift-hold"),
    path("launches/", views.launch_list, name="launch-list"),
    path("launches/<id:pk>/", views.launch_page, name="launch"),
    path("launches/<id:pk>/discard-disks/", views.discard_disks, name="launch-discard-disks"),
    path("launches/<id:pk>/keep-disks/", views.keep_disks, name="launch-keep-disks"),
    path("launches/switch/", views.switch, name="launch-switch"),
    path("launches/example.py", views.example_job, name="example-job"),
    path("launches/runner.py", views.runner_file, name="runner-file"),
    path("launches/alarms/", views.alarm_list, name="alarm-list"),
    path("launches/alarms/<id:pk>/seen/", views.acknowledge, name="alarm-acknowledge"),
    path("launches/back-ends/<id:pk>/prices/", views.refresh_prices, name="backend-prices"),
    path("launches/back-ends/<id:pk>/account.yaml", views.kubernetes_account, name="dispatcher-account"),
    path("launches/pools/<id:pk>/resume/", views.resume_pool, name="pool-resume"),
    path("launches/rules/", views.launch_rules, name="launch-rules"),
]
