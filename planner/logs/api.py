from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from core.api.base import StrictSerializer
from core.api.policies import user_of
from core.models import Role
from planner.logs.selectors import job_with_log, log_read


class LogQuerySerializer(StrictSerializer):
    offset = serializers.IntegerField(default=0, min_value=0, help_text="From the answer before.")


class LogSerializer(StrictSerializer):
    text = serializers.CharField()
    offset = serializers.IntegerField(help_text="Pass it with the next request.")
    is_complete = serializers.BooleanField(help_text="The job has ended, and nothing more will come.")
    note = serializers.CharField(help_text="Why there is no log. Otherwise empty.")
    exit_code = serializers.IntegerField(allow_null=True, help_text="Of the last attempt.")


class JobLogView(APIView):
    read_role = write_role = Role.MEMBER

    @extend_schema(
        summary="The job's output, from an offset on; 409 for a group",
        parameters=[LogQuerySerializer],
        responses=LogSerializer,
    )
    def get(self, request: Request, pk: int) -> Response:
        job = job_with_log(user_of(request), pk)
        query = LogQuerySerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        return Response(LogSerializer(log_read(job, query.validated_data["offset"])).data)
