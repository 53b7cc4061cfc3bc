import getpass
import math
import re
from datetime import UTC, datetime
from functools import cache
from zoneinfo import available_timezones

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.utils.deconstruct import deconstructible

from core.weekly_windows import parse_week

currency_code = RegexValidator(r"\A[A-Z]{3}\Z", "Use a three-letter code in capitals, such as EUR or USD.")


@deconstructible
class Between:
    """Like Django's pair of limits, except that NaN fails too."""

    def __init__(self, lowest: float, highest: float) -> None:
        self.lowest, self.highest = lowest, highest

    def __call__(self, value: float) -> None:
        if isinstance(value, float) and math.isnan(value):
            raise ValidationError("Enter a number.", code="invalid")
        message = f"Enter a number from {self.lowest:,} to {self.highest:,}."
        MinValueValidator(self.lowest, message)(value)
        MaxValueValidator(self.highest, message)(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Between) and vars(self) == vars(other)


def plausible_time(value: datetime) -> None:
    # Up to the end of 31 December 2099, in any zone.
    if not datetime(2000, 1, 1, tzinfo=UTC) <= value < datetime(2100, 1, 2, tzinfo=UTC):
        raise ValidationError("Enter a time between the years 2000 and 2099.", code="invalid")


@cache
def time_zones() -> list[str]:
    return sorted(available_timezones() - {"localtime", "Factory"})


def known_time_zone(name: str) -> None:
    if name not in time_zones():
        raise ValidationError("Use the name of a time zone, such as Europe/Berlin.", code="invalid")


def valid_week(text: str) -> None:
    try:
        parse_week(text)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def unprivileged_unix_user(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name):
        raise ValidationError("This is not the name of a Unix user.", code="invalid")
    if name in ("root", getpass.getuser()):
        message = f"Jobs that run as {name} could read gpuplan's secret key and database."
        raise ValidationError(message, code="invalid")
