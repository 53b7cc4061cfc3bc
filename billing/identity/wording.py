"""What the preview says about an invoice of a file."""

from billing.identity.verdicts import Verdict
from billing.models import Invoice
from billing.parsers.staging import StagedInvoice
from core.money import format_money
from core.text import count

MOST_NAMED = 5


def question(staged: StagedInvoice, verdict: Verdict) -> str:
    doubts = list(verdict.doubts.items())[:MOST_NAMED]
    stored = " ".join(f"{_stored(invoice)} is stored already, with {reason}." for invoice, reason in doubts)
    asked = f"Say whether this one ({_name(staged)}: {_size(staged, staged.key.currency)})"
    further = "is a further part" if verdict.is_own else "is another invoice"
    return f"{stored} {asked} replaces {'them' if doubts[1:] else 'it'} or {further}."


def summary(staged: StagedInvoice, verdict: Verdict, provider: str) -> str:
    sentences = [f"{_name(staged)}: {_size(staged, staged.key.currency)}."]
    stored = verdict.stored
    if stored and verdict.action == "known":
        if verdict.later:
            sentences.append(
                f"It is an earlier version of {_stored(verdict.later)}, which still counts. "
                "To go back to this version, say that it replaces the stored invoice."
            )
        else:
            sentences.append("It is stored already.")
        if stored.provider.name != staged.key.provider:
            sentences.append(f"It is filed under {stored.provider}.")
    elif stored and verdict.action == "add":
        sentences.append(f"It is added to {_stored(stored)} as a further part.")
    elif stored:
        sentences += [f"It replaces {_stored(each)}, which stays on record." for each in verdict.replaced]
        if verdict.kept:
            sentences.append(f"Its other parts stay in it: {len(verdict.kept)}.")
        if provider != staged.key.provider:
            sentences.append(f"It stays with {provider}.")
        if staged.key.month != stored.month:
            sentences.append(f"It is charged back in {stored.month:%B %Y}, as before.")
    beside = [each for each in verdict.doubts if each != stored and each not in verdict.replaced]
    sentences += [f"{_stored(each)} counts too." for each in beside[:MOST_NAMED]]
    return " ".join(sentences)


def _name(staged: StagedInvoice) -> str:
    key = staged.key
    month = f"{key.month:%B %Y}" if key.month else ""
    return ", ".join(filter(None, [key.provider, key.account, key.number, month]))


def _stored(invoice: Invoice) -> str:
    return f"{invoice} ({', '.join(filter(None, [invoice.number[:60], _size(invoice, invoice.currency)]))})"


def _size(invoice: StagedInvoice | Invoice, currency: str) -> str:
    return f"{count(invoice.num_lines, 'line')}, {format_money(invoice.total, currency, 2)}"
