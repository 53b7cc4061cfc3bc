import pytest
from django.core.exceptions import ValidationError

from core.validators import valid_week
from core.weekly_windows import openings, tidy_week
from tests.company import ZONE, local


@pytest.mark.parametrize(
    "text", ["Mon-Fri 22:00-06:00; Sat-Sun", "weekends; monday to friday 22–6", "Sa, So\nMo-Fr 22.00 - 06.00"]
)
def test_weekly_hours_have_one_tidy_spelling(text):
    assert tidy_week(text) == "Mon-Fri 22:00-06:00; Sat-Sun"


@pytest.mark.parametrize("text", ["nights", "Mon 22:10-06:00", "Mon 25-3", ";"])
def test_weekly_hours_that_make_no_sense_are_refused(text):
    with pytest.raises(ValidationError):
        valid_week(text)


def test_openings_join_and_follow_the_clocks_when_they_change():
    start, end = (int(local(at).timestamp()) for at in ("2026-03-27 12:00", "2026-03-30 12:00"))
    ((opens, closes),) = openings("Mon-Fri 22:00-06:00; Sat-Sun", ZONE, start, end)
    assert (opens, (closes - opens) / 3600) == (local("2026-03-27 22:00").timestamp(), 2 + 47)
