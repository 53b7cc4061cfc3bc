"""What the API reads and writes about jobs."""

from copy import copy
from decimal import Decimal
from functools import cache
from typing import Any, cast

from django.utils import timezone
from rest_framework import serializers

from core.api.base import (
    AmountField,
    InstantField,
    NameRelatedField,
    RecordSerializer,
    StrictSerializer,
)
from core.models import User
from fleet.backends.registry import kind_choices
from fleet.models import Pool
from planner.jobs.already_running import RUNNING_FIELDS, AlreadyRunning
from planner.jobs.fields import EDITABLE, RELATIONS
from planner.jobs.models import MAX_HOURS
from planner.models import Job
from planner.plans import overrides
from planner.runs import services as run_services


class JobsSerializer(serializers.ListSerializer[Job]):
    """Reads the links from plain lists. Django's managers, three for each job, would double a page's time."""

    def to_representation(self, data: Any) -> Any:
        for name, field in cast(JobSerializer, self.child).fields.items():
            if name in RELATIONS and self.context.get("has_listed_links"):
                field.source_attrs = [f"listed_{name}"]
            elif isinstance(field, serializers.DateTimeField):
                field.timezone = timezone.get_current_timezone()
        return super().to_representation(data)


class FinishRangeSerializer(StrictSerializer):
    p10 = InstantField(help_text="One such job in ten ends sooner.")
    p90 = InstantField(help_text="One such job in ten ends later.")


class JobSerializer(RecordSerializer[Job]):
    finish_range = FinishRangeSerializer(read_only=True, allow_null=True)
    submitted_by = serializers.SlugRelatedField[User](
        "username", read_only=True, help_text="Its owner's user name."
    )
    gpu_choices = serializers.ListField(
        child=serializers.IntegerField(min_value=1), required=False, help_text="Such as [32, 64, 128]."
    )
    regions = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="Residency regions, such as EU."
    )
    started_at = serializers.DateTimeField(
        write_only=True, required=False, help_text="For a new job that is running already."
    )
    percent_done = serializers.FloatField(
        write_only=True, required=False, min_value=0.1, max_value=99.9, help_text="Likewise."
    )
    running_on = NameRelatedField(
        "slug",
        queryset=Pool.objects.all(),
        write_only=True,
        required=False,
        help_text="Its pool, unless it is the only own one of its GPU type at its team's home site.",
    )
    replaces = serializers.IntegerField(
        write_only=True,
        required=False,
        min_value=1,
        max_value=10**18,
        help_text="For a new job: the outside job in whose place it is submitted.",
    )
    is_foreign = serializers.BooleanField(
        source="is_external", read_only=True, help_text="It was submitted straight to a scheduler."
    )
    preemptible = serializers.BooleanField(
        required=False, help_text="It needs checkpoints. With them, the default is the team's."
    )
    after = serializers.PrimaryKeyRelatedField(
        many=True,
        required=False,
        queryset=Job.objects.all(),
        pk_field=serializers.IntegerField(min_value=1, max_value=10**18),
        help_text="It starts once these have completed.",
    )

    class Meta:
        model = Job
        list_serializer_class = JobsSerializer
        fields = [
            *("id", *(field.name for field in EDITABLE), *RELATIONS),
            *("group", "is_foreign", "state", "submitted_by", "submitted_at", "closed_at"),
            *("work", "throughput", "chosen_gpus", "replaces", *RUNNING_FIELDS),
            *("pinned_pool", "pinned_start", "planned_start", "planned_finish", "planned_pool"),
            *("planned_cost", "is_late", "is_outside_plan", "expected_hours", "finish_range"),
        ]

    def get_fields(self) -> dict[str, Any]:
        return {name: copy(field) for name, field in _job_fields().items()}

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        running = AlreadyRunning(*(values.pop(name, None) for name in RUNNING_FIELDS))
        return values | {"running": running} if running else values

    def to_representation(self, instance: Job) -> dict[str, Any]:
        return super().to_representation(instance) | {"preemptible": bool(instance.preemptible)}


@cache
def _job_fields() -> dict[str, Any]:
    """Deriving them from the model for each request would take a tenth of a submission's time."""
    return super(JobSerializer, JobSerializer()).get_fields()


class ReportSerializer(StrictSerializer):
    event = serializers.ChoiceField(run_services.Report.choices)
    percent = serializers.FloatField(
        required=False, min_value=0.1, max_value=100, help_text="For `progress`."
    )
    hours = serializers.FloatField(
        required=False, min_value=0.01, max_value=MAX_HOURS, help_text="For `needs_longer`."
    )
    pool = NameRelatedField(
        "slug", queryset=Pool.objects.all(), required=False, help_text="For `started`, if not as planned."
    )
    retry = serializers.BooleanField(
        default=None, allow_null=True, help_text="For `failed`. Default: if it is safe to rerun."
    )
    at = serializers.DateTimeField(
        required=False, help_text="When it started, paused, finished or failed, if not now."
    )
    note = serializers.CharField(required=False, max_length=200)


class PinSerializer(StrictSerializer):
    pool = NameRelatedField("slug", queryset=Pool.objects.all(), default=None, allow_null=True)
    start = serializers.DateTimeField(default=None, allow_null=True)


class ProposalAnswerSerializer(StrictSerializer):
    accept = serializers.BooleanField()
    pause = serializers.ListField(
        child=serializers.IntegerField(), required=False, help_text="To accept: the jobs that it named."
    )

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        if values["accept"] and not values.get("pause"):
            raise serializers.ValidationError({"pause": "Name the jobs to pause, as the proposal does."})
        return values


class ApprovalSerializer(StrictSerializer):
    rent = AmountField(
        min_value=Decimal(0),
        max_value=overrides.MOST_RENT,
        help_text="The amount that was shown: `rent_to_approve` of the job's step.",
    )


class HelpSerializer(StrictSerializer):
    code = serializers.CharField()
    text = serializers.CharField()
    saves = AmountField()


class ExplanationSerializer(StrictSerializer):
    code = serializers.CharField(
        help_text="pending, planned, rented, waiting, late, nowhere, later, outside, queued, started, "
        "or a final state"
    )
    text = serializers.CharField()
    helps = HelpSerializer(many=True)
    as_of = serializers.DateTimeField(help_text="When the facts behind it were read.")


class ProspectSerializer(StrictSerializer):
    pool = serializers.CharField()
    purchase = serializers.CharField()
    gpus = serializers.IntegerField(help_text="The size that it would get.")
    start = InstantField()
    finish = InstantField()
    finish_range = FinishRangeSerializer(allow_null=True)
    cost = AmountField()
    late_seconds = serializers.IntegerField()
    displaces = serializers.BooleanField(help_text="Work that has not started would move for it.")
    preempts = serializers.IntegerField(help_text="The running jobs that would be stopped for it.")
    chain_cost = AmountField(help_text="The rent that it adds to the jobs before it.")


class AdviceSerializer(StrictSerializer):
    code = serializers.CharField(help_text="stable, off_peak_spot, spot_with_fallback or weekend_spot")
    text = serializers.CharField()


class PreviewSerializer(StrictSerializer):
    expected_hours = serializers.FloatField(allow_null=True, help_text="The run time on its GPU type.")
    advice = AdviceSerializer(allow_null=True)
    likely = ProspectSerializer(allow_null=True, help_text="What the first plan will give it.")
    cheapest = ProspectSerializer(allow_null=True)
    earliest = ProspectSerializer(allow_null=True)
    helps = HelpSerializer(many=True)
    note = serializers.CharField()
    warning = serializers.CharField(
        help_text="The work that own GPUs have no room for in time, and its rent."
    )


class BackendChoiceSerializer(serializers.Serializer[None]):
    backend = serializers.ChoiceField(kind_choices(), required=False, help_text="Default: its pool's.")
