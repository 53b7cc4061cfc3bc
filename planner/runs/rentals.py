"""Rented machines, and what invoices say about runs."""

from collections.abc import Collection, Iterable
from datetime import datetime

from django.core.exceptions import ValidationError

from core.bulk import CHUNK
from core.models import User
from core.services import audit
from planner.models import Rental, Run


def rental_save(
    rental: Rental, *, by: User | None, related: audit.Related | None = None, now: datetime | None = None
) -> Rental:
    runs = (related or {}).get("runs", rental.runs.all() if rental.pk else ())
    if stray := runs_elsewhere([run.pk for run in runs], rental.provider_id):
        raise ValidationError({"runs": f"Run {stray[0]} did not take place at this provider."})
    return audit.save(rental, by=by, related=related, now=now)


def runs_elsewhere(run_ids: Collection[int], provider_id: int) -> list[int]:
    """The ids among `run_ids` that are not runs at this provider."""
    there = Run.objects.filter(pk__in=run_ids, pool__site__provider=provider_id)
    return sorted(set(run_ids) - set(there.values_list("pk", flat=True)))


def runs_mark_billed(run_ids: Iterable[int], *, is_billed: bool) -> None:
    """Sets `is_billed` and leaves their trust alone, since a re-issued invoice may take this back."""
    ids = sorted(run_ids)
    for first in range(0, len(ids), CHUNK):
        Run.objects.filter(pk__in=ids[first : first + CHUNK]).update(is_billed=is_billed)
