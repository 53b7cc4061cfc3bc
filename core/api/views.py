from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import (
    ApiView,
    ModelViewSet,
    NoDeleteModelViewSet,
    ReadOnlyModelViewSet,
    RecordSerializer,
    SingletonView,
    StrictSerializer,
    filled,
)
from core.api.policies import user_of
from core.forms import TeamForm, UserForm
from core.models import ApiToken, ChangeRecord, Channel, Installation, Notification, Role, Team, User
from core.services.channels import channel_test
from core.services.tokens import token_revoke
from core.services.users import user_save


class TeamSerializer(RecordSerializer[Team]):
    regions = serializers.ListField(child=serializers.CharField(), required=False, help_text="Such as EU.")

    class Meta:
        model = Team
        fields = ["id", *TeamForm.Meta.fields]

    def to_representation(self, instance: Team) -> dict[str, Any]:
        values = super().to_representation(instance)
        if not user_of(self.context["request"]).sees_team(instance.pk):
            del values["monthly_rent_budget"]
        return values


class JobDefaultsSerializer(StrictSerializer):
    preemptible_by_default = serializers.BooleanField()


class TeamViewSet(ModelViewSet[Team]):
    queryset = Team.objects.select_related("home_site")
    serializer_class = TeamSerializer
    search_fields = ["name", "slug"]
    read_role, write_role = Role.VIEWER, Role.ADMIN

    @extend_schema(summary="Set the defaults of your team's new jobs", request=JobDefaultsSerializer)
    @action(detail=True, methods=["post"], url_path="job-defaults", write_role=Role.LEAD)
    def job_defaults(self, request: Request, pk: str) -> Response:
        with self.writing():
            team = get_object_or_404(self.user.visible_teams(), pk=pk)
            self.save(filled(team, self.parsed(JobDefaultsSerializer))[0], by=self.user)
        return self.retrieve(request)


class UserSerializer(RecordSerializer[User]):
    password = serializers.CharField(
        source="new_password", write_only=True, required=False, trim_whitespace=False
    )

    class Meta:
        model = User
        fields = ["id", *UserForm.Meta.fields, "password"]


def _save_user(user: User, **options: Any) -> User:
    try:
        return user_save(user, **options)
    except ValidationError as error:
        if faults := getattr(error, "message_dict", {}).get("new_password"):
            raise ValidationError({"password": faults}) from None
        raise


class UserViewSet(NoDeleteModelViewSet[User]):
    queryset = User.objects.prefetch_related("teams")
    serializer_class = UserSerializer
    search_fields = ["username", "email"]
    read_role = write_role = Role.ADMIN
    save = staticmethod(_save_user)

    @extend_schema(summary="The user whom the token belongs to")
    @action(detail=False, read_role=Role.VIEWER)
    def me(self, request: Request) -> Response:
        return Response(self.get_serializer(self.user).data)


class MeSerializer(RecordSerializer[User]):
    class Meta:
        model = User
        fields = ["username", "role", "teams"]


class MeView(ApiView[User]):
    queryset = User.objects.none()
    serializer_class = MeSerializer
    read_role = Role.VIEWER

    @extend_schema(summary="Your name, role and teams")
    def retrieve(self, request: Request) -> Response:
        return Response(MeSerializer(self.user).data)


class TokenSerializer(RecordSerializer[ApiToken]):
    user = serializers.CharField(source="user.username", read_only=True)

    class Meta:
        model = ApiToken
        fields = ["id", "user", "name", "scope", "created_at", "last_used_at", "expires_at"]


class TokenViewSet(mixins.DestroyModelMixin, ReadOnlyModelViewSet[ApiToken]):
    """Your tokens, and for an admin everyone's. None is made here, so none can outlive its own end."""

    queryset = ApiToken.objects.none()
    serializer_class = TokenSerializer
    search_fields = ["name", "user__username"]
    read_role = write_role = Role.VIEWER

    def get_queryset(self) -> QuerySet[ApiToken]:
        return (ApiToken.objects if self.user.is_admin else self.user.tokens).select_related("user")

    def perform_destroy(self, instance: ApiToken) -> None:
        token_revoke(instance, by=self.user)


class ChangeRecordSerializer(RecordSerializer[ChangeRecord]):
    user = serializers.CharField(source="user.username", read_only=True, allow_null=True)

    class Meta:
        model = ChangeRecord
        fields = "__all__"


class ChangeViewSet(ReadOnlyModelViewSet[ChangeRecord]):
    """The audit log, newest first."""

    queryset = ChangeRecord.objects.select_related("user")
    serializer_class = ChangeRecordSerializer
    filterset_fields = {name: ["exact"] for name in ("user__username", "action", "object_type")}
    filterset_fields["at"] = ["gte", "lt"]
    search_fields = ["label"]
    read_role = write_role = Role.ADMIN


class ChannelSerializer(RecordSerializer[Channel]):
    class Meta:
        model = Channel
        fields = ["id", "name", "address", "team", "last_error"]
        extra_kwargs = {"address": {"write_only": True}}


class ChannelTestSerializer(serializers.Serializer[Any]):
    sent = serializers.BooleanField()
    error = serializers.CharField(help_text="Why it was not sent.")


class ChannelViewSet(ModelViewSet[Channel]):
    queryset = Channel.objects.select_related("team")
    serializer_class = ChannelSerializer
    read_role = write_role = Role.ADMIN

    @extend_schema(summary="Send a test message now", request=None, responses=ChannelTestSerializer)
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        error = channel_test(self.get_object())
        return Response({"sent": not error, "error": error})


class NotificationSerializer(RecordSerializer[Notification]):
    class Meta:
        model = Notification
        fields = ["id", "title", "body", "path", "created_at", "read_at"]


class NotificationViewSet(ReadOnlyModelViewSet[Notification]):
    queryset = Notification.objects.none()
    serializer_class = NotificationSerializer
    read_role = Role.VIEWER

    def get_queryset(self) -> QuerySet[Notification]:
        return Notification.objects.filter(user_id=self.request.user.pk or 0)


class InstallationSerializer(RecordSerializer[Installation]):
    class Meta:
        model = Installation
        fields = ["time_zone", "currency"]


class InstallationView(SingletonView):
    model = Installation
    serializer_class = InstallationSerializer
    read_role, write_role = Role.VIEWER, Role.ADMIN
