"""Errors of back ends, classified by what the caller should do next."""

from collections.abc import Sequence
from typing import Any


class BackendError(Exception):
    """A back end cannot be reached, or its answer cannot be understood. The message is for the user."""


class Unreachable(BackendError):
    """No answer, or a transient fault. The call may still have taken effect."""


class Refusal(BackendError):
    """A definite refusal. `made` holds the workers of a multi-machine order that exist already."""

    def __init__(self, message: str, made: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.made = made


class NoCapacity(Refusal):
    """The GPUs are not available now. Another pool or a later attempt may work."""


class Rejected(Refusal):
    """The request itself is wrong, so sending it again cannot help."""


class NeedsAdmin(Refusal):
    """Credit, a quota, credentials, permissions or a library is missing."""
