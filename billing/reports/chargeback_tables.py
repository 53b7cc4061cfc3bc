"""The tables of the chargeback report."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from billing.models import Invoice
from billing.selectors.chargeback import Chargeback, ChargebackKey
from billing.selectors.payers import NO_OWNER, NO_PROJECT, PayerFilter
from billing.selectors.usage import Usage, merged
from billing.states import Remainder
from core.charts import stacked_bars
from core.models import Team
from core.money import ZERO, format_money, total
from core.report_sections import Column, Section
from fleet.models import Provider

Row = dict[str, Any]
Payer = tuple[bool, str, str]  # Whether it is no team, its name, and the owner or project. Teams sort first.
GROUPINGS = {"team": "Team", "owner": "Owner", "project": "Project"}
OWN_GPUS = "Own GPUs"
SIDES = {"own": OWN_GPUS, "rented": "Invoices", "corrections": "Corrections"}
TOTAL_COLUMNS = [
    Column("own_hours", "Own GPU hours", "number"),
    Column("own_rate", "Per own GPU hour", "rate"),
    Column("own", "Own GPU cost", "money"),
    Column("rented_hours", "Rented GPU hours", "number"),
    Column("rented_rate", "Per rented GPU hour", "rate"),
    Column("rented", "Invoices", "money"),
    Column("corrections", "Corrections", "money"),
    Column("total", "Total", "money"),
]
RATE_COLUMNS = [
    Column("source", "For"),
    Column("gpu_type", "GPU type"),
    Column("gpu_hours", "GPU hours", "number"),
    Column("rate", "Per GPU hour", "rate"),
    Column("amount", "Amount", "money"),
]
ENTRY_COLUMNS = [
    Column("source", "For"),
    Column("for_month", "Month", "month"),
    Column("entry", "Entry"),
    Column("invoice", "Invoice"),
    Column("amount", "Amount", "money"),
]


class ChargebackTables:
    """Of what `payers` admits. `currency` is the installation's."""

    def __init__(self, chargeback: Chargeback, payers: PayerFilter, by: str, currency: str) -> None:
        self.chargeback, self.payers, self.by, self.currency = chargeback, payers, by, currency
        self.teams = dict(Team.objects.values_list("pk", "name"))
        self.providers = dict(Provider.objects.values_list("pk", "name"))
        self.rows = {key: amount for key, amount in chargeback.rows.items() if self._admits(key)}
        self.usage = list(filter(self._admits, chargeback.usage or ()))

    def totals(self) -> Section:
        keys, usage = defaultdict[Payer, list[ChargebackKey]](list), defaultdict[Payer, list[Usage]](list)
        for key in self.rows:
            keys[self._payer(key)].append(key)
        for each in self.usage:
            usage[self._payer(each)].append(each)
        payers = sorted(keys.keys() | usage.keys())
        rows = [self._named(payer) | self._sums(keys[payer], usage[payer]) for payer in payers]
        sums = [{"payer": "Total", **self._sums(list(self.rows), self.usage)}]
        if len({payer[0] for payer in payers}) > 1:
            of_teams = [key for key in self.rows if key.team_id]
            sums.insert(0, {"payer": "Teams only", **self._sums(of_teams, self.usage)})
        columns = [*TOTAL_COLUMNS]
        if sums[-1]["unconverted"]:
            columns.append(Column("unconverted", "Without an exchange rate"))
        charged = [row for payer, row in zip(payers, rows, strict=True) if not payer[0]]
        series = {label: [row[side] or ZERO for row in charged] for side, label in SIDES.items()}
        names = [row[self.by] or row["payer"] for row in charged]
        chart = stacked_bars(
            names, {label: each for label, each in series.items() if any(each)}, self.currency
        )
        title = f"{self.chargeback.month:%B %Y}: totals in {self.currency}"
        about = "A rate here is the amount divided by the hours, with disks, transfer and shared costs."
        is_drawn = charged and not sums[-1]["unconverted"]
        return self._section("totals", title, about, columns, rows, sums, chart=chart if is_drawn else None)

    def rates(self) -> Section:
        groups = defaultdict[tuple[Payer, str, str, str], list[Usage]](list)
        for each in self.usage:
            what = (self._source(each.provider_id), each.gpu_type or "Not stated", each.currency)
            groups[self._payer(each), *what].append(each._replace(owner_id=None, project=""))
        rows = []
        for (payer, source, gpu_type, currency), parts in sorted(groups.items(), key=lambda pair: pair[0]):
            hours, amount = merged(parts)[0][-2:]
            figures = {"gpu_hours": hours, "rate": amount / hours if hours else None, "amount": amount}
            rows.append(
                self._named(payer) | {"source": source, "gpu_type": gpu_type, "currency": currency} | figures
            )
        about = "Own GPUs at their internal rates, and rented machines with their disks, as invoiced."
        return self._section("rates", "GPU hours and rates", about, RATE_COLUMNS, rows)

    def entries(self) -> list[Section]:
        """One table for each currency. A provider's invoices make one charge, and a correction each."""
        groups = defaultdict[tuple[Any, ...], list[ChargebackKey]](list)
        for key in self.rows:
            corrected = (key.invoice_id or 0) if key.for_month != self.chargeback.month else 0
            what = (self._source(key.provider_id), key.for_month, corrected, key.currency)
            groups[self._payer(key), *what].append(key)
        by_currency = defaultdict[str, list[Row]](list)
        for (payer, source, for_month, _, currency), keys in sorted(groups.items(), key=lambda pair: pair[0]):
            if amount := total(self.rows[key] for key in keys):
                entry = "Charge" if for_month == self.chargeback.month else "Correction"
                names = sorted({self._invoices[key.invoice_id] for key in keys if key.invoice_id})
                cells = {"source": source, "for_month": for_month, "entry": entry, "amount": amount}
                by_currency[currency].append(self._named(payer) | cells | {"invoice": "; ".join(names)})
        about = "For each provider, the teams and the unallocated rest add up to its invoices."
        about = about if self.payers.admits_all else ""
        return [
            self._section(code.lower(), f"Entries in {code}", about, ENTRY_COLUMNS, rows, _sums(rows), code)
            for code, rows in sorted(by_currency.items()) or [(self.currency, [])]
        ]

    @cached_property
    def _invoices(self) -> dict[int, str]:
        invoices = Invoice.objects.filter(pk__in={key.invoice_id for key in self.rows if key.invoice_id})
        return {
            each.pk: (each.number or (f"Account {each.account}" if each.account else "No number"))
            + (f", version {each.version}" if each.version > 1 else "")
            for each in invoices
        }

    def _sums(self, keys: Sequence[ChargebackKey], usage: Sequence[Usage]) -> Row:
        """A sum of which a part has no exchange rate is left empty."""
        converted = self.chargeback.converted
        sides: dict[str, list[ChargebackKey]] = {side: [] for side in SIDES}
        lacking = defaultdict[str, Decimal](Decimal)
        for key in keys:
            side = "rented" if key.provider_id else "own"
            sides[side if key.for_month == self.chargeback.month else "corrections"].append(key)
            if key not in converted:
                lacking[key.currency] += self.rows[key]
        row: Row = {
            name: total(converted[key] for key in part) if all(key in converted for key in part) else None
            for name, part in (sides | {"total": list(keys)}).items()
        }
        has_only_teams = all(key.team_id for key in keys)
        for side in ("own", "rented"):
            hours = total(each.hours for each in usage if bool(each.provider_id) == (side == "rented"))
            has_rate = hours and row[side] is not None and has_only_teams
            row |= {f"{side}_hours": hours or None, f"{side}_rate": row[side] / hours if has_rate else None}
        amounts = (format_money(amount, code, 2) for code, amount in sorted(lacking.items()))
        return row | {"unconverted": ", ".join(amounts)}

    def _section(
        self,
        name: str,
        title: str,
        about: str,
        columns: Sequence[Column],
        rows: Sequence[Row],
        totals: Sequence[Row] = (),
        currency: str = "",
        **more: Any,
    ) -> Section:
        part = [] if self.by == "team" else [Column(self.by, GROUPINGS[self.by])]
        columns = [Column("payer", "Cost allocation"), *part, *columns]
        currency = currency or self.currency
        return Section(name, title, about, columns, rows, currency, totals=totals, is_whole=True, **more)

    def _admits(self, key: ChargebackKey | Usage) -> bool:
        return self.payers.admits(key.team_id, key.owner_id, key.project)

    def _payer(self, key: ChargebackKey | Usage) -> Payer:
        if isinstance(key, ChargebackKey) and not key.team_id:
            return True, f"Unallocated: {Remainder(key.remainder).label}", ""
        parts = {"owner": self.payers.usernames.get(key.owner_id, NO_OWNER)} if self.by == "owner" else {}
        parts["project"] = key.project or NO_PROJECT
        return False, self.teams.get(key.team_id or 0, "A deleted team"), parts.get(self.by, "")

    def _named(self, payer: Payer) -> Row:
        return {"payer": payer[1], self.by: payer[2]}

    def _source(self, provider_id: int | None) -> str:
        return self.providers.get(provider_id, "A deleted provider") if provider_id else OWN_GPUS


def _sums(rows: Sequence[Row]) -> list[Row]:
    sums = defaultdict[tuple[str, str], Decimal](Decimal)
    for row in rows:
        sums[row["source"], row["entry"]] += row["amount"]
    totals: list[Row] = [
        {"payer": "Total", "source": source, "entry": f"{entry}s", "amount": amount}
        for (source, entry), amount in sorted(sums.items())
    ]
    if len(sums) > 1:
        totals.append({"payer": "Total", "source": "All", "amount": total(sums.values())})
    return totals
