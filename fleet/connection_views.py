"""The list of connections, and the pages that add, edit and remove one."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django_tables2 import RequestConfig

from core.locks import writing
from core.models import Role
from core.web.access import SignedIn, button, needs
from core.web.confirmation import confirm
from core.web.pages import PAGE_SIZE, editing, posted, submitted
from fleet.connection_forms import ConnectionForm
from fleet.connections import Connection, all_connections
from fleet.models import Backend, Cluster
from fleet.services.connections import connection_remove, connection_save, removal_consequences
from fleet.tables import ConnectionTable

ABOUT = "A Slurm cluster, a Kubernetes cluster or a provider account. gpuplan reads it, and may launch on it."


# The model whose id an address has: Backend for a connection that does not observe.
Part = type[Cluster] | type[Backend]


def connection_or_404(part: Part, pk: int) -> Connection:
    return Connection.of(
        get_object_or_404(Cluster, pk=pk) if part is Cluster else get_object_or_404(Backend, pk=pk)
    )


@needs(Role.PLANNER)
def connection_list(request: SignedIn) -> HttpResponse:
    words = request.GET.get("q", "").casefold().split()
    rows = [
        each
        for each in all_connections()
        if all(
            word in f"{each} {each.kind_label} {each.cluster and each.cluster.site}".casefold()
            for word in words
        )
    ]
    table = ConnectionTable(rows, exclude=() if request.user.is_admin else ("actions",))
    RequestConfig(request, paginate={"per_page": PAGE_SIZE}).configure(table)
    context = {
        "table": table,
        "filtered": bool(words),
        "title": "Connections",
        "about": ABOUT,
        "add_url": reverse("connection-add") if request.user.is_admin else "",
        "add_label": "Add connection",
    }
    return render(request, "core/list.html", context)


@needs(Role.ADMIN)
def edit(request: SignedIn, part: Part = Cluster, pk: int | None = None) -> HttpResponse:
    with editing(request, part, pk):
        stored = None if pk is None else connection_or_404(part, pk)
        if stored and stored.backend and request.method == "POST":
            # The dispatcher writes its columns without the writers' lock.
            stored.backend.refresh_from_db(from_queryset=Backend.objects.select_for_update(no_key=True))
        context = {"title": stored.name if stored else "Add connection", "about": ABOUT}
        if stored:
            context |= {"delete_url": stored.delete_url, "delete_label": "Remove"}
        has_consequences = bool(stored and removal_consequences(stored))
        form = ConnectionForm(posted(request), stored, request.GET.dict())

        def save() -> None:
            root, pools = form.cleaned_data["root"], form.cleaned_data["pools"]
            saved.append(connection_save(form.connection(), by=request.user, root=root, pools=pools))

        saved: list[Connection] = []
        if submitted(form, save):
            messages.success(request, f"Saved {saved[0]}.")
            return redirect(saved[0].get_absolute_url())
    rest = {"form": form, "back": reverse("connection-list"), "has_consequences": has_consequences}
    return render(request, "core/form.html", {**context, **rest})


@button(Role.ADMIN)
def remove(request: SignedIn, pk: int, part: Part = Cluster) -> str:
    with writing(part, pk):
        connection = connection_or_404(part, pk)
        confirm(request, f"Remove {connection}?", removal_consequences(connection), button="Remove")
        connection_remove(connection, by=request.user)
    is_kept = connection.backend and connection.backend.pk
    return f"{connection} no longer observes or launches." if is_kept else f"{connection} is removed."
