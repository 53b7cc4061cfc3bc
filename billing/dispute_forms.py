"""The form that settles a dispute, and the filter of their list."""

from typing import Any

from django import forms

from billing.models import Dispute, Item
from billing.selectors.disputes import credit_lines
from billing.states import DisputeState
from core.money import format_money
from planner.filters import Filter, choice


class DisputeFilter(Filter):
    state = choice("All states", DisputeState.choices)


class DisputeForm(forms.Form):
    state = forms.ChoiceField(choices=DisputeState.choices)
    answer = forms.CharField(required=False, max_length=2000, label="The provider's answer")
    credit_line = forms.TypedChoiceField(coerce=int, required=False, empty_value=None)
    amount = forms.DecimalField(
        required=False,
        max_digits=20,
        label="Amount credited",
        help_text="Empty: all that the line covers. The rest is charged to the machine's payers.",
    )

    def __init__(self, data: Any, dispute: Dispute) -> None:
        super().__init__(data, initial={"answer": dispute.answer})
        self.lines = {item.pk: item for item in credit_lines(dispute)}
        choices = [(pk, _label(item, dispute.currency)) for pk, item in self.lines.items()]
        self.fields["credit_line"].choices = [("", "None: the invoice was corrected"), *choices]  # type: ignore[attr-defined]

    def service_arguments(self) -> dict[str, Any]:
        return self.cleaned_data | {"credit_line": self.lines.get(self.cleaned_data["credit_line"])}


def _label(item: Item, currency: str) -> str:
    what = " ".join(filter(None, [item.description[:80], item.resource[-40:]]))
    return f"{item.batch.invoice}: {what}, {format_money(item.amount, currency, 2)}"
