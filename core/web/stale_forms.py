"""A form that was opened earlier writes back only the fields that its author changed.

The page carries a digest of each value that it showed. Comparing that with what comes back tells what the
author changed, and comparing it with the record tells what others changed meanwhile.
"""

import hashlib
import json
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import normalize_newlines

INPUT_NAME = "shown_values"
Values = dict[str, list[str]]
Errors = dict[str | None, str]


def present_values(form: forms.BaseForm) -> Values:
    """What a browser would send for each field of a form that was opened now and left alone."""
    return {
        name: _as_sent(each, form.get_initial_for_field(each, name))
        for name, each in form.fields.items()
        if not isinstance(each.widget, forms.PasswordInput | forms.FileInput)
    }


def hidden_input(form: forms.BaseForm, present: Values) -> SafeString:
    digests = {name: _digest(values) for name, values in present.items() if not form.fields[name].disabled}
    return format_html('<input type="hidden" name="{}" value="{}">', INPUT_NAME, json.dumps(digests))


def merge(form: forms.BaseForm, sent: QueryDict, present: Values) -> tuple[QueryDict, Errors]:
    """The sent data with others' changes merged in, and an error for each field in conflict."""
    try:
        shown = dict(json.loads(sent[INPUT_NAME]))  # type: ignore[arg-type]
    except (ValueError, TypeError, RecursionError):
        return sent, {None: "This form is damaged. Open it again."}
    merged, errors = sent.copy(), Errors()
    # Whoever saves nothing new may have gone back to this page to undo their own save.
    has_new_value = any(
        _digest(sent.getlist(name)) not in (shown[name], _digest(values))
        for name, values in present.items()
        if name in shown
    )
    for name, values in present.items():
        authors, stored = _digest(sent.getlist(name)), _digest(values)
        if name not in shown or (authors == shown[name] and has_new_value):
            merged.setlist(name, values)
        elif authors == stored:
            continue
        elif form.fields[name].disabled:
            errors[name] = "This could be changed when you opened the form, but no longer can."
        elif stored != shown[name]:
            errors[name] = (
                f"Since you opened this form, this was changed to: {_in_words(form.fields[name], values)}. "
                "Save again to replace that with your value."
            )
    return merged, errors


def _as_sent(form_field: forms.Field, initial: Any) -> list[str]:
    widget, value = form_field.widget, form_field.prepare_value(initial)
    if isinstance(widget, forms.CheckboxInput):
        return ["on"] if widget.check_test(value) else []
    text: Any = widget.format_value(value)
    return text if isinstance(text, list) else [text or ""]


def _digest(values: list[str]) -> str:
    texts = sorted(normalize_newlines(value).strip() for value in values if value.strip())
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]


def _in_words(form_field: forms.Field, values: list[str]) -> str:
    if isinstance(form_field.widget, forms.CheckboxInput):
        return "ticked" if values else "not ticked"
    labels = {str(key): str(label) for key, label in getattr(form_field, "choices", ()) if key != ""}
    if isinstance(form_field, forms.DateTimeField):
        labels = {value: value.replace("T", " ") for value in values}
    return ", ".join(labels.get(value, value) for value in values if value) or "empty"
