from dataclasses import replace
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.api.policies import BoundedJSONParser
from core.forms import OptionsForm
from core.imports.importers import IMPORTERS
from core.imports.tables import Options
from core.models import Role, Upload
from core.services import uploads


class UploadSerializer(RecordSerializer[Upload]):
    class Meta:
        model = Upload
        fields = ["id", "kind", "name", "size", "uploaded_at", "state", "percent_done", "options", "report"]


class OptionsSerializer(StrictSerializer):
    provider = serializers.CharField(required=False)
    currency = serializers.CharField(required=False)
    site = serializers.CharField(required=False)
    cluster = serializers.CharField(required=False)
    allow = serializers.BooleanField(required=False)
    per = serializers.CharField(required=False, help_text="gpu or instance")
    decimal_mark = serializers.CharField(required=False, help_text=". or ,")
    date_order = serializers.CharField(required=False, help_text="day or month")
    basis = serializers.CharField(required=False, help_text="billed or amortized")
    earlier = serializers.CharField(required=False, help_text="replace or add")
    mapping = serializers.JSONField(
        required=False, help_text='Our column to the header of the file: {"gpu_type": "Card"}.'
    )


class NewUploadSerializer(OptionsSerializer):
    kind = serializers.ChoiceField(list(IMPORTERS))
    file = serializers.FileField()


class UploadViewSet(mixins.DestroyModelMixin, ReadOnlyModelViewSet[Upload]):
    """Upload a file, read the preview in `report`, then apply it.

    Poll while `state` is reading or applying. If it is ready again after that, the file would replace
    something that the preview did not show: read the new `report`, and apply it again.
    With `changes_nothing` in the report, the file is on record already, and applying it stores nothing.
    """

    queryset = Upload.objects.none()
    serializer_class = UploadSerializer
    parser_classes = [MultiPartParser, BoundedJSONParser]
    read_role = write_role = Role.MEMBER

    def get_queryset(self) -> QuerySet[Upload]:
        return uploads.visible_uploads(self.user)

    @extend_schema(request={"multipart/form-data": NewUploadSerializer}, responses={201: UploadSerializer})
    def create(self, request: Request) -> Response:
        values = self.parsed(NewUploadSerializer)
        kind, file = values["kind"], values["file"]
        upload = uploads.upload_create(kind, file, _options(values), by=self.user, now=timezone.now())
        return Response(UploadSerializer(upload).data, status=201)

    @extend_schema(summary="Read the file again, with other options", request=OptionsSerializer)
    @action(detail=True, methods=["post"])
    def reread(self, request: Request, pk: str) -> Response:
        upload = self.get_object()
        options = _options(upload.options | self.parsed(OptionsSerializer))
        return Response(UploadSerializer(uploads.upload_reread(upload, options)).data)

    @extend_schema(summary="Import all of the file", request=None)
    @action(detail=True, methods=["post"])
    def apply(self, request: Request, pk: str) -> Response:
        return Response(UploadSerializer(uploads.upload_apply(self.get_object(), by=self.user)).data)

    def perform_destroy(self, instance: Upload) -> None:
        uploads.upload_discard(instance)


def _options(values: dict[str, Any]) -> Options:
    form, mapping = OptionsForm(values), values.get("mapping") or {}
    if not form.is_valid():
        raise serializers.ValidationError(dict(form.errors))
    if not isinstance(mapping, dict) or not all(isinstance(name, str) for name in mapping.values()):
        raise serializers.ValidationError({"mapping": "Give an object of texts."})
    return replace(form.options(), mapping=mapping)
