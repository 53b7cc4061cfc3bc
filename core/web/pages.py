"""The list, add, edit and delete pages that plain records share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import django_tables2 as tables
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template import Context
from django.urls import URLPattern, path, reverse
from django.utils.text import capfirst
from django_tables2.rows import BoundRows

from core.errors import Conflict
from core.locks import writing
from core.models import Role, Singleton
from core.pagination import DeferredJoinPaginator
from core.services import audit
from core.services.deletion import consequences
from core.web.access import SignedIn, View, button, needs
from core.web.confirmation import confirm
from core.web.forms import RecordForm, show_refusal

PAGE_SIZE = 50
MAX_PAGE_SIZE = 1000
MOST_KEYS = 5000


def list_page(
    request: HttpRequest,
    rows: QuerySet[Any],
    table_class: type[tables.Table],
    *,
    search: Sequence[str],
    template: str = "core/list.html",
    hide: Sequence[str] = (),
    **context: Any,
) -> HttpResponse:
    table = table_class(searched(rows, request, search), exclude=hide)
    table.context = Context(context)  # For the templates of its cells.
    sort_and_page(table, request)
    filtered = any(value for name, value in request.GET.items() if name not in ("sort", "page"))
    return render(request, template, {"table": table, "filtered": filtered, **context})


def sort_and_page(table: tables.Table, request: HttpRequest) -> None:
    tables.RequestConfig(request, paginate=False).configure(table)
    asked = request.GET.get("per_page", "")
    size = min(max(1, int(asked[:9])), MAX_PAGE_SIZE) if asked.isdecimal() else PAGE_SIZE
    table.paginator = DeferredJoinPaginator(table.data.data, size)
    table.page = table.paginator.get_page(request.GET.get("page"))
    table.page.object_list = BoundRows(table.page.object_list, table)


def searched(rows: QuerySet[Any], request: HttpRequest, fields: Sequence[str]) -> QuerySet[Any]:
    """The rows in which each word of the search occurs in one of the fields."""
    for word in request.GET.get("q", "").split()[:10]:
        rows = rows.filter(_occurs(word, rows.model, fields))
    return rows


def _occurs(word: str, model: Any, fields: Sequence[str]) -> Q:
    """A related table is searched once, where a join would search it again for each row."""
    own, related = [], defaultdict(list)
    choices = {field.name: dict(field.flatchoices) for field in model._meta.concrete_fields}
    for name, _, rest in (field.partition("__") for field in fields):
        if rest:
            related[name].append(rest)
        elif name == "pk":
            own.append(Q(pk__in=[int(word)] if word.isdecimal() and len(word) < 18 else []))
        elif values := choices.get(name):  # Comparing each row's text is far slower.
            own.append(Q((f"{name}__in", [value for value in values if word.lower() in value.lower()])))
        else:
            own.append(Q((f"{name}__icontains", word)))
    for name, theirs in related.items():
        other = model._meta.get_field(name).related_model
        matches = (
            other._base_manager.filter(_occurs(word, other, theirs)).order_by().values_list("pk", flat=True)
        )
        # With a list of keys, the database uses its indexes, and does not search again to count the rows.
        keys = list(matches[: MOST_KEYS + 1])
        own.append(Q((f"{name}__in", keys if len(keys) <= MOST_KEYS else matches)))
    return Q(*own, _connector=Q.OR)


def submitted(form: BaseForm, act: Callable[[], object]) -> bool:
    """Call the service when the form is filled in correctly. Its refusal becomes the form's error."""
    if not form.is_valid():
        return False
    try:
        act()
    except ValidationError as error:
        show_refusal(form, error)
    except Conflict as conflict:
        form.add_error(None, str(conflict))
    return not form.errors


def posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def editing(request: HttpRequest, model: type[Model], pk: int | None) -> AbstractContextManager[None]:
    """Around reading a record and saving its form, so that nobody writes in between."""
    return writing(model, pk) if request.method == "POST" else nullcontext()


@dataclass(frozen=True)
class RecordPages:
    """Pages for one model, with the URL names `<name>-list`, `-add`, `-edit` and `-delete`."""

    name: str
    rows: Callable[[], QuerySet[Any]]
    table: type[tables.Table] | None  # None: the list is a page of its own.
    form: type[RecordForm[Any]]
    search: Sequence[str]
    about: str
    read_role: str = Role.PLANNER
    write_role: str = Role.PLANNER
    save: Callable[..., Model] = audit.save
    delete: Callable[..., None] | None = audit.delete
    delete_label: str = "Delete"
    verbose_name: str = ""  # In place of the model's.
    # A model that must have a row first, and the name of its pages.
    prerequisite: tuple[Callable[[], QuerySet[Any]], str, str] | None = None

    def urls(self, prefix: str) -> list[URLPattern]:
        edit = needs(self.write_role)(self.edit)
        urls = [
            path(f"{prefix}/add/", edit, name=f"{self.name}-add"),
            path(f"{prefix}/<id:pk>/", edit, name=f"{self.name}-edit"),
        ]
        if self.table:
            urls.append(path(f"{prefix}/", needs(self.read_role)(self.show_list), name=f"{self.name}-list"))
        if self.delete:
            remove = button(self.write_role)(self.remove)
            urls.append(path(f"{prefix}/<id:pk>/delete/", remove, name=f"{self.name}-delete"))
        return urls

    @property
    def noun(self) -> str:
        return self.verbose_name or str(self.rows().model._meta.verbose_name)

    def show_list(self, request: SignedIn) -> HttpResponse:
        assert self.table
        may_write = request.user.has_role(self.write_role)
        plural = f"{self.noun}s" if self.verbose_name else self.rows().model._meta.verbose_name_plural
        return list_page(
            request,
            self.rows(),
            self.table,
            search=self.search,
            hide=() if may_write else ("actions",),
            title=capfirst(plural),
            about=self.about,
            add_url=reverse(f"{self.name}-add") if may_write else "",
            add_label=f"Add {self.noun}",
            edit_view=f"{self.name}-edit",
            missing=self._missing(),
        )

    def edit(self, request: SignedIn, pk: int | None = None) -> HttpResponse:
        back = reverse(f"{self.name}-list")
        with editing(request, self.rows().model, pk):
            instance = get_object_or_404(self.rows(), pk=pk) if pk is not None else None
            form = self.form(posted(request), instance=instance, initial=None if pk else request.GET.dict())
            title = str(instance) if instance else f"Add {self.noun}"
            if submitted(form, lambda: self.save(form.instance, by=request.user, **form.service_arguments())):
                messages.success(request, f"Saved {form.instance}.")
                return redirect(back)
        context = {
            "form": form,
            "title": title,
            "about": self.about,
            "back": back,
            "missing": self._missing(),
        }
        if pk and self.delete:
            context |= {
                "delete_url": reverse(f"{self.name}-delete", args=[pk]),
                "delete_label": self.delete_label,
                "has_consequences": bool(consequences(self.rows().get(pk=pk))),
            }
        return render(request, "core/form.html", context)

    def remove(self, request: SignedIn, pk: int) -> str:
        assert self.delete
        with writing(self.rows().model, pk):
            instance = get_object_or_404(self.rows(), pk=pk)
            question = f"{self.delete_label} {instance}?"
            confirm(request, question, consequences(instance), button=self.delete_label)
            self.delete(instance, by=request.user)
        return f"{instance} is removed."

    def _missing(self) -> dict[str, str] | None:
        if self.prerequisite and not self.prerequisite[0]().exists():
            return {"url": reverse(f"{self.prerequisite[1]}-add"), "noun": self.prerequisite[2]}
        return None


def singleton_page(
    model: type[Singleton],
    form_class: type[RecordForm[Any]],
    *,
    role: str,
    about: str,
    save: Callable[..., object] = audit.save,
    template: str = "core/form.html",
) -> View:
    def view(request: SignedIn) -> HttpResponse:
        with editing(request, model, 1):
            form = form_class(posted(request), instance=model.load())
            if submitted(form, lambda: save(form.instance, by=request.user)):
                messages.success(request, "Saved.")
                return redirect(request.path)
        return render(request, template, {"form": form, "title": str(form.instance), "about": about})

    return needs(role)(view)


def attachment(name: str, text: str) -> HttpResponse:
    return HttpResponse(
        text, "text/plain; charset=utf-8", headers={"Content-Disposition": f'attachment; filename="{name}"'}
    )
