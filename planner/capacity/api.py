import json
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers, status
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.settings import api_settings

from core.api.base import ReadOnlyModelViewSet, RecordSerializer
from planner.capacity.forms import QuestionUploadForm
from planner.capacity.services import capacity_plan_ask
from planner.models import CapacityPlan
from planner.simulation.api import FILE_SCHEMA
from planner.simulation.services import simulation_delete

UPLOAD_SCHEMA = {"type": "object", "properties": {"question": {"type": "string"}, "log": FILE_SCHEMA}}


class CapacityPlanSerializer(RecordSerializer[CapacityPlan]):
    class Meta:
        model = CapacityPlan
        fields = ["id", "log_name", "question", "asked_at", "state", "percent_done", "answer", "error"]


class CapacityPlanViewSet(mixins.DestroyModelMixin, ReadOnlyModelViewSet[CapacityPlan]):
    queryset = CapacityPlan.objects.all()
    serializer_class = CapacityPlanSerializer
    parser_classes = [*ReadOnlyModelViewSet.parser_classes, MultiPartParser]

    @extend_schema(
        summary="Ask whether to buy, commit or rent",
        description="The question as JSON, for your own history. Or a form with `question` and a `log`.",
        request={"application/json": {"type": "object"}, "multipart/form-data": UPLOAD_SCHEMA},
    )
    def create(self, request: Request) -> Response:
        is_form = request.content_type.startswith("multipart/")
        form = QuestionUploadForm.of_json(_question_in(request) if is_form else request.data, request.FILES)
        if not form.is_valid():
            general: dict[str, str] = {NON_FIELD_ERRORS: api_settings.NON_FIELD_ERRORS_KEY}
            raise serializers.ValidationError(
                {general.get(key, key): texts for key, texts in form.faults().items()}
            )
        asked = capacity_plan_ask(form.question(), form.cleaned_data["log"], by=self.user, now=timezone.now())
        return Response(CapacityPlanSerializer(asked).data, status.HTTP_201_CREATED)

    def perform_destroy(self, instance: CapacityPlan) -> None:
        simulation_delete(instance, by=self.user)


def _question_in(request: Request) -> Any:
    if unknown := set(request.data) - {"question", *({"log"} & set(request.FILES))}:
        raise serializers.ValidationError(
            {name: ["Send only `question` and the file `log`."] for name in unknown}
        )
    text = request.POST.get("question") or request.FILES.get("question", "")
    try:
        return json.loads(text if isinstance(text, str) else text.read(2**20))
    except (ValueError, RecursionError) as error:
        raise serializers.ValidationError({"question": [f"It is not JSON: {error}."]}) from None
