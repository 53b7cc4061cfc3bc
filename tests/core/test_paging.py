import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from core import paging
from core.models import Notification, User
from core.paging import KeyedPaginator


@pytest.fixture
def rows(db, monkeypatch):
    monkeypatch.setattr(paging, "HEAD", 8)
    user, now = User.objects.create_user("someone"), timezone.now()
    Notification.objects.bulk_create(
        Notification(user=user, title=f"title {n % 3}", created_at=now, read_at=now if n % 2 else None)
        for n in range(23)
    )
    return Notification.objects.all()


@pytest.mark.parametrize("order", [("-pk",), ("title", "pk"), ("-read_at", "-pk")])
@pytest.mark.parametrize("word", ["title", "title 0", "title 2", "none"])
def test_the_pages_make_up_the_whole_list_in_its_order(rows, order, word):
    found = rows.filter(title__contains=word)
    paginator = KeyedPaginator(found.order_by(order[0]), 4)
    pages = [KeyedPaginator(found.order_by(order[0]), 4).page(number) for number in paginator.page_range]
    assert [row for page in pages for row in page] == list(found.order_by(*order))
    assert {page.paginator.count for page in pages} == {found.count()}


def test_the_last_page_is_counted_off_from_the_end(rows):
    with CaptureQueriesContext(connection) as queries:
        assert len(KeyedPaginator(rows, 4).page(6)) == 3
    assert not any("OFFSET" in query["sql"] for query in queries)


@pytest.mark.parametrize("size", ["-3", "9" * 30])
def test_a_page_size_that_makes_no_sense_is_bounded(company, size):
    company.submit()
    table = company.browser(company.lead).get(f"/jobs/?per_page={size}").context["table"]
    assert table.paginator.per_page in (1, 1000)
