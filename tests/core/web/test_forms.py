import pytest
from django import forms
from django.test.html import parse_html

from core.web.forms import SelectInput


@pytest.mark.parametrize("value", [None, "", 2, "gone"])
def test_the_quick_select_is_written_as_djangos_is(value):
    choices = [("", "Any"), (1, "<b>North</b>"), (2, 'South & "East"')]
    ours, theirs = (
        parse_html(widget(choices=choices).render("pool", value, {"id": "pool", "required": True}))
        for widget in (SelectInput, forms.Select)
    )
    assert ours == theirs
