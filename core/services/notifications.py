"""Notifications are rows, written with the change that they report; a task sends the copies."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.core.mail import EmailMessage
from django.db.models import Q
from django.urls import reverse

from core.encryption import is_undecryptable
from core.models import Channel, Delivery, Notification, Role, User
from core.models.notifications import OTHER_KEY
from core.services.channels import channel_send

logger = logging.getLogger(__name__)
MAX_ATTEMPTS = 8


@dataclass(frozen=True)
class Message:
    title: str
    path: str
    body: str = ""
    team_id: int | None = None  # None: for the planners
    owner_id: int | None = None  # Of the job. A team's members hear only of their own.
    is_for_owner_only: bool = False


def notify(messages: Iterable[Message], *, now: datetime) -> None:
    """Everyone gets each item in the app, and the whole batch as one message outside it."""
    by_user: defaultdict[User, list[Message]] = defaultdict(list)
    audiences: dict[tuple[int | None, int | None, bool], list[User]] = {}
    items = list(messages)
    if not items:
        return
    for item in items:
        key = (item.team_id, item.owner_id, item.is_for_owner_only)
        if key not in audiences:
            audiences[key] = _audience(item)
        for user in audiences[key]:
            by_user[user].append(item)
    Notification.objects.bulk_create(
        Notification(user=user, title=item.title[:300], body=item.body, path=item.path, created_at=now)
        for user, own in by_user.items()
        for item in own
    )
    for user, own in by_user.items():
        if settings.SENDS_EMAIL and user.email:
            _queue(own, now=now, email=user.email)
    shared = [item for item in items if not item.is_for_owner_only]
    for channel in Channel.objects.all() if shared else ():
        if own := [item for item in shared if item.team_id == channel.team_id]:
            _queue(own, now=now, channel=channel)


def deliver_due(*, now: datetime) -> None:
    for delivery in Delivery.objects.filter(due_at__lte=now).select_related("channel").order_by("pk")[:50]:
        row = Delivery.objects.filter(pk=delivery.pk)
        # Claimed by placement its retry, so a crash while sending delays the message and never loses it.
        retry_at = now + timedelta(minutes=2**delivery.attempts)
        if not row.filter(attempts=delivery.attempts).update(attempts=delivery.attempts + 1, due_at=retry_at):
            continue
        error = _attempt(delivery)
        Channel.objects.filter(pk=delivery.channel_id or 0).update(last_error=error[:300])
        if error:
            logger.warning("Could not notify %s: %s", delivery.channel or delivery.email, error)
        if error and delivery.attempts + 1 >= MAX_ATTEMPTS:
            _notify_admins(delivery, error, now=now)
        if not error or delivery.attempts + 1 >= MAX_ATTEMPTS:
            row.delete()


def _attempt(delivery: Delivery) -> str:
    if delivery.attempts >= MAX_ATTEMPTS:
        return "The worker stopped while sending."
    try:
        return _send(delivery)
    except Exception as error:  # One message must not hold up the others. Its text may name a secret.
        return f"Sending failed with {type(error).__name__}."


def _notify_admins(delivery: Delivery, error: str, *, now: datetime) -> None:
    """Only in the app, and not again while the last such notice is unread."""
    title = f"A message to {delivery.channel or delivery.email} could not be sent"[:300]
    for admin in User.objects.filter(role=Role.ADMIN, is_active=True):
        if not admin.notifications.filter(title=title, read_at=None).exists():
            path = reverse("channel-list")
            Notification.objects.create(user=admin, title=title, body=error, path=path, created_at=now)


def _audience(item: Message) -> list[User]:
    wanted = planners = Q(role__in=[Role.PLANNER, Role.ADMIN])
    if item.team_id:
        in_team = Q(teams=item.team_id)
        # An owner who has left the team no longer sees its jobs.
        wanted = Q(pk=item.owner_id or 0) & (in_team | planners)
        if not item.is_for_owner_only:
            wanted |= in_team & ~Q(role=Role.MEMBER)
    return list(User.objects.filter(wanted, is_active=True).exclude(role=Role.VIEWER).distinct())


def _queue(items: list[Message], *, now: datetime, email: str = "", channel: Channel | None = None) -> None:
    title = items[0].title if len(items) == 1 else f"{len(items)} updates from gpuplan"
    title = " ".join(title.split())[:300]
    lines = ([item.title, item.body, settings.BASE_URL + item.path] for item in items)
    body = "\n\n".join("\n".join(filter(None, each)) for each in lines)
    Delivery.objects.create(channel=channel, email=email, title=title, body=body, due_at=now)


def _send(delivery: Delivery) -> str:
    """Return the error, or nothing when the message is sent."""
    if delivery.channel and is_undecryptable(delivery.channel.address):
        return OTHER_KEY
    if is_undecryptable(delivery.body):
        return "The message was stored under another secret key."
    if delivery.channel is None:
        # Readers would decode a name that looks like an encoded word.
        mail = EmailMessage(delivery.title.replace("=?", "= ?"), delivery.body, None, [delivery.email])
        if delivery.attachment is not None:
            mail.attach(delivery.attachment_name, bytes(delivery.attachment))
        try:
            mail.send()
        except OSError as error:
            return str(error)
        return ""
    return channel_send(delivery.channel, delivery.title, delivery.body)
