from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.jobs import api, list_views, script_api, views

VIEWSETS: dict[str, type[ViewSetMixin]] = {"jobs": api.JobViewSet, "jobs/read-script": script_api.ScriptView}

urlpatterns = [
    path("jobs/", list_views.job_list, name="job-list"),
    path("jobs.csv", list_views.job_list_csv, name="job-list-csv"),
    path("jobs/add/", views.job_form, name="job-add"),
    path("jobs/preview/", views.job_preview, name="job-preview"),
    path("jobs/<id:pk>/", views.job_page, name="job"),
    path("jobs/<id:pk>/edit/", views.job_form, name="job-edit"),
    path("jobs/<id:pk>/preview/", views.job_preview, name="job-preview"),
    path("jobs/<id:pk>/cancel/", views.job_cancel, name="job-cancel"),
    path("jobs/<id:pk>/report/", views.job_report, name="job-report"),
    path("jobs/<id:pk>/undo-declines/", views.job_undo_declines, name="job-undo-declines"),
    path("jobs/<id:pk>/pin/", views.job_pin, name="job-pin"),
    path("jobs/<id:pk>/approve/", views.job_approve, name="job-approve"),
    path("jobs/<id:pk>/proposal/", views.job_proposal, name="job-proposal"),
]
