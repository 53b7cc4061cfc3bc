"""Asking before a step that cannot be undone, with a list of what goes with it."""

import hashlib
from collections.abc import Sequence

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

INPUT_NAME = "confirmed"


class NeedsConfirmation(Exception):
    def __init__(self, question: str, consequences: Sequence[str], button: str) -> None:
        super().__init__(question)
        self.question, self.consequences, self.button = question, consequences, button

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr([self.question, *self.consequences]).encode()).hexdigest()[:16]


def confirm(request: HttpRequest, question: str, consequences: Sequence[str], *, button: str) -> None:
    """In a `button` view, ask first, unless there are no consequences or the user has agreed to these."""
    asked = NeedsConfirmation(question, consequences, button)
    if consequences and request.POST.get(INPUT_NAME) != asked.digest:
        raise asked


def confirmation_page(request: HttpRequest, asked: NeedsConfirmation, back: str) -> HttpResponse:
    """The page that asks. Its form sends the same values again, with a digest of what it showed."""
    own = ("csrfmiddlewaretoken", INPUT_NAME, "next")
    values = [(name, each) for name, sent in request.POST.lists() if name not in own for each in sent]
    context = {
        "title": asked.question,
        "asked": asked,
        "values": [*values, (INPUT_NAME, asked.digest), ("next", back)],
        "has_changed": INPUT_NAME in request.POST,
        "back": back,
    }
    return render(request, "core/confirmation.html", context)
