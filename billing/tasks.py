from celery import shared_task
from django.utils import timezone

from billing.parsers.staging import discard_abandoned
from billing.services import reconciliations


@shared_task
def reconcile() -> None:
    reconciliations.mark_stale_by_runs()
    reconciliations.reconcile_stale(timezone.now())
    reconciliations.discard_outdated(timezone.now())
    discard_abandoned(timezone.now())
