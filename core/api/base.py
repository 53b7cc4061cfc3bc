"""What all API routes share: strict fields, and saving through services."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, TypeVar, cast

from django.db import transaction
from django.db.models import Model, QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions, mixins, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.idempotency import HEADER, SchemaWithKey, answer_once
from core.api.parameters import PAGING, filters_of, refuse_unknown
from core.api.policies import TIME_OUT_OF_RANGE, user_of
from core.dates import end_of_date
from core.errors import Conflict
from core.fields import ExactDecimalField
from core.locks import writing
from core.models import Role, Singleton, User
from core.services import audit
from core.services.deletion import dependents
from core.slots import to_datetime

M = TypeVar("M", bound=Model)
NULL_IN_JSON = re.compile(r"(?<!\\)(\\\\)*\\u0000")
CASCADE = OpenApiParameter("cascade", bool, description="Also delete or clear the records that refer to it.")


class AmountField(serializers.DecimalField):
    def __init__(self, **options: Any) -> None:
        options.pop("model_field", None)
        super().__init__(max_digits=None, decimal_places=None, **options)


class InstantField(serializers.DateTimeField):
    def to_representation(self, value: Any) -> str:
        return super().to_representation(to_datetime(value))


class NameRelatedField(serializers.SlugRelatedField[Any]):
    """Finds a record by its short name, or by its name in any letter case."""

    def to_internal_value(self, data: Any) -> Any:
        rows, key = cast("QuerySet[Any]", self.get_queryset()), str(self.slug_field)
        if hasattr(rows.model, "retired_at"):
            rows = rows.filter(retired_at=None)
        if not isinstance(data, str) or not data.isprintable():
            self.fail("invalid")
        lookups = [key, f"{key}__iexact", *(["name__iexact"] if hasattr(rows.model, "name") else [])]
        for lookup in lookups:
            if row := rows.filter(**{lookup: data}).first():
                return row
        noun, known = rows.model._meta.verbose_name, ", ".join(rows.values_list(key, flat=True)[:20])
        raise exceptions.ValidationError(f"There is no {noun} {data!r}. Known: {known or 'none'}.")


class StrictSerializer(serializers.Serializer[Any]):
    """Refuses unknown fields: a misspelt `deadline` must not be dropped in silence."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping) and (unknown := set(data) - set(self.fields)):
            raise exceptions.ValidationError({name: ["There is no such field."] for name in sorted(unknown)})
        given = data.items() if isinstance(data, Mapping) else ()
        if faults := {name: [fault] for name, value in given if (fault := _fault(self.fields[name], value))}:
            raise exceptions.ValidationError(faults)
        if ends := {name: end for name, value in given if (end := end_of_date(name, value))}:
            data = copy(data)
            for name, end in ends.items():
                data[name] = end.isoformat()
        return super().to_internal_value(data)


def _fault(field: "serializers.Field[Any, Any, Any, Any]", value: Any) -> str:
    """The error for a value that DRF's own field would let through, or crash on."""
    if isinstance(field, serializers.DateTimeField) and str(value).startswith(("0001", "9999")):
        return TIME_OUT_OF_RANGE
    if isinstance(field, serializers.JSONField) and NULL_IN_JSON.search(json.dumps(value, default=str)):
        return "Null characters are not allowed."
    return ""


class RecordSerializer(StrictSerializer, serializers.ModelSerializer[M]):
    serializer_field_mapping = {
        **serializers.ModelSerializer.serializer_field_mapping,
        ExactDecimalField: AmountField,
    }

    def build_relational_field(self, field_name: str, relation_info: Any) -> Any:
        """Sites, pools, teams and providers go by their short names, and GPU types by name."""
        field_class, options = super().build_relational_field(field_name, relation_info)
        model = relation_info.related_model
        key = "slug" if hasattr(model, "slug") else getattr(model, "API_KEY", None)
        return (NameRelatedField, {**options, "slug_field": key}) if key else (field_class, options)

    def get_validators(self) -> list[Any]:
        return []  # The saving service checks uniqueness.


def filled(instance: M, values: Mapping[str, Any]) -> tuple[M, dict[str, Any]]:
    """`instance` with its columns set from `values`, and the rest as arguments for the saving service."""
    columns = {field.name for field in instance._meta.concrete_fields}
    many = {field.name for field in instance._meta.many_to_many}
    for name in values.keys() & columns:
        setattr(instance, name, values[name])
    arguments = {name: values[name] for name in values.keys() - columns - many}
    if related := {name: values[name] for name in values.keys() & many}:
        arguments["related"] = related
    return instance, arguments


class ApiView(viewsets.GenericViewSet[M]):
    read_role: str = Role.PLANNER
    write_role: str = Role.PLANNER
    # Open to viewers, whatever `read_role` says. An action that is added later is not, until it is named.
    viewer_actions: tuple[str, ...] = ()
    # By action, the query parameters that it reads itself. These actions and `list` refuse all others.
    parameters: Mapping[str, Iterable[str]] = {}
    lookup_value_regex = "[0-9]{1,18}"
    schema = SchemaWithKey()
    # These commit with their stored answer, so after a crash a repeat knows whether they took effect.
    # Actions that call out or read files cannot hold a transaction for that long.
    atomic_actions: tuple[str, ...] = ()

    def initial(self, request: Request, *arguments: Any, **options: Any) -> None:
        super().initial(request, *arguments, **options)
        if self.action == "list":
            refuse_unknown(request, [*self.parameters.get("list", ()), *filters_of(self), *PAGING])
        elif self.action in self.parameters:
            refuse_unknown(request, self.parameters[self.action])
        if request.method == "POST" and request.headers.get(HEADER) and hasattr(self, "post"):
            vars(self)["post"] = partial(self._post_once, self.post)

    def _post_once(self, handler: Callable[..., Response], request: Request, **options: Any) -> Response:
        def respond() -> Response:
            try:
                return handler(request, **options)
            except Exception as error:  # A refusal is an answer too. Anything else is raised again.
                return self.handle_exception(error)

        with transaction.atomic() if self.action in self.atomic_actions else nullcontext():
            return answer_once(request, respond)

    @property
    def user(self) -> User:
        return user_of(self.request)

    def parsed(self, serializer_class: type[serializers.Serializer[Any]]) -> dict[str, Any]:
        serializer = serializer_class(data=self.request.data, context=self.get_serializer_context())
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)


class ReadOnlyModelViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, ApiView[M]):
    pass


class NoDeleteModelViewSet(mixins.CreateModelMixin, mixins.UpdateModelMixin, ReadOnlyModelViewSet[M]):
    """Records that are added and changed, and never deleted."""

    save: Callable[..., Model] = staticmethod(audit.save)
    atomic_actions: tuple[str, ...] = ("create",)

    def perform_create(self, serializer: serializers.BaseSerializer[M]) -> None:
        blank = serializer.instance or self.get_queryset().model()
        instance, arguments = filled(blank, serializer.validated_data)
        self.save(instance, by=self.user, **arguments)
        serializer.instance = instance

    perform_update = perform_create

    def create(self, request: Request, *arguments: Any, **options: Any) -> Response:
        with self.writing():
            return super().create(request, *arguments, **options)

    def update(self, request: Request, *arguments: Any, **options: Any) -> Response:
        with self.writing():
            return super().update(request, *arguments, **options)

    def writing(self) -> AbstractContextManager[None]:
        self.request.data  # noqa: B018 - a slow client is waited for before the lock is taken
        return writing(self.get_queryset().model, self.kwargs.get("pk"))


class ModelViewSet(mixins.DestroyModelMixin, NoDeleteModelViewSet[M]):
    remove: Callable[..., None] = staticmethod(audit.delete)
    # What belongs to such a record, and is deleted with it without ?cascade=true.
    parts: tuple[type[Model], ...] = ()

    @extend_schema(parameters=[CASCADE])
    def destroy(self, request: Request, *arguments: Any, **options: Any) -> Response:
        with self.writing():
            return super().destroy(request, *arguments, **options)

    def perform_destroy(self, instance: M) -> None:
        lost = dependents(instance, ignore=self.parts)
        if lost and self.request.query_params.get(CASCADE.name) != "true":
            advice = f"To delete {instance} all the same, add ?cascade=true."
            raise Conflict(" ".join([*lost, advice]), code="has_dependents")
        self.remove(instance, by=self.user)


class SingletonView(mixins.RetrieveModelMixin, mixins.UpdateModelMixin, ApiView[Any]):
    model: type[Singleton]

    def get_object(self) -> Singleton:
        return self.model.load()

    def update(self, request: Request, *arguments: Any, **options: Any) -> Response:
        request.data  # noqa: B018 - a slow client is waited for before the lock is taken
        with writing(self.model, 1):
            return super().update(request, *arguments, **options)

    def perform_update(self, serializer: serializers.BaseSerializer[Any]) -> None:
        audit.save(filled(cast(Singleton, serializer.instance), serializer.validated_data)[0], by=self.user)

    @classmethod
    def route(cls) -> Any:
        return cls.as_view({"get": "retrieve", "patch": "partial_update"})
