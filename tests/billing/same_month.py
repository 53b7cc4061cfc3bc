"""One invented month at AWS, February 2026, written as each of its exports would have it.

`MACHINES`, `UNUSED` and `BILLED` say what it must come to. Compute has a negotiated discount of 10 %.
"""

import csv
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

Form = Literal["cur2", "cur", "focus"]
MONTH, NEXT_MONTH = datetime(2026, 2, 1, tzinfo=UTC), datetime(2026, 3, 1, tzinfo=UTC)
START, HOUR = datetime(2026, 2, 10, tzinfo=UTC), timedelta(hours=1)
NET, ZERO, ON_DEMAND_RATE, DISK_RATE = Decimal("0.9"), Decimal(0), Decimal(50), Decimal("0.25")
TERM_HOURS = 10  # of each commitment, in this month
ACCOUNT, TYPE = "111122223333", "p5.48xlarge"
BLOCK_FEE, TAX, CREDIT = Decimal(400), Decimal("310.50"), Decimal(-75)


class Machine(NamedTuple):
    id: str
    team: str
    cover: str
    hours: int
    rate: Decimal  # before the discount
    upfront: Decimal = ZERO  # the share of its commitment that is paid in advance

    @property
    def purchase(self) -> str:
        return self.cover if self.cover in ("on_demand", "spot") else "commitment"

    @property
    def net_rate(self) -> Decimal:
        return self.rate if self.cover == "spot" else self.rate * NET

    @property
    def amortized(self) -> Decimal:
        """Of its GPU time. Its disk costs `DISK_RATE` an hour more."""
        return self.hours * self.net_rate


MACHINES = (
    Machine("i-ondemand", "vision", "on_demand", 5, ON_DEMAND_RATE),
    Machine("i-spot", "language", "spot", 4, Decimal(20)),
    Machine("i-plan-monthly", "vision", "plan", 10, Decimal(40)),
    Machine("i-plan-partial", "language", "plan", 7, Decimal(36), Decimal("0.5")),
    Machine("i-plan-upfront", "vision", "plan", 6, Decimal(32), Decimal(1)),
    Machine("i-reserved", "language", "reserved", 8, Decimal(30), Decimal("0.5")),
    Machine("i-block", "vision", "block", 3, ZERO),
)
COMMITTED = [machine for machine in MACHINES if machine.cover in ("plan", "reserved")]
UNUSED = sum((TERM_HOURS - machine.hours) * machine.net_rate for machine in COMMITTED)
PREPAID_HOURS = 100  # What is paid up front lasts beyond the month.
BILLED = (
    sum(machine.amortized for machine in MACHINES if machine not in COMMITTED)
    + sum(
        each.net_rate * (each.upfront * PREPAID_HOURS + (1 - each.upfront) * TERM_HOURS) for each in COMMITTED
    )
    + sum(machine.hours for machine in MACHINES) * DISK_RATE
    + (BLOCK_FEE + TAX + CREDIT)
)


def write_month(folder: Path, form: Form) -> Path:
    rows = list(_focus_rows() if form == "focus" else _cur_rows(is_legacy=form == "cur"))
    path = Path(folder) / f"invented-{form}.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def _hours(count: int) -> list[tuple[datetime, datetime]]:
    return [(START + hour * HOUR, START + (hour + 1) * HOUR) for hour in range(count)]


def _time(when: datetime) -> str:
    return f"{when:%Y-%m-%dT%H:%M:%SZ}"


def _usage_type(machine: Machine) -> str:
    kinds = {"spot": "SpotUsage", "block": "CapacityBlockUsage"}
    return f"USE2-{kinds.get(machine.cover, 'BoxUsage')}:{TYPE}"


def _description(machine: Machine) -> str:
    kinds = {"spot": "Spot", "block": "Capacity Block"}
    return f"{kinds.get(machine.cover, 'On Demand')} Linux {TYPE} Instance Hour"


def _disk_tags(machine: Machine) -> dict[str, str]:
    return {"gpuplan-team": machine.team, "attached-to": machine.id}


def _cur_rows(*, is_legacy: bool) -> Iterator[dict[str, object]]:
    """In the legacy report a discount is a row. In 2.0 it is a column, and names are in snake case."""
    for row, tags in _cur_charges():
        discount = row["lineItem/NetUnblendedCost"] - row["lineItem/UnblendedCost"]
        if is_legacy:
            yield row | {f"resourceTags/user:{key}": value for key, value in tags.items()}
            if discount:
                same = {
                    name: row[name]
                    for name in row
                    if re.match("bill/|lineItem/(Usage[SEA].*[de]$|Cur)", name)
                }
                costs = {"lineItem/UnblendedCost": discount, "lineItem/NetUnblendedCost": 0}
                yield same | costs | {"lineItem/LineItemType": "EdpDiscount"}
        else:
            named = {re.sub("/_?", "_", re.sub("(?=[A-Z])", "_", name)).lower(): row[name] for name in row}
            packed = json.dumps({f"user_{key.replace('-', '_')}": value for key, value in tags.items()})
            yield named | {"discount_total_discount": discount, "resource_tags": packed}


def _cur(kind, span, cost, net, usage_type="", description="", more=None, tags=None):
    row = {
        "bill/InvoiceId": "INVENTED-1",
        "bill/PayerAccountId": ACCOUNT,
        "bill/BillingPeriodStartDate": _time(MONTH),
        "lineItem/UsageAccountId": ACCOUNT,
        "lineItem/LineItemType": kind,
        "lineItem/UsageStartDate": _time(span[0]),
        "lineItem/UsageEndDate": _time(span[1]),
        "lineItem/ProductCode": "AmazonEC2",
        "lineItem/UsageType": usage_type,
        "lineItem/LineItemDescription": description,
        "lineItem/CurrencyCode": "EUR",
        "lineItem/UnblendedCost": cost,
        "lineItem/NetUnblendedCost": net,
        "product/regionCode": "us-east-2",
    }
    return row | (more or {}), tags or {}


def _with_net(prefix: str, **amounts: Decimal) -> dict[str, Decimal]:
    gross = {f"{prefix}/{name}": amount for name, amount in amounts.items()}
    return gross | {f"{prefix}/Net{name}": amount * NET for name, amount in amounts.items()}


def _cur_charges():
    month, full = (MONTH, NEXT_MONTH), ON_DEMAND_RATE
    for machine in MACHINES:
        texts, tags = (_usage_type(machine), _description(machine)), {"gpuplan-team": machine.team}
        hour = {"lineItem/UsageAmount": 1, "pricing/unit": "Hrs", "product/instanceType": TYPE}
        own = hour | {"lineItem/ResourceId": machine.id}
        disk = {
            "lineItem/ResourceId": f"vol-{machine.id}",
            "lineItem/UsageAmount": 3,
            "pricing/unit": "GB-Mo",
        }
        for span in _hours(machine.hours):
            if machine.cover == "plan":
                effective = _with_net("savingsPlan", SavingsPlanEffectiveCost=machine.rate)
                yield _cur("SavingsPlanCoveredUsage", span, full, full, *texts, own | effective, tags)
                yield _cur("SavingsPlanNegation", span, -full, -full, *texts, hour)
            elif machine.cover == "reserved":
                effective = _with_net("reservation", EffectiveCost=machine.rate)
                yield _cur("DiscountedUsage", span, ZERO, ZERO, *texts, own | effective, tags)
            else:
                yield _cur("Usage", span, machine.rate, machine.net_rate, *texts, own, tags)
            yield _cur(
                "Usage", span, DISK_RATE, DISK_RATE, "EBS:VolumeUsage.gp3", "", disk, _disk_tags(machine)
            )
    for machine in COMMITTED:
        upfront, recurring = machine.rate * machine.upfront, machine.rate * (1 - machine.upfront)
        prepaid = upfront * PREPAID_HOURS
        if machine.cover == "reserved":
            arn = {"reservation/ReservationARN": f"arn:aws:ec2:us-east-2:{ACCOUNT}:reserved-instances/r1"}
            idle, fee = TERM_HOURS - machine.hours, recurring * TERM_HOURS
            unused = _with_net(
                "reservation",
                UnusedAmortizedUpfrontFeeForBillingPeriod=idle * upfront,
                UnusedRecurringFee=idle * recurring,
            )
            yield _cur("Fee", month, prepaid, prepaid * NET, "", "Sign up charge for subscription", arn)
            yield _cur("RIFee", month, fee, fee * NET, f"USE2-HeavyUsage:{TYPE}", "Hourly fee", arn | unused)
            continue
        if prepaid:
            yield _cur("SavingsPlanUpfrontFee", month, prepaid, prepaid * NET, "ComputeSP:1yr")
        for index, span in enumerate(_hours(TERM_HOURS)):
            use = _with_net("savingsPlan", AmortizedUpfrontCommitmentForBillingPeriod=upfront) | {
                "savingsPlan/TotalCommitmentToDate": machine.rate,
                "savingsPlan/UsedCommitment": machine.rate * (index < machine.hours),
            }
            yield _cur("SavingsPlanRecurringFee", span, recurring, recurring * NET, "ComputeSP:1yr", "", use)
    yield _cur("Fee", (START, START + 3 * HOUR), BLOCK_FEE, BLOCK_FEE, f"USE2-CapacityBlockFee:{TYPE}")
    yield _cur("Tax", month, TAX, TAX, "", "Tax for product code AmazonEC2")
    yield _cur("Credit", month, CREDIT, CREDIT, "", "Promotional credit")


def _focus(category, span, billed, effective, description, tags=None, **more):
    return {
        "ProviderName": "AWS",
        "InvoiceId": "INVENTED-1",
        "BillingAccountId": ACCOUNT,
        "SubAccountId": ACCOUNT,
        "BillingPeriodStart": _time(MONTH),
        "BillingCurrency": "EUR",
        "ChargeCategory": category,
        "ChargePeriodStart": _time(span[0]),
        "ChargePeriodEnd": _time(span[1]),
        "ChargeDescription": description,
        "ServiceName": "Amazon Elastic Compute Cloud",
        "RegionId": "us-east-2",
        "BilledCost": billed,
        "EffectiveCost": effective,
        "Tags": json.dumps({f"user:{key}": value for key, value in (tags or {}).items()}),
        **more,
    }


def _focus_rows() -> Iterator[dict[str, object]]:
    month = (MONTH, NEXT_MONTH)
    for machine in MACHINES:
        own = {"ResourceId": machine.id, "SkuMeter": _usage_type(machine), "PricingUnit": "Hours"}
        own |= {"PricingQuantity": 1, "PricingCategory": "Dynamic" if machine.cover == "spot" else "Standard"}
        billed, tags = machine.net_rate, {"gpuplan-team": machine.team}
        if machine in COMMITTED:
            own |= {"PricingCategory": "Committed", "CommitmentDiscountStatus": "Used"}
            own |= {"CommitmentDiscountId": f"for-{machine.id}"}
            billed = ZERO
        disk = {"ResourceId": f"vol-{machine.id}", "PricingQuantity": 3, "PricingUnit": "GB-Months"}
        for span in _hours(machine.hours):
            yield _focus("Usage", span, billed, machine.net_rate, _description(machine), tags, **own)
            yield _focus("Usage", span, DISK_RATE, DISK_RATE, "gp3 storage", _disk_tags(machine), **disk)
    for machine in COMMITTED:
        named, rate = {"CommitmentDiscountId": f"for-{machine.id}"}, machine.net_rate
        if machine.upfront:
            yield _focus("Purchase", month, rate * machine.upfront * PREPAID_HOURS, 0, "Upfront fee", **named)
        for index, span in enumerate(_hours(TERM_HOURS)):
            yield _focus("Purchase", span, rate * (1 - machine.upfront), 0, "Recurring fee", **named)
            if index >= machine.hours:
                yield _focus("Usage", span, 0, rate, "Unused", **named, CommitmentDiscountStatus="Unused")
    fee = {"SkuMeter": f"USE2-CapacityBlockFee:{TYPE}"}
    yield _focus("Purchase", (START, START + 3 * HOUR), BLOCK_FEE, BLOCK_FEE, "Upfront fee", **fee)
    yield _focus("Tax", month, TAX, TAX, "Tax for product code AmazonEC2")
    yield _focus("Credit", month, CREDIT, CREDIT, "Promotional credit")
