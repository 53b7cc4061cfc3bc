import pytest

from billing.models import BillRule
from tests.billing.books import at, hours


@pytest.mark.parametrize(
    ("pattern", "service", "fits"),
    [
        ("gpu*east*", "GPU farm, east 2", True),
        ("gpu*farm", "GPU farm, east 2", False),
        ("*[a]?", "Farm [a]?", True),
        ("*[a]?", "Farm ab", False),
        ("0042", "42", True),
    ],
)
def test_only_a_star_is_special_in_a_rule(books, pattern, service, fits):
    BillRule.objects.create(field="service", value=pattern, team=books.company.vision)
    invoice = books.bill(hours("a", at(3), at(3, 1), service=service))
    assert books.payers(invoice) == {"Vision" if fits else "Without a team": 24}
