from billing.models.chargeback import ChargebackEntry, ClosedMonth, FormerRate, InternalRate, MonthMail
from billing.models.disputes import Dispute
from billing.models.invoices import Batch, Invoice, Item, RawBlock, Source
from billing.models.results import Entry, Match, Reconciliation, Subject
from billing.models.rules import BilledCostMonth, BillRule, Decision, Tolerances

__all__ = [
    "Batch",
    "BillRule",
    "BilledCostMonth",
    "ChargebackEntry",
    "ClosedMonth",
    "Decision",
    "Dispute",
    "Entry",
    "FormerRate",
    "InternalRate",
    "Invoice",
    "Item",
    "Match",
    "MonthMail",
    "RawBlock",
    "Reconciliation",
    "Source",
    "Subject",
    "Tolerances",
]
