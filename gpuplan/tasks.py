import logging

from celery import shared_task
from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from core.services.idempotency import forget_old_requests
from gpuplan.operations.heartbeat import remove_dead_processes
from planner.logs.services import logs_expire
from planner.plans.pruning import prune_plans

logger = logging.getLogger(__name__)


@shared_task
def tidy() -> None:
    if pruned := prune_plans(days=settings.PLAN_DAYS, now=timezone.now()):
        logger.info("Pruned %s old plans", pruned)
    logs_expire(days=settings.JOB_LOG_DAYS, now=timezone.now())
    remove_dead_processes(now=timezone.now())
    forget_old_requests(now=timezone.now())
    SessionStore.clear_expired()
