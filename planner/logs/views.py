from django import forms
from django.http import Http404, HttpResponse, HttpResponseBadRequest
from django.shortcuts import render

from core.errors import Conflict
from core.web.access import SignedIn
from core.web.pages import attachment
from planner.logs.selectors import job_with_log, log_read, whole_log
from planner.models import Job


class OffsetForm(forms.Form):
    offset = forms.IntegerField(min_value=0, required=False)


def log_part(request: SignedIn, pk: int) -> HttpResponse:
    """What the job's page appends to its log."""
    job, form = _job(request, pk), OffsetForm(request.GET)
    if not form.is_valid():
        return HttpResponseBadRequest("The offset must be a whole number, from 0.")
    log = log_read(job, form.cleaned_data["offset"] or 0)
    return render(request, "planner/log_update.html", {"job": job, "log": log})


def log_file(request: SignedIn, pk: int) -> HttpResponse:
    return attachment(f"job-{pk}.log.txt", whole_log(_job(request, pk)))


def _job(request: SignedIn, pk: int) -> Job:
    try:
        return job_with_log(request.user, pk)
    except Conflict as conflict:
        raise Http404(str(conflict)) from None
