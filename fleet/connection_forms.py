"""The one form of a connection, and that of its team mappings."""

from typing import Any, cast

from django import forms
from django.db.models import Q
from django.urls import reverse
from django.utils.functional import cached_property
from django.utils.html import format_html

from core.web.forms import RecordForm, SuggestInput, form_field
from fleet.backends.registry import BACKEND_TYPES, kind_choices
from fleet.connections import Connection, all_connections
from fleet.models import Backend, Cluster, Pool, StorageRoot, TeamMapping
from fleet.selectors import active_pools, own_sites, usable_sites
from fleet.services.connections import DEFAULT_TEAM

ACCESS_FIELDS = ("address", "token", "authority")
OBSERVING_FIELDS = ("site", "default_team", "gpu_type", "usual_hours", "stale_minutes", *ACCESS_FIELDS)
# The launch settings that only some kinds have.
KIND_FIELDS = tuple(dict.fromkeys(name for rules in BACKEND_TYPES.values() for name in rules.form_fields))
SCHEDULERS = tuple(Cluster.Kind.values)


def _common_roots() -> list[str]:
    return list(StorageRoot.objects.filter(team=None).values_list("location", flat=True))


class ConnectionForm(RecordForm[Backend]):
    """Its instance is the connection's launch settings, which are saved only if they are needed."""

    kind = forms.ChoiceField(choices=kind_choices)
    launches = forms.BooleanField(
        label="Launch jobs",
        required=False,
        help_text=(
            "gpuplan starts every job on these pools that has a command, which may cost money. Switched off, "
            "it keeps these settings, and follows the jobs that it has launched to their end."
        ),
    )
    root = forms.CharField(
        label="Storage root",
        required=False,
        max_length=500,
        widget=SuggestInput(_common_roots),
        help_text="For the jobs' files: s3://bucket/prefix, or a folder with the same path on all machines.",
    )
    pools = forms.ModelMultipleChoiceField(
        Pool.objects.none(), required=False, widget=forms.CheckboxSelectMultiple
    )
    switch = "kind"
    headings = {"launches": "Launching"}
    kinds_by_field = {
        **dict.fromkeys(OBSERVING_FIELDS, SCHEDULERS),
        **dict.fromkeys(ACCESS_FIELDS, (Cluster.Kind.KUBERNETES.value,)),
        **{
            name: tuple(kind for kind, rules in BACKEND_TYPES.items() if name in rules.form_fields)
            for name in KIND_FIELDS
        },
    }

    class Meta(RecordForm.Meta):
        model = Backend
        fields = ["name", *KIND_FIELDS]

    def __init__(self, data: Any, stored: Connection | None, initial: dict[str, Any]) -> None:
        self.stored = stored
        self.cluster, backend = (stored.cluster, stored.backend) if stored else (None, None)
        super().__init__(data, instance=backend)
        self._add_observing_fields()
        self._offer_pools(backend)
        self.order_fields(["name", "kind", *OBSERVING_FIELDS, "launches", "root", "pools"])
        for name in ("root", *KIND_FIELDS):
            self.fields[name].widget.attrs["data-launching"] = True
        roots = _common_roots()
        self.initial["root"] = backend.root.location if backend else roots[0] if len(roots) == 1 else ""
        if stored:
            self.initial.update(
                {"name": stored.name, "kind": stored.record.kind, "launches": stored.launches}
            )
            self.freeze("kind")
        else:
            self.initial.update({"kind": Cluster.Kind.SLURM, **initial})

    @cached_property
    def is_edit(self) -> bool:
        return self.stored is not None

    def connection(self) -> Connection:
        """The connection as the form describes it."""
        values = self.cleaned_data
        cluster, backend = self.cluster, self.instance
        is_renamed = not self.stored or self.stored.name != values["name"]
        if cluster is None and self._observes():
            cluster = Cluster(kind=values["kind"])
        if cluster:
            cluster.name = values["name"]
            for name in OBSERVING_FIELDS:
                field = Cluster._meta.get_field(name)
                if field.is_relation and values[name] is None:
                    setattr(cluster, f"{name}_id", None)
                else:
                    setattr(
                        cluster,
                        name,
                        cast(Any, field).get_default() if values[name] is None else values[name],
                    )
        if cluster and not (backend.pk or values["launches"]):
            return Connection(cluster, None)
        if is_renamed or not backend.pk:  # Otherwise it keeps the name by which the API knows it.
            backend.name = values["name"]
        backend.kind, backend.is_enabled = values["kind"], values["launches"]
        for name in backend.rules.form_fields:
            setattr(backend, name, values.get(name, ""))
        return Connection(cluster, backend)

    def _post_clean(self) -> None:
        """`connection` fills in both parts."""

    def _observes(self) -> bool:
        values = self.cleaned_data
        if values["kind"] == Cluster.Kind.KUBERNETES:  # It can launch without an observer's token.
            launches = values["launches"] or self.instance.pk
            return bool(values["address"] or values["token"] or not launches)
        return values["kind"] in SCHEDULERS and bool(values["site"] or not self.stored)

    def _add_observing_fields(self) -> None:
        widgets: dict[str, Any] = {
            "token": forms.PasswordInput({"autocomplete": "off"}),
            "authority": forms.Textarea({"rows": 3}),
        }
        fields = forms.fields_for_model(
            Cluster, OBSERVING_FIELDS, widgets=widgets, formfield_callback=form_field
        )
        for field in fields.values():
            field.required = False
        self.fields |= fields
        fields["token"].help_text = format_html(
            'Of an account that can only list. Create it with <a href="{}">gpuplan-observer.yaml</a>, and '
            "read the token and the certificate from the secret gpuplan-observer. It is never shown again.",
            reverse("cluster-set-up", args=[Cluster.Kind.KUBERNETES]),
        )
        site, team = (cast("forms.ModelChoiceField[Any]", fields[name]) for name in ("site", "default_team"))
        team.empty_label = f"A team called {DEFAULT_TEAM}"
        if self.cluster:
            self.initial.update(forms.model_to_dict(self.cluster, OBSERVING_FIELDS) | {"token": ""})
            self.freeze("site")
            return
        self.offer("site", free := own_sites().filter(cluster=None))
        site.empty_label = "None: it is not observed" if self.stored else "A new site with this name"
        if not self.stored and len(free) == 1:
            self.initial["site"] = free[0].pk

    def _offer_pools(self, backend: Backend | None) -> None:
        free = Q(backend=None, site__in=usable_sites())
        if self.stored:
            free &= Q(purchase__in=self.stored.rules.purchases)
        if self.cluster:
            free &= Q(site=self.cluster.site_id)
        self.offer("pools", active_pools().filter(Q(backend=backend or 0) | free))
        self.initial["pools"] = list(backend.pools.filter(retired_at=None)) if backend else []
        if not backend:
            self.fields[
                "pools"
            ].help_text = "If you tick none, a scheduler launches on all of its site's pools."


class TeamMappingForm(RecordForm[TeamMapping]):
    connection = forms.ChoiceField()
    launches = forms.BooleanField(
        label="Use for launching",
        required=False,
        help_text="In place of the team's other mapping. Its first namespace or Unix user is used anyway.",
    )
    field_order = ["connection"]
    switch = "connection"

    class Meta(RecordForm.Meta):
        model = TeamMapping
        fields = ["team", "name", "unix_user", "instance_profile"]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connections = {each.key: each for each in all_connections()}
        choices = [(key, each.name) for key, each in self.connections.items()]
        cast(forms.ChoiceField, self.fields["connection"]).choices = choices
        self.kinds_by_field = {
            name: [key for key, each in self.connections.items() if name in _mapping_fields(each)] or ["none"]
            for name in ("name", "unix_user", "instance_profile", "launches")
        }
        if self.instance.pk:
            self.initial["connection"] = Connection.of_mapping(self.instance).key
            self.initial["launches"] = self.instance.backend_id is not None
            self.freeze("connection")

    def clean(self) -> dict[str, Any]:
        values = super().clean()
        # A browser also sends the fields that it hides for this connection.
        for name, keys in self.kinds_by_field.items():
            if values.get("connection") not in keys:
                self.errors.pop(name, None)
                values[name] = False if name == "launches" else ""
        return values

    def service_arguments(self) -> dict[str, Any]:
        values = self.cleaned_data
        return {"connection": self.connections[values["connection"]], "launches": values["launches"]}


def _mapping_fields(connection: Connection) -> tuple[str, ...]:
    if connection.backend is None:
        return ("name",)
    return (*connection.rules.mapping_fields, *(["launches"] if connection.cluster else []))
