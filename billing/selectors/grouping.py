"""Groups an invoice's items into machines, other lines in scope, and what lies outside gpuplan."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import chain
from typing import Any

from billing.matching.allocation import LineGroup
from billing.matching.types import AdminDecision, ExpectedRun, Machine, Payer
from billing.models import BillRule, Decision, Invoice, Item, Subject
from billing.selectors.disputes import disputes_on
from billing.selectors.expected_charges import QuoteBook
from billing.selectors.invoices import decisions_on
from billing.selectors.scope import RuleResult, Scope
from billing.states import PART_BY_KIND, LineKind, MatchRule, Part, Remainder
from core.imports.formats import plain
from core.imports.report import Report
from core.slots import FOREVER, instant, instant_or_none
from fleet.importers.names import GpuNames
from planner.models import Rental

COLUMNS = [field.attname for field in Item._meta.fields if field.name != "lines"]
# These never belong to a machine, whatever resource they name.
INVOICE_WIDE: dict[str, Remainder] = {
    LineKind.TAX: Remainder.TAX_AND_CREDITS,
    LineKind.CREDIT: Remainder.TAX_AND_CREDITS,
    LineKind.COMMITMENT: Remainder.COMMITMENTS,
}
MOST_GROUPS = 500


def short_id(resource: str) -> str:
    """The resource's id without its ARN, so that both spellings are one machine."""
    return (resource.rpartition("/")[2] if resource.startswith("arn:") else resource).strip().lower()


def key_of(*words: object) -> str:
    return hashlib.blake2b(repr(words).encode(), digest_size=12).hexdigest()


class ItemGrouper:
    def __init__(
        self,
        provider_id: int,
        runs: Sequence[ExpectedRun],
        quotes: QuoteBook,
        rules: Sequence[BillRule] | None = None,
    ) -> None:
        self.scope = Scope(provider_id, rules)
        self.disputed: set[str] = set()
        self.pools: dict[int, str] = {}
        self.quotes = quotes
        self.names = GpuNames(Report(""))
        self.runs = {run.id: run for run in runs}
        self.first_seen: dict[str, tuple[str, tuple[str, int | None]]] = {}
        self._hardware = cache(self._look_up_hardware)
        self.runs_by_job = defaultdict(list)
        for run in runs:
            for job_id in filter(None, (run.job_id, run.group_id)):
                self.runs_by_job[job_id].append(run)
        rentals = Rental.objects.filter(provider=provider_id)
        self.rentals = {short_id(rental.resource_id): rental for rental in rentals.select_related("gpu_type")}
        self.rented_runs = defaultdict(list)
        for rental_id, run_id in rentals.exclude(runs=None).values_list("pk", "runs"):
            self.rented_runs[rental_id].append(run_id)

    def group(self, invoice: Invoice) -> tuple[list[Machine], list[LineGroup]]:
        items = Item.objects.filter(batch__in=list(invoice.batches.values_list("pk", flat=True)))
        rows = items.values_list(*COLUMNS, named=True)
        machines: dict[str, Machine] = {}
        groups: dict[tuple[Any, ...], LineGroup] = {}
        self.first_seen.clear()
        self.disputed = {
            each.subject_key for each in disputes_on(invoice) if each.outstanding or each.credited
        }
        self.pools = _disputed_pools(invoice, self.disputed)
        # GPU time comes first, since it makes a machine of a resource.
        parts = (rows.filter(kind=LineKind.GPU).order_by("account", "gpu"), rows.exclude(kind=LineKind.GPU))
        for item in chain.from_iterable(part.iterator(chunk_size=5000) for part in parts):
            rules = self.scope.apply(item.account, item.account_name, item.service, item.tags, item.kind)
            if name := self._machine_name(item, rules, machines):
                if name not in machines:
                    label = item.resource or _pool_label(item)
                    machines[name] = Machine(
                        invoice.pk,
                        self.pools.get(item.id) or key_of(name),
                        label,
                        has_id=bool(item.resource),
                        currency=invoice.currency,
                    )
                self._add(machines[name], item, rules)
            else:
                _add_to_group(groups, item, rules, invoice.is_whole_in_scope)
                if item.amount < 0 and (machine := machines.get(short_id(item.resource))):
                    if item.kind == LineKind.CREDIT:
                        machine.discount -= item.amount
                    elif item.kind == LineKind.COMMITMENT and rules.in_scope is not False:
                        machine.commitment_credit -= item.amount
        decisions = {each.subject_key: each for each in decisions_on(invoice)}
        for name, machine in machines.items():
            self._apply_rental(machine, self.rentals.get(name.partition("\n")[0]))
            self._apply_decision(machine, decisions.get(machine.key))
        return list(machines.values()), list(groups.values())

    def _machine_name(self, item: Any, rules: RuleResult, machines: dict[str, Machine]) -> str:
        resource = short_id(item.resource)
        if item.kind in INVOICE_WIDE:
            return ""
        if item.id in self.pools:
            return self.pools[item.id]
        if resource in self.rentals:
            return self._unique_resource(resource, item)
        if resource in machines and (name := self._unique_resource(resource, item)) in machines:
            return name
        is_ours = item.kind == LineKind.GPU or rules.run_ids or rules.job_ids or (item.is_pod and resource)
        # No rule takes a machine away from its dispute.
        is_disputed = self.disputed and key_of(resource) in self.disputed
        if (rules.in_scope is False or not is_ours) and not is_disputed:
            return ""
        if resource:
            return self._unique_resource(resource, item)
        return _pool_name(item, rules)

    def _unique_resource(self, resource: str, item: Any) -> str:
        """Tell apart a name that two projects use, or an instance that was given other GPUs."""
        gpu_type = self._hardware(item.gpu)[:2] if item.kind == LineKind.GPU else ("", None)
        account, first_type = self.first_seen.setdefault(resource, (item.account, gpu_type))
        if account and item.account and item.account != account:
            resource += f"\n{item.account}"
        if gpu_type[1] and first_type[1] and gpu_type != first_type:
            resource += f"\n{gpu_type}"
        return resource

    def _add(self, machine: Machine, item: Any, rules: RuleResult) -> None:
        machine.item_ids.append(item.id)
        machine.is_pod |= item.is_pod or "pod" in item.description.lower().split()
        machine.has_disks_inside |= item.is_pod and item.kind == LineKind.GPU and item.unit == "ms"
        machine.team_id = machine.team_id or rules.team_id
        if item.kind == LineKind.GPU and not (machine.gpu_type and machine.location):
            machine.location, machine.region = plain(item.location), item.location
            machine.gpu_type, gpus, machine.product = self._hardware(item.gpu)
            machine.gpus = item.gpus or gpus or machine.gpus
        of_jobs = (run for job_id in rules.job_ids for run in self.runs_by_job.get(job_id, ()))
        if tagged := self._known(rules.run_ids) or list(of_jobs):
            machine.linked = list(dict.fromkeys((*machine.linked, *tagged)))
            machine.rule = MatchRule.TAG

    def _look_up_hardware(self, name: str) -> tuple[str, int | None, str]:
        """The GPU type, and for an instance type its GPUs and its name."""
        if name in ("", "GPU"):
            return "", None, ""
        if gpus := self.names.instance_gpus(name):
            return self.names.gpu_type(name).name, gpus, name
        if (quote := self.quotes.products.get(plain(name))) and plain(name) != plain(quote.gpu_type.name):
            return quote.gpu_type.name, quote.instance_gpus if quote.per_instance else None, name
        is_instance = name.startswith("Standard_") or name.endswith(("xlarge", ".metal"))
        return ("", None, name) if is_instance else (self.names.gpu_type(name).name, None, "")

    def _apply_rental(self, machine: Machine, rental: Rental | None) -> None:
        if rental is None:
            return
        machine.rented = (instant(rental.started_at), instant_or_none(rental.released_at) or FOREVER)
        machine.rental_id = rental.pk
        machine.ordered = rental.purchase
        machine.team_id = rental.team_id or machine.team_id
        machine.gpus = rental.num_gpus or machine.gpus
        machine.gpu_type = rental.gpu_type.name if rental.gpu_type else machine.gpu_type
        if rental.pk in self.rented_runs:
            machine.linked, machine.rule = self._known(self.rented_runs[rental.pk]), MatchRule.RESOURCE

    def _apply_decision(self, machine: Machine, decision: Decision | None) -> None:
        if decision is None:
            return
        shares = {int(team_id): Decimal(share) for team_id, share in decision.shares.items()}
        seen = {flag: Decimal(amount) for flag, amount in decision.seen.items()}
        machine.decision = AdminDecision(decision.status, shares, seen)
        # A split between teams overrules a match that was only by time.
        if decision.run_ids or (shares and machine.rule == MatchRule.TIME):
            machine.linked, machine.rule = self._known(decision.run_ids), MatchRule.ADMIN

    def _known(self, run_ids: Iterable[int]) -> list[ExpectedRun]:
        return [self.runs[run_id] for run_id in run_ids if run_id in self.runs]


def _disputed_pools(invoice: Invoice, keys: set[str]) -> dict[int, str]:
    """The key of each item in a disputed pool. A pool's key holds its team, which a rule may change."""
    machines = Subject.objects.filter(reconciliation__invoice=invoice, reconciliation__is_current=True)
    rows = machines.filter(key__in=keys).values_list("key", "details")
    return {pk: key for key, details in rows if not details["has_id"] for pk in details["items"]}


def _pool_name(item: Any, rules: RuleResult) -> str:
    owner = (rules.team_id, rules.run_ids, rules.job_ids)
    return repr((item.gpu, item.location, item.purchase, item.account, *owner))


def _pool_label(item: Any) -> str:
    pairs = json.loads(item.tags or "{}").items()
    tags = ", ".join(f"{key}={value}" for key, value in pairs if key.startswith("gpuplan"))
    return " ".join(filter(None, [item.gpu or item.description, item.location, tags, "(no machine id)"]))


def _add_to_group(groups: dict[Any, LineGroup], item: Any, rules: RuleResult, is_whole: bool) -> None:
    in_scope = (is_whole or item.kind in INVOICE_WIDE) if rules.in_scope is None else rules.in_scope
    payer_key = Remainder.SHARED.value if rules.is_shared else rules.team_id
    owner = (item.kind, payer_key) if in_scope else ()
    service, account = item.service, item.account_name or item.account
    if len(groups) >= MOST_GROUPS and (*owner, service, account) not in groups:
        service, account = "All other services", ""
    key = (*owner, service, account)
    if key not in groups:
        if in_scope:
            remainder = "" if rules.team_id else INVOICE_WIDE.get(item.kind, Remainder.NO_TEAM)
            payer = Payer(None, Remainder.SHARED) if rules.is_shared else Payer(rules.team_id, remainder)
            label = LineKind(item.kind).label
            about = ", ".join(filter(None, [service, account]))
            groups[key] = LineGroup(key_of(*key), label, about, PART_BY_KIND[item.kind], payer)
        else:
            payer = Payer(None, Remainder.OUTSIDE)
            groups[key] = LineGroup(key_of(*key), service or "Unnamed service", account, Part.OUTSIDE, payer)
    groups[key].amount += item.amount
    groups[key].credits -= min(0, item.amount)
    groups[key].item_ids.append(item.id)
