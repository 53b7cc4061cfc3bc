from decimal import Decimal

from fleet.models import Quote


def test_an_amount_keeps_every_digit_in_the_database(company):
    exact = Decimal("10.64302433790000000000001")
    assert Quote.objects.get(pk=company.quote(exact).pk).price_per_gpu_hour == exact
