from typing import Any

from django import template

from billing.models import Invoice
from billing.selectors.disputes import disputes_on

register = template.Library()


@register.inclusion_tag("billing/invoice_disputes.html")
def invoice_disputes(invoice: Invoice, key: str = "") -> dict[str, Any]:
    """The card with the invoice's disputes, or with those of one of its machines."""
    disputes = disputes_on(invoice)
    return {"disputes": disputes.filter(subject_key=key) if key else disputes}
