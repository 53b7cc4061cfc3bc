import pytest

from tests.billing.books import Books


@pytest.fixture
def books(company, take):
    return Books(company, take)
