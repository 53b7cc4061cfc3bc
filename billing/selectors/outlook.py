"""What this month and the next three will cost if use stays as it has been."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal

from billing.selectors.chargeback import MONTH
from billing.selectors.commitments import price_between
from billing.selectors.forecast import LEAST_DAYS, Forecast
from billing.selectors.rates import rates_over_time
from billing.selectors.run_costs import own_costs
from core.models import Installation, User
from core.money import ZERO, to_cents, total
from core.slots import DAY, day_of, instant, midnight
from fleet.currencies import Converter
from fleet.models import Commitment
from planner.teams.snapshots import limits_in

MONTHS_AHEAD = 3


@dataclass(frozen=True)
class MonthOutlook:
    """In cents. None: too few days have passed, an exchange rate is missing, or a team has no budget."""

    month: date
    own: Decimal | None
    committed: Decimal | None
    rent: Decimal | None
    budget: Decimal | None
    ending: list[str]  # commitments

    @property
    def total(self) -> Decimal | None:
        if self.own is None or self.committed is None or self.rent is None:
            return None
        return self.own + self.committed + self.rent


def outlook(user: User, teams: Sequence[Forecast], past_days: int, now: datetime) -> list[MonthOutlook]:
    """`teams` and `past_days` are what `forecasts` gives. Only those who see all teams get commitments."""
    installation = Installation.load()
    zone, at = installation.zone, instant(now)
    today = day_of(at, zone)
    first, since = today.replace(day=1), today - timedelta(days=past_days)
    own_so_far = own_past = ZERO
    for cost in own_costs(midnight(min(first, since), zone), at, zone, rates_over_time(), now):
        if user.sees_team(cost.team_id):
            own_so_far += cost.run if cost.day >= first else ZERO
            own_past += cost.run if since <= cost.day < today else ZERO
    commitments = list(Commitment.objects.all()) if user.sees_all_teams else []
    converter = Converter(installation.currency, today)
    months = []
    for month in (first + ahead * MONTH for ahead in range(MONTHS_AHEAD + 1)):
        start, end = midnight(month, zone), midnight(month + MONTH, zone)
        days = Decimal(end - at) / DAY if month == first else Decimal((month + MONTH - month).days)
        own = rent = None
        if past_days >= LEAST_DAYS:
            own = to_cents(own_past / past_days * days + (own_so_far if month == first else ZERO))
            rent = to_cents(total(team.daily for team in teams) * days)
        if month == first:
            rent = total(to_cents(team.expected) for team in teams)
        budgets = limits_in(month, [each.team for each in teams])
        has_budget = budgets and all(each.team.pk in budgets for each in teams if each.expected or each.daily)
        ending = [each.name for each in commitments if max(start, at) < instant(each.ends_at) <= end]
        committed = _committed(commitments, start, end, converter)
        budget = total(budgets.values()) if has_budget else None
        months.append(MonthOutlook(month, own, committed, rent, budget, ending))
    return months


def _committed(
    commitments: Sequence[Commitment], start: int, end: int, converter: Converter
) -> Decimal | None:
    amount = ZERO
    for each in commitments:
        if price := price_between(each, start, end):
            if (conversion := converter.conversion(each.currency)) is None:
                return None
            amount += conversion.of(price)
    return to_cents(amount)
