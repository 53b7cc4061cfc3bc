from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers, status
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ApiView, ReadOnlyModelViewSet, RecordSerializer, filled
from core.services import audit
from planner.models import Replay, WhatIf
from planner.simulation import replays
from planner.simulation.forms import ReplayUploadForm, WhatIfForm
from planner.simulation.services import simulation_delete
from planner.simulation.what_ifs import what_if_ask


class WhatIfSerializer(RecordSerializer[WhatIf]):
    class Meta:
        model = WhatIf
        fields = ["id", *WhatIfForm.Meta.fields, "question", "asked_at", "state", "answer", "error"]


class WhatIfViewSet(mixins.CreateModelMixin, mixins.DestroyModelMixin, ReadOnlyModelViewSet[WhatIf]):
    queryset = WhatIf.objects.select_related("racks_pool", "priced_pool", "lost_site", "added_gpu_type")
    serializer_class = WhatIfSerializer

    def perform_create(self, serializer: serializers.BaseSerializer[WhatIf]) -> None:
        question, _ = filled(WhatIf(), serializer.validated_data)
        serializer.instance = what_if_ask(question, by=self.user)

    def perform_destroy(self, instance: WhatIf) -> None:
        audit.delete(instance, by=self.user)


class ReplaySerializer(RecordSerializer[Replay]):
    class Meta:
        model = Replay
        fields = ["id", "log_name", "question", "asked_at", "state", "percent_done", "answer", "error"]


FILE_SCHEMA = {"type": "string", "format": "binary"}
UPLOAD_SCHEMA = {"type": "object", "properties": {"log": FILE_SCHEMA, "spot_trace": FILE_SCHEMA}}


class ReplayViewSet(mixins.DestroyModelMixin, ReadOnlyModelViewSet[Replay]):
    queryset = replays.log_replays()
    serializer_class = ReplaySerializer
    parser_classes = [MultiPartParser]

    @extend_schema(
        summary="Replay a job log",
        description="Besides `log`, it takes the options of `gpuplan replay`, such as `spot_price`.",
        request={"multipart/form-data": UPLOAD_SCHEMA},
    )
    def create(self, request: Request) -> Response:
        form = ReplayUploadForm(request.data, request.FILES)
        errors = {name: ["There is no such field."] for name in set(request.data) - set(form.fields)}
        if errors := errors | {name: list(map(str, each)) for name, each in form.errors.items()}:
            raise serializers.ValidationError(errors)
        log, trace = form.cleaned_data["log"], form.cleaned_data["spot_trace"]
        asked = replays.replay_ask(log, form.config(), by=self.user, now=timezone.now(), spot_trace=trace)
        return Response(ReplaySerializer(asked).data, status.HTTP_201_CREATED)

    def perform_destroy(self, instance: Replay) -> None:
        simulation_delete(instance, by=self.user)


class WaitingPricesSerializer(RecordSerializer[Replay]):
    class Meta:
        model = Replay
        fields = read_only_fields = ["id", "asked_at", "state", "percent_done", "answer", "error"]


class WaitingPricesViewSet(mixins.CreateModelMixin, mixins.ListModelMixin, ApiView[Replay]):
    """Rent and waits of the last seven days' jobs, at several prices of waiting. Only the latest is kept."""

    queryset = Replay.objects.filter(kind=Replay.Kind.WAITING_PRICES)
    serializer_class = WaitingPricesSerializer

    def perform_create(self, serializer: serializers.BaseSerializer[Replay]) -> None:
        serializer.instance = replays.price_comparison_ask(by=self.user, now=timezone.now())
