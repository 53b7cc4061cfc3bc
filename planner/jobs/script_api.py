"""The route behind `gpuplan submit`, so that there is one parser of sbatch scripts."""

from typing import Any

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ApiView, StrictSerializer
from core.models import Installation, Role
from planner.jobs.submissions import read_submission
from planner.jobs.validation import MAX_COMMAND_LENGTH
from planner.models import Job


def _words(help_text: str) -> serializers.ListField:
    word = serializers.CharField(allow_blank=True, trim_whitespace=False, max_length=MAX_COMMAND_LENGTH)
    return serializers.ListField(child=word, default=list, max_length=1000, help_text=help_text)


class ScriptSerializer(StrictSerializer):
    script = serializers.CharField(
        default=None,
        allow_null=True,
        trim_whitespace=False,
        max_length=MAX_COMMAND_LENGTH,
        help_text="The text of an sbatch script.",
    )
    arguments = _words("The script's.")
    options = _words("As on sbatch's command line, such as --time=2:00:00. They win over the script's.")
    job = serializers.DictField(default=dict, help_text="A job's fields. They win over both.")
    name = serializers.CharField(
        default="", allow_blank=True, help_text="For a job that gets none otherwise."
    )
    directory = serializers.CharField(default="", allow_blank=True, help_text="Where it is submitted from.")


class IgnoredOptionSerializer(StrictSerializer):
    option = serializers.CharField()
    reason = serializers.CharField()


class SubmissionSerializer(StrictSerializer):
    job = serializers.DictField(help_text="For `jobs/preview/` and `jobs/`, which validate it.")
    slurm_only = serializers.ListField(
        child=serializers.CharField(), help_text="Options that take effect on Slurm, and nowhere else."
    )
    ignored = IgnoredOptionSerializer(many=True)
    notes = serializers.ListField(child=serializers.CharField())
    currency = serializers.CharField(help_text="Of a preview's costs.")


class ScriptView(ApiView[Job]):
    queryset = Job.objects.none()
    serializer_class = ScriptSerializer
    write_role = Role.MEMBER

    @extend_schema(
        summary="Make a job's fields from an sbatch script; nothing is saved",
        responses={200: SubmissionSerializer},
    )
    def create(self, request: Request, **options: Any) -> Response:
        given = self.parsed(ScriptSerializer)
        found = read_submission(fields=given.pop("job"), **given, by=self.user, now=timezone.now())
        return Response(SubmissionSerializer(vars(found) | {"currency": Installation.load().currency}).data)
