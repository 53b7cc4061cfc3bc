"""What a person is told before a part of the fleet is removed, beyond what foreign keys imply."""

from collections.abc import Collection, Sequence
from typing import Any

from django.db.models import Q, QuerySet, Sum
from django.dispatch import receiver
from django.utils import timezone

from core.signals import removal_asked
from core.text import count, sample
from fleet.backends.locations import is_under
from fleet.models import Cluster, Commitment, GpuAlias, GpuType, Outage, Pool, Quote, Rack, Site, StorageRoot
from fleet.services import hardware, quotes
from fleet.signals import failure_asked
from planner.jobs.models import LOCATIONS
from planner.models import Job, Run
from planner.receivers import protect_sites_of_jobs
from planner.states import JobState, RunState


@receiver(removal_asked, sender=Pool)
def about_pool(instance: Pool, **_: Any) -> list[str]:
    hardware.check_pool_can_go(instance)
    lines = []
    if instance.runs.exists():
        lines.append(f"The pool is retired with its {count(instance.gpus or 0, 'GPU')}. Past days keep them.")
        lines += _interruptions(instance, instance.racks.values_list("pk", flat=True))
        if reservations := instance.reservations.filter(ends_at__gt=timezone.now()).count():
            lines.append(f"{count(reservations, 'reservation')} can no longer be honoured.")
        pinned = _names(Job.objects.filter(pinned_pool=instance, closed_at=None))
        lines += _about("This clears the pinned pool of {}.", pinned, "job")
    if instance.backend:
        lines.append(f"{instance.backend} loses it, and does not launch on a pool that is added later.")
    return lines


@receiver(removal_asked, sender=Rack)
def about_rack(instance: Rack, **_: Any) -> list[str]:
    hardware.check_rack_can_go(instance)
    gpus = instance.pool.gpus or 0
    shared = [node.name for node in instance.nodes.exclude(shared_nodes=None)]
    return [
        f"The rack is retired: {instance.pool} goes from {gpus:,} to {gpus - instance.num_gpus:,} GPUs. "
        "Past days keep it.",
        *_interruptions(instance.pool, [instance.pk]),
        *_about("Sharing ends on {}.", shared, "node"),
    ]


@receiver(failure_asked)
def about_failure(instance: Rack, **_: Any) -> list[str]:
    return _interruptions(instance.pool, [instance.pk])


@receiver(removal_asked, sender=Site)
def about_site(instance: Site, **_: Any) -> None:
    protect_sites_of_jobs(instance)


@receiver(removal_asked, sender=Cluster)
def about_cluster(instance: Cluster, **_: Any) -> list[str]:
    lines = []
    if instance.scheduler_jobs.exists():
        lines.append("Its jobs and their runs stay. A later connection at its site goes on with them.")
    outages = Outage.objects.filter(pool__cluster=instance, ends_at=None).exclude(node=None)
    if gpus := outages.aggregate(gpus=Sum("num_gpus"))["gpus"]:
        lines.append(
            f"Plans count on {count(gpus, 'GPU')} that it shows as out of service, or does not list."
        )
    jobs = Job.objects.filter(pk__in=instance.scheduler_jobs.filter(ended_at=None).values("job"))
    running = _names(jobs.filter(state=JobState.RUNNING))
    waiting = _names(jobs.filter(state__in=[JobState.WAITING, JobState.HELD], is_external=True))
    return [
        *lines,
        *_about("gpuplan assumes the end of {}.", running, "running job"),
        *_about("gpuplan marks as cancelled {}. The scheduler keeps them.", waiting, "waiting outside job"),
    ]


@receiver(removal_asked, sender=Quote)
def about_quote(instance: Quote, **_: Any) -> list[str]:
    quotes.check_quote_can_go(instance, now=timezone.now())
    if instance.is_used:
        return [
            "A run has used this quote, so it ends now, and stays on record. Started runs keep its price."
        ]
    return _lost_rented_pool(instance)


@receiver(removal_asked, sender=Commitment)
def about_commitment(instance: Commitment, **_: Any) -> list[str]:
    quotes.check_commitment_can_go(instance)
    quote = Quote.objects.filter(commitment=instance).first()
    return _lost_rented_pool(quote) if quote else []


@receiver(removal_asked, sender=GpuType)
def about_gpu_type(instance: GpuType, **_: Any) -> list[str]:
    aliases = [alias.alias for alias in GpuAlias.objects.filter(gpu_name__iexact=instance.name)]
    return _about("A file can bring it back, without a speed, through {}.", aliases, "alias", "aliases")


@receiver(removal_asked, sender=StorageRoot)
def about_storage_root(instance: StorageRoot, **_: Any) -> list[str]:
    others = list(StorageRoot.objects.exclude(pk=instance.pk))
    outer = [root for root in others if is_under(instance.location, root.location)]
    if outer:
        root = max(outer, key=lambda root: len(root.location))
        return [f"No file is deleted. They then lie under {root}, which is for {root.team or 'all teams'}."]

    def is_lost(place: str) -> bool:
        return is_under(place, instance.location) and not any(
            is_under(place, root.location) for root in others
        )

    near = Q(*((f"{name}__startswith", instance.location) for name in LOCATIONS), _connector=Q.OR)
    jobs = Job.objects.filter(near, closed_at=None, group=None).values_list("name", *LOCATIONS)
    stranded = [name for name, *places in jobs if any(map(is_lost, places))]
    return [
        "No file is deleted, but gpuplan can no longer read checkpoints, logs or results there.",
        *_about("Until another place is given, it cannot launch {}.", stranded, "open job"),
    ]


def _lost_rented_pool(quote: Quote) -> list[str]:
    line = quote.pool_lookup
    pool = Pool.objects.filter(**line).first()
    if pool is None or Quote.objects.filter(**line).exclude(pk=quote.pk).exists():
        return []
    lines = [f"The rented pool {pool} has no other quote, so it is deleted with its settings."]
    if pool.backend:
        lines.append(f"{pool.backend} loses it, and does not launch on the pool that a later quote makes.")
    jobs = Job.objects.filter(Q(planned_pool=pool) | Q(pinned_pool=pool), closed_at=None)
    return [*lines, *_about("This takes the planned or pinned pool from {}.", _names(jobs), "job")]


def _interruptions(pool: Pool, rack_ids: Collection[int] | QuerySet[Any, Any]) -> list[str]:
    racks = set(rack_ids)
    interrupted: list[str] = []
    observed: list[str] = []
    for run in Run.objects.filter(pool=pool, state=RunState.RUNNING).select_related("job").order_by("pk"):
        if any(rack in racks for rack, _ in run.racks):
            (observed if run.nodes and pool.cluster_id else interrupted).append(run.job.name)
    return [
        *_about("This interrupts {}. Work since the last checkpoint is lost.", interrupted, "running job"),
        *_about("The scheduler decides what becomes of {}.", observed, "running job"),
    ]


def _names(jobs: QuerySet[Job]) -> list[str]:
    return list(jobs.order_by("pk").values_list("name", flat=True))


def _about(sentence: str, names: Sequence[str], noun: str, plural: str = "") -> list[str]:
    """The sentence with the number of names and the first few, or nothing if there are none."""
    if not names:
        return []
    return [sentence.format(f"{count(len(names), noun, plural)}: {sample(list(names[:5]), len(names))}")]
