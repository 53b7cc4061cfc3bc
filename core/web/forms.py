"""How forms look, and how a service's refusal lands beside the right field."""

from collections.abc import Callable, Iterable
from datetime import UTC, date
from typing import Any, TypeVar, cast

from django import forms
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db import models
from django.forms.renderers import TemplatesSetting
from django.forms.utils import flatatt
from django.http import QueryDict
from django.utils import timezone
from django.utils.functional import cached_property
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from core.dates import end_of_date
from core.web import stale_forms

M = TypeVar("M", bound=models.Model)
WIDGET_CLASSES = {"checkbox": "form-check-input", "select": "form-select", "nullbooleanselect": "form-select"}


class StyledField(forms.BoundField):
    def build_widget_attrs(self, attrs: dict[str, Any], widget: forms.Widget | None = None) -> dict[str, Any]:
        widget = widget or self.field.widget
        if isinstance(widget, forms.RadioSelect):  # Its attributes would land on the wrapper too.
            return super().build_widget_attrs(attrs, widget)
        style = WIDGET_CLASSES.get(self.widget_type, "form-control")
        style += " is-invalid" if self.errors else ""
        return super().build_widget_attrs({**attrs, "class": style}, widget)


class Renderer(TemplatesSetting):
    form_template_name = "core/form_fields.html"
    field_template_name = "core/field.html"
    bound_field_class = StyledField


class SelectInput(forms.Select):
    """For a long, flat list of choices. Django renders two templates for each option."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        chosen = self.format_value(value) or [""]
        options = ((key, " selected" * (str(key) in chosen), label) for key, label in self.choices)
        return format_html(
            '<select name="{}"{}>{}</select>',
            name,
            flatatt(self.build_attrs(self.attrs, attrs)),
            format_html_join("", '<option value="{}"{}>{}</option>', options),
        )


class SuggestInput(forms.TextInput):
    """Takes any text, and suggests some. The suggestions are read only if it is shown."""

    def __init__(self, suggest: Callable[[], Iterable[str]], **attrs: Any) -> None:
        super().__init__({"autocomplete": "off", **attrs})
        self.suggest = suggest

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        key = f"{name}-suggestions"
        return format_html(
            '{}<datalist id="{}">{}</datalist>',
            super().render(name, value, {**(attrs or {}), "list": key}, renderer),
            key,
            format_html_join("", '<option value="{}"></option>', ([text] for text in self.suggest())),
        )


class MomentField(forms.DateTimeField):
    widget = forms.DateTimeInput({"type": "datetime-local"}, format="%Y-%m-%dT%H:%M")

    def __init__(self, *, name: str = "", **options: Any) -> None:
        super().__init__(**options)
        self.name = name

    def to_python(self, value: Any) -> Any:
        """Where Django refuses an hour that clocks repeat or skip, take the offset before the change."""
        try:
            if end := end_of_date(self.name, value):
                return end
            return super().to_python(value)
        except ValidationError as error:
            if error.code != "ambiguous_timezone" or not error.params:
                raise
            return timezone.make_aware(error.params["datetime"]).astimezone(UTC)


class DayField(forms.DateField):
    widget = forms.DateInput({"type": "date"}, format="%Y-%m-%d")

    def validate(self, value: date | None) -> None:
        super().validate(value)
        if value and not 2000 <= value.year <= 2100:
            raise ValidationError("It must lie in the years 2000 to 2100.")


def form_field(field: "models.Field[Any, Any]", **options: Any) -> forms.Field | None:
    """The `formfield_callback` of every model form: browsers' own pickers, and check boxes for lists."""
    if isinstance(field, models.DateTimeField):
        options.update(form_class=MomentField, show_hidden_initial=False, name=field.name)
    elif isinstance(field, models.TimeField):
        options["widget"] = forms.TimeInput({"type": "time"}, format="%H:%M")
    elif isinstance(field, models.ManyToManyField):
        options["widget"] = forms.CheckboxSelectMultiple
    made = field.formfield(**options)
    if isinstance(made, forms.ModelChoiceField) and made.empty_label:
        made.empty_label = "Choose…" if made.required else "–"
    return made


class RecordForm(forms.ModelForm[M]):
    """Gathers input only. The service that saves the record validates it, as it does for the API."""

    class Meta:
        formfield_callback = form_field

    @cached_property
    def present_values(self) -> stale_forms.Values:
        return stale_forms.present_values(self)

    def shown_values(self) -> str:
        """A hidden input, which every page that edits a record puts into its form."""
        return stale_forms.hidden_input(self, self.present_values) if self.is_edit else ""

    @cached_property
    def is_edit(self) -> bool:
        return self.instance.pk is not None

    def full_clean(self) -> None:
        if not (self.is_edit and isinstance(self.data, QueryDict) and stale_forms.INPUT_NAME in self.data):
            return super().full_clean()
        self.data, conflicts = stale_forms.merge(self, self.data, self.present_values)
        super().full_clean()
        for name, message in conflicts.items():
            self.add_error(name, message)
        return None

    def _post_clean(self) -> None:
        forms.models.construct_instance(self, self.instance, self._meta.fields)

    def clean(self) -> dict[str, Any]:
        values = self.cleaned_data
        # The picker drops seconds, which would make an untouched time look edited.
        for name, field in self.fields.items():
            stored = getattr(self.instance, name, None) if isinstance(field, forms.DateTimeField) else None
            if stored and self.instance.pk and values.get(name) == stored.replace(second=0, microsecond=0):
                values[name] = stored
        return values

    def service_arguments(self) -> dict[str, Any]:
        """What the saving service needs besides the instance."""
        names = [field.name for field in self.instance._meta.many_to_many]
        related = {name: self.cleaned_data[name] for name in names if name in self.cleaned_data}
        return {"related": related} if related else {}

    def offer(self, name: str, choices: models.QuerySet[Any]) -> None:
        cast("forms.ModelChoiceField[Any]", self.fields[name]).queryset = choices

    def freeze(self, *names: str) -> None:
        for name in names:
            self.fields[name].disabled = True


def show_refusal(form: forms.BaseForm, error: ValidationError) -> None:
    by_field = error.message_dict if hasattr(error, "error_dict") else {NON_FIELD_ERRORS: error.messages}
    for name, messages in by_field.items():
        for message in messages:
            form.add_error(name if name in form.fields else None, message)
