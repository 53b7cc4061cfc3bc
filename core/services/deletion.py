"""What else is deleted or changed when a record is deleted."""

from collections.abc import Collection
from typing import Any

from django.db import models
from django.db.models.deletion import get_candidate_relations_to_delete

from core import signals
from core.errors import Conflict
from core.text import count, sample

# Nobody has entered these, and nobody would miss them.
BOOKKEEPING = {
    *("core.Delivery", "planner.BudgetWarning", "planner.SchedulerJob", "planner.Job.planned_pool"),
    *("planner.Advice", "planner.QueueState"),
}


def consequences(instance: models.Model) -> list[str]:
    """Sentences for the person who deletes it. There are none for a record that cannot be deleted."""
    try:
        answers = signals.removal_asked.send(type(instance), instance=instance)
    except Conflict:  # The removal itself will be refused, with this cause.
        return []
    return [*dependents(instance), *(sentence for _, answer in answers for sentence in answer or ())]


def dependents(instance: models.Model, *, ignore: Collection[type[models.Model]] = ()) -> list[str]:
    """A sentence for each kind of record that would be deleted with it, or would lose it."""
    if getattr(instance, "IS_ONLY_RETIRED", False):
        return []
    sentences = []
    relations: Any = get_candidate_relations_to_delete(instance._meta)
    for relation in relations:
        model, field = relation.related_model, relation.field
        rows = model._base_manager.filter(**{field.name: instance})
        if not rows.exists():
            continue
        if relation.on_delete is models.PROTECT:
            return []
        if model in ignore or BOOKKEEPING & {model._meta.label, str(field)}:
            continue
        if owner := model._meta.auto_created:  # A row of a many-to-many table.
            if not isinstance(instance, owner):
                owners = owner._base_manager.filter(pk__in=rows.values(owner._meta.model_name))
                sentences.append(f"It is taken out of {_counted(owners)}.")
        elif relation.on_delete is models.CASCADE:
            sentences.append(f"This also deletes {_counted(rows)}.")
        elif relation.on_delete is models.SET_NULL:
            sentences.append(f"This clears the {field.verbose_name} of {_counted(rows)}.")
    return sentences


def _counted(rows: models.QuerySet[Any]) -> str:
    meta, number = rows.model._meta, rows.count()
    names = sample([str(row) for row in rows.order_by("pk")[:5]], number)
    return f"{count(number, str(meta.verbose_name), str(meta.verbose_name_plural))}: {names}"
