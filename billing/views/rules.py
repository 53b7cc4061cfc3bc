"""The pages for invoice rules, which show a change's effect before they make it."""

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.utils import timezone

from billing.models import BillRule
from billing.selectors.rule_effects import rule_effect
from billing.services.reconciliations import open_invoices
from core.money import format_money
from core.text import count
from core.web.access import SignedIn
from core.web.confirmation import NeedsConfirmation, confirm, confirmation_page
from core.web.pages import RecordPages


class RulePages(RecordPages):
    def edit(self, request: SignedIn, pk: int | None = None) -> HttpResponse:
        if request.method == "POST" and (rule := self._filled_in(request, pk)):
            if not (effect := _effect(rule)) and open_invoices().exists():
                messages.warning(request, f"The rule for {rule} changes nothing on the open invoices.")
            try:
                confirm(request, f"Save the rule for {rule}?", effect, button="Save")
            except NeedsConfirmation as asked:
                values = {name: request.POST.get(name, "") for name in self.form.base_fields}
                back = request.path if pk else reverse("bill-rule-add", query=values)
                return confirmation_page(request, asked, back)
        return super().edit(request, pk)

    def remove(self, request: SignedIn, pk: int) -> str:
        assert self.delete
        rule = get_object_or_404(self.rows(), pk=pk)
        confirm(request, f"Delete the rule for {rule}?", _effect(rule, is_deleted=True), button="Delete")
        self.delete(rule, by=request.user)
        return f"{rule} is removed."

    def _filled_in(self, request: SignedIn, pk: int | None) -> BillRule | None:
        """The unsaved rule. None if the form has an error to show."""
        form = self.form(request.POST, instance=get_object_or_404(self.rows(), pk=pk) if pk else None)
        if not form.is_valid():
            return None
        rule: BillRule = form.instance
        try:
            rule.full_clean()
        except ValidationError:
            return None
        return rule


def _effect(rule: BillRule, *, is_deleted: bool = False) -> list[str]:
    effect = rule_effect(rule, timezone.now(), is_deleted=is_deleted)
    if not (effect.lines or effect.moves):
        return []
    told = [f"It moves {count(effect.lines, 'line')}, with {count(effect.machines, 'machine')}."]
    for move in effect.moves:
        amount = f"{'+' * (move.amount > 0)}{format_money(move.amount, move.currency, 2)}"
        told.append(f"{move.month:%B %Y}, {move.team or move.unallocated}: {amount}")
    if effect.is_estimate:
        told.append("These are estimates: on a large invoice, machines are taken to have no runs.")
    return [*told, "The invoices of closed months stay as they are."]
