from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator

from core.web.forms import RecordForm
from fleet.backends.kubernetes.keda import Scaling
from fleet.models import Purchase, SharedNodes
from fleet.selectors import active_pools
from fleet.services.sharing import nodes_named
from fleet.sharing import mig
from fleet.sharing.slices import Impossible, Mode

WITH_REPLICAS = [mode for mode in Mode if mode.has_replicas]


class SharedNodesForm(RecordForm[SharedNodes]):
    switch = "mode"
    kinds_by_field = {
        "layout": [mode for mode in Mode if mode.has_layout],
        "replicas": WITH_REPLICAS,
        "across_teams": WITH_REPLICAS,
        "uses_dra": [Mode.MIG],
    }
    headings = {"pool": "Nodes", "mode": "GPU partitioning", "team": "Teams"}
    field_order = ["pool", "num_nodes", "nodes", "mode"]

    num_nodes = forms.IntegerField(
        label="Number of nodes",
        required=False,
        min_value=1,
        help_text="They are taken from the pool's last racks.",
    )
    nodes = forms.CharField(
        label="Or node names",
        required=False,
        widget=forms.Textarea({"rows": 3}),
        help_text="One on each line, or with commas between them.",
    )
    layout = forms.CharField(
        required=False, help_text="The instances on each GPU, such as 7 x 1g.10gb, or 3g.40gb + 2 x 2g.20gb."
    )

    class Meta(RecordForm.Meta):
        model = SharedNodes
        fields = ["pool", "mode", "layout", "replicas", "slowdown", "uses_dra", "team", "across_teams"]
        help_texts = {
            "replicas": "The jobs that divide one GPU or instance, with its compute and its memory."
        }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.offer("pool", active_pools().filter(purchase=Purchase.OWN))
        if isinstance(layout := self.initial.get("layout"), dict):
            self.initial["layout"] = mig.layout_text(layout)
        if self.instance.pk:
            self.freeze("pool")
            names = [node.name for node in self.instance.nodes.all()]
            fixed = {"pool": self.instance.pool_id, "nodes": "\n".join(names)}
            self.initial = {"num_nodes": len(names), **self.initial, **fixed}

    def clean_layout(self) -> dict[str, int]:
        try:
            return mig.layout_from(self.cleaned_data["layout"]) if self._shows("layout") else {}
        except Impossible as error:
            raise ValidationError(str(error)) from None

    def clean(self) -> dict[str, Any]:
        """Reset the fields that the mode hides, whose values are left over from another mode."""
        for name, default in {"replicas": 1, "across_teams": False, "uses_dra": False}.items():
            if not self._shows(name):
                self.errors.pop(name, None)
                self.cleaned_data[name] = default
                setattr(self.instance, name, default)
        self.instance.layout = self.cleaned_data.get("layout", {})
        return super().clean()

    def service_arguments(self) -> dict[str, Any]:
        names = [name.strip() for line in self.cleaned_data["nodes"].splitlines() for name in line.split(",")]
        nodes = nodes_named(self.instance.pool, list(filter(None, names)))
        return {"num_nodes": self.cleaned_data["num_nodes"], "nodes": nodes}

    def _shows(self, name: str) -> bool:
        return self.cleaned_data.get("mode") in self.kinds_by_field[name]


def _name(pattern: str) -> list[RegexValidator]:
    message = "Kubernetes takes lower-case letters, digits and hyphens, with no hyphen at either end."
    return [RegexValidator(rf"\A[a-z0-9]({pattern}*[a-z0-9])?\Z", message)]


class ScalingForm(forms.Form):
    """The page and the API both read their query with it. `autoscaling.scaling_form` has the defaults."""

    target = forms.CharField(max_length=253, validators=_name("[a-z0-9.-]"), help_text="The workload's name.")
    target_kind = forms.ChoiceField(
        label="Workload kind", choices=[(each, each) for each in ("Deployment", "StatefulSet")]
    )
    namespace = forms.CharField(
        required=False, max_length=63, validators=_name("[a-z0-9-]"), help_text="Empty: that of kubectl."
    )
    prometheus = forms.CharField(
        label="Prometheus address",
        max_length=500,
        validators=[
            RegexValidator(r"\Ahttps?://[!-~]+\Z", "Give an address such as http://prometheus:9090.")
        ],
        help_text="As KEDA reaches it. gpuplan does not call it.",
    )
    query = forms.CharField(
        max_length=2000,
        widget=forms.Textarea({"rows": 3}),
        help_text="The requests that wait. To wake from zero, count them in front of the replicas.",
    )
    threshold = forms.FloatField(
        min_value=0.001, max_value=10**9, help_text="Waiting requests for each replica."
    )

    def scaling(self) -> Scaling:
        return Scaling(**self.cleaned_data)
