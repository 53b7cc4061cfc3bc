from functools import cached_property
from typing import Any, cast

from django import forms
from django.db.models import NOT_PROVIDED

from core.models import Installation, User
from core.web.forms import MomentField, RecordForm
from fleet.models import GpuType, Pool, Site
from fleet.selectors import own_pools, usable_sites
from planner.jobs.already_running import RUNNING_FIELDS, AlreadyRunning
from planner.jobs.fields import EDITABLE_ONCE_STARTED, FIELDS, RELATIONS, SIZED, JobField, Section
from planner.jobs.inference import profile_from_text, profile_text
from planner.jobs.selectors import visible_jobs
from planner.jobs.validation import missing_fields
from planner.models import Job
from planner.states import Kind

SHOWN = FIELDS | {name: JobField(name, Section.RUNNING, SIZED) for name in RUNNING_FIELDS}
# A value in one of these unfolds its section.
UNFOLDING = {
    "gpu_share",
    "gpu_choices",
    "command",
    "after",
    "cron",
    "time_zone",
    "due_hours",
    "repeats_until",
}


class ProfileField(forms.CharField):
    """A line for each block, such as `06:00 96`."""

    widget = forms.Textarea(attrs={"rows": 5, "placeholder": "00:00 32\n07:00 96\n18:00 160"})

    def prepare_value(self, value: Any) -> Any:
        return profile_text(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> Any:
        """Ignores what was typed into fields that the job's kind hides, and fills in defaults."""
        return profile_from_text(super().clean(self.prepare_value(value)))


class EnvironmentField(forms.CharField):
    """A line for each variable, such as `SEED=7`."""

    widget = forms.Textarea(attrs={"rows": 3, "placeholder": "SEED=7\nHF_TOKEN=secret:hugging-face"})

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return "\n".join(f"{name}={text}" for name, text in value.items())
        return value

    def clean(self, value: Any) -> Any:
        variables: dict[str, str] = {}
        for number, line in enumerate(super().clean(self.prepare_value(value)).splitlines(), start=1):
            name, sign, text = line.partition("=")
            if line.strip() and (not sign or name.strip() in variables):
                raise forms.ValidationError(f"Line {number} must be NAME=value, with a name of its own.")
            if sign:
                variables[name.strip()] = text
        return variables


class JobsField(forms.CharField):
    """Job numbers. The open jobs are suggested, and the service checks which of them the user may name."""

    widget = forms.TextInput(attrs={"list": "open-jobs", "placeholder": "17, 18", "autocomplete": "off"})

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(str(job.pk) for job in value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[Job]:
        words = super().clean(self.prepare_value(value)).replace("#", "").replace(",", " ").split()
        numbers = [word for word in words if word.isascii() and word.isdecimal() and len(word) < 18]
        found = Job.objects.in_bulk(numbers)
        if unknown := [word for word in words if word not in map(str, found)]:
            raise forms.ValidationError(f"There is no job {unknown[0]} among yours.")
        return list(found.values())


class JobForm(RecordForm[Job]):
    profile = ProfileField(
        label="Daily profile",
        required=False,
        help_text="From each time on, the GPUs of that type that the traffic needs.",
    )
    command = forms.CharField(
        required=False,
        empty_value=None,
        max_length=10_000,
        help_text="With a command, gpuplan launches the job where a connection has launching on.",
    )
    after = JobsField(
        label="Depends on jobs",
        required=False,
        max_length=2000,
        help_text="Job numbers. This job starts once they have completed.",
    )
    environment = EnvironmentField(
        required=False, help_text="A secret is given by its name, never its value."
    )
    started_at = MomentField(label="Started", required=False, help_text="Give this, its progress, or both.")
    percent_done = forms.FloatField(label="Per cent done", required=False, min_value=0.1, max_value=99.9)
    running_on = forms.ModelChoiceField(
        Pool.objects.none(), required=False, help_text="Default: the own pool of its GPU type."
    )

    class Meta(RecordForm.Meta):
        model = Job
        fields = list(FIELDS)
        widgets = {"kind": forms.RadioSelect}
        labels = {"hours": "Estimated run time, hours", "not_before": "Earliest start"}

    def __init__(self, *arguments: Any, user: User, **options: Any) -> None:
        super().__init__(*arguments, **options)
        candidates = visible_jobs(user).filter(closed_at=None, group=None).exclude(kind=Kind.INFERENCE)
        self.open_jobs = candidates[:200]
        self.offer("team", user.visible_teams())
        self.offer("gpu_type", GpuType.objects.exclude(speed=None))
        for name in ("sites", "data_sites"):
            chosen = Site.objects.filter(pk__in=[site.pk for site in self.initial.get(name, ())])
            self.offer(name, usable_sites() | chosen)
        self.initial["kind"] = self.initial.get("kind") or Kind.FINETUNE
        if len(teams := user.visible_teams()[:2]) == 1:
            self.initial["team"] = self.initial.get("team") or teams[0].pk
        unsaid = [] if self.instance.pk else [("unknown", "The team's default")]
        choice = cast(forms.NullBooleanSelect, self.fields["preemptible"].widget)
        choice.choices = [*unsaid, ("false", "No"), ("true", "Yes")]
        if self.instance.pk:
            self.initial["preemptible"] = bool(self.instance.preemptible)
        if not user.is_planner:
            del self.fields["value"]
        self.fields["cost_ceiling"].label = f"Cost limit, {Installation.load().currency}"
        for name, field in self.fields.items():
            if name in FIELDS and _default(name) is not NOT_PROVIDED:
                field.required = False
        command = self.initial.get("command")
        if self.initial.get("batch_script") and isinstance(command, str):
            self.fields["command"] = forms.CharField(label="Script", widget=forms.Textarea)
        elif isinstance(command, list) or "\n" in (command or ""):
            del self.fields["command"]  # A list or several lines came through the API, and stay as they are.
        if any(len(f"{text}.".splitlines()) > 1 for text in self.initial.get("environment", {}).values()):
            del self.fields["environment"]  # So does a value of several lines.
        if self.instance.pk:
            self.freeze("kind", "count")
            for name in RUNNING_FIELDS:
                del self.fields[name]
        else:
            self.offer("running_on", own_pools())
        if self.instance.has_started and not self.instance.is_group:
            self.freeze(*self.fields.keys() - EDITABLE_ONCE_STARTED)

    def clean(self) -> dict[str, Any]:
        """What is typed into a field that the kind hides does not count."""
        values = super().clean()
        for name in self.fields.keys() & FIELDS.keys():
            kinds = FIELDS[name].kinds
            if len(kinds) < len(Kind) and values.get("kind") not in kinds:
                self.errors.pop(name, None)
                is_relation = name in RELATIONS
                values[name] = self.initial.get(name, []) if is_relation else getattr(self.instance, name)
            elif name in values and values[name] in (None, "") and _default(name) is not NOT_PROVIDED:
                values[name] = _default(name)
        for name, message in missing_fields(values.get("kind", Kind.INFERENCE), values).items():
            if name not in self.errors:
                self.add_error(name, message)
        return values

    def service_arguments(self) -> dict[str, Any]:
        running = AlreadyRunning(*map(self.cleaned_data.get, RUNNING_FIELDS))
        is_running = running and self.instance.kind != Kind.INFERENCE
        return super().service_arguments() | ({"running": running} if is_running else {})

    @cached_property
    def sections(self) -> dict[str, dict[str, Any]]:
        return {section.name.lower(): self._section(section) for section in Section}

    def _section(self, section: Section) -> dict[str, Any]:
        """Its fields, each with the kinds of job that it is shown for, and whether it starts unfolded."""
        names = [name for name, field in SHOWN.items() if field.section == section]
        fields = [(self[name], " ".join(SHOWN[name].kinds)) for name in names if name in self.fields]
        is_filled = any(self.initial.get(name) for name in UNFOLDING.intersection(names))
        return {"fields": fields, "is_open": is_filled or not self.errors.keys().isdisjoint(names)}


def _default(name: str) -> Any:
    default = getattr(Job._meta.get_field(name), "default", NOT_PROVIDED)
    return default() if default in (list, dict) else default
