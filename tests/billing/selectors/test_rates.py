"""Own GPU hours cost what the internal rate was when they were used."""

from datetime import date
from decimal import Decimal

from django.utils import timezone

from billing.models import InternalRate
from billing.selectors.payers import PayerFilter
from billing.selectors.spend import spend_between
from billing.services.months import month_close
from core.models import Installation
from core.services import audit
from core.slots import instant
from tests.billing.books import FEBRUARY, MARCH, at
from tests.company import local


def set_rate(company, amount):
    rate = InternalRate.objects.first() or InternalRate(gpu_type=company.h100)
    rate.rate = Decimal(amount)
    return audit.save(rate, by=company.admin)


def spent(company):
    found = spend_between(
        FEBRUARY,
        date(2026, 3, 31),
        by="team",
        step="month",
        basis="billed",
        payers=PayerFilter(company.admin),
        now=timezone.now(),
    )
    return [amounts.run for _, amounts in sorted(found.rows.items())]


def test_a_new_rate_holds_from_its_moment_on(books):
    company = books.company
    books.run(at(3), at(3, 10), purchase="own")
    books.run(instant(local("09:00")), instant(local("11:00")), purchase="own")
    set_rate(company, 2)
    company.clock.move_to(local("10:00"))
    set_rate(company, 5)
    company.clock.move_to(local("12:00"))
    assert spent(company) == [160, 8 * 2 + 8 * 5]
    month_close(FEBRUARY, by=None, now=timezone.now())
    company.clock.move_to(local("13:00"))
    audit.delete(InternalRate.objects.get(), by=company.admin)
    assert spent(company) == [160, 56]
    assert [list(books.chargeback(month).values()) for month in (FEBRUARY, MARCH)] == [[160], [56]]


def test_a_new_time_zone_moves_no_hours_into_or_out_of_a_closed_month(books):
    books.run(at(28, 12), at(1, 12, month=3), purchase="own")
    set_rate(books.company, 1)
    month_close(FEBRUARY, by=None, now=timezone.now())
    before = books.chargeback(MARCH)
    Installation.objects.update(time_zone="Asia/Tokyo")
    assert books.chargeback(MARCH) == before
