"""The one way in which pages, API and commands write a record: validate, save, log, announce."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Model, ProtectedError
from django.forms.models import model_to_dict
from django.utils import timezone
from django.utils.text import slugify

from core import signals
from core.currency_codes import validate_currency
from core.errors import Conflict
from core.models import ChangeRecord, User
from core.names import refuse_look_alikes
from core.text import count, listing

M = TypeVar("M", bound=Model)
Related = Mapping[str, Iterable[Model]]
SECRET_FIELDS = {"password", "address", "token"}


@transaction.atomic
def save(instance: M, *, by: User | None, related: Related | None = None, now: datetime | None = None) -> M:
    """`related` holds new values for many-to-many fields. Raises ValidationError."""
    stored = type(instance)._default_manager.filter(pk=instance.pk).first() if instance.pk else None
    before = values_of(stored) if stored else {}
    if getattr(instance, "slug", None) == "":
        fill_slug(instance, getattr(instance, "name", ""))
    instance.full_clean()
    refuse_look_alikes(instance, stored)
    _check_new_currency(instance, stored)
    instance.save()
    for name, rows in (related or {}).items():
        getattr(instance, name).set(rows)
    if fields := record(instance, "changed" if stored else "added", by=by, before=before):
        announce(instance, by=by, now=now, fields=fields)
    return instance


@transaction.atomic
def delete(instance: Model, *, by: User | None, now: datetime | None = None) -> None:
    log(instance, "deleted", by=by, before=values_of(instance))
    try:
        instance.delete()
    except ProtectedError as error:
        raise Conflict(_in_use(instance, error.protected_objects), code="in_use") from None
    announce(instance, by=by, now=now)


def announce(instance: Model, *, by: User | None, now: datetime | None, fields: Iterable[str] = ()) -> None:
    signals.changed.send(
        type(instance), instance=instance, by=by, now=now or timezone.now(), fields=set(fields)
    )


def record(instance: Model, action: str, *, by: User | None, before: dict[str, Any]) -> set[str]:
    """Log how `instance` differs from `before`, and return the names of those fields."""
    after = values_of(instance)
    fields = {name for name, value in after.items() if name not in before or before[name] != value}
    if fields:
        old, new = ({name: side[name] for name in side if name in fields} for side in (before, after))
        log(instance, action, by=by, before=old, after=new)
    return fields


def log(
    instance: Model,
    action: str,
    *,
    by: User | None,
    before: dict[str, Any] | None = None,
    after: dict[str, Any] | None = None,
) -> None:
    values = {"before": _without_secrets(before or {}), "after": _without_secrets(after or {})}
    object_type = str(instance._meta.verbose_name)
    log_action(action, object_type, str(instance)[:250], by=by, object_id=instance.pk, **values)


def log_action(action: str, object_type: str, label: str, *, by: User | None, **columns: Any) -> None:
    """Add an entry to the audit log. Without `object_id` among the columns, it concerns no single record."""
    columns.setdefault("object_id", 0)
    ChangeRecord.objects.create(user=by, action=action, object_type=object_type, label=label, **columns)


def log_access(
    action: str, user: User | None, *, by: User | None, address: str = "", after: dict[str, Any] | None = None
) -> None:
    """Log a sign-in event. An unknown name is not kept: it may be a password in the wrong field."""
    label, pk = (str(user), user.pk) if user else ("(unknown)", 0)
    log_action(action, "user", label, by=by, object_id=pk, address=address, after=after or {})


def values_of(instance: Model) -> dict[str, Any]:
    values = model_to_dict(instance, exclude=["id", "last_login", "groups", "user_permissions"])
    for field in instance._meta.many_to_many:
        if field.name in values:
            values[field.name] = sorted(row.pk for row in values[field.name])
    return values


def fill_slug(instance: Any, words: str) -> None:
    slugs = type(instance)._default_manager.values_list("slug", flat=True)
    instance.slug = free_slug(words, {slug.lower() for slug in slugs})


def free_slug(words: str, taken: set[str]) -> str:
    """A slug that is not in `taken`, to which it is added."""
    base = slugify(words)[:44] or "unnamed"
    candidates = (f"{base}-{number}" if number > 1 else base for number in range(1, len(taken) + 2))
    taken.add(slug := next(slug for slug in candidates if slug not in taken))
    return slug


def _check_new_currency(instance: Model, stored: Model | None) -> None:
    """Check only a new or changed code, so that a record with a made-up one can still be edited."""
    code = getattr(instance, "currency", "")
    if code and code != getattr(stored, "currency", ""):
        try:
            validate_currency(code)
        except ValidationError as error:
            raise ValidationError({"currency": error}) from None


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    return {name: "(hidden)" if name in SECRET_FIELDS and value else value for name, value in values.items()}


def _in_use(instance: Model, users: Iterable[Model]) -> str:
    kinds = Counter(row._meta for row in users)
    counts = [count(n, str(kind.verbose_name), str(kind.verbose_name_plural)) for kind, n in kinds.items()]
    return f"{instance} cannot be deleted, because it is used by {listing(sorted(counts))}."
