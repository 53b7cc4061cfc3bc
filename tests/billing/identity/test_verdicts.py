from datetime import date
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import Invoice
from billing.selectors.disputes import open_amounts
from billing.services.invoices import invoice_withdraw
from billing.services.months import month_close
from fleet.models import Provider
from tests.billing.books import FEBRUARY, at, charge, focus, hours, typed

A, B, C = ("2026-02-03", "vm-a", 500), ("2026-02-10", "vm-b", 600), ("2026-02-20", "vm-c", 400)


def sheet(*lines, number="C-1001", provider="Cloudco", currency="EUR", what="H100"):
    kind = "gpu" if what == "H100" else ""
    rows = [
        f"{provider},{number},{day},{what},{kind},{machine},{amount},{currency}\n"
        for day, machine, amount in lines
    ]
    return "provider,number,start,description,category,resource,amount,currency\n" + "".join(rows)


def joined(first, *others):
    return first + "".join(each.partition("\n")[2] for each in others)


def unnamed(*lines):
    return [(day, "", amount) for day, _, amount in lines]


def counted():
    return sorted(Invoice.objects.current().values_list("total", flat=True))


def test_a_reissue_replaces_the_bill_and_both_stay_on_record(books):
    lines = hours("vm", at(3), at(4))
    first, second = books.bill(lines), books.bill([*lines, charge("Goodwill", -76, category="Credit")])
    assert books.bill(lines) == first
    assert list(Invoice.objects.values_list("version", "state")) == [(2, "current"), (1, "replaced")]
    assert sum(books.chargeback(second.month).values()) == 500


def test_later_days_are_a_further_part_and_other_lines_for_the_same_days_are_asked_about(books):
    invoice = books.bill(hours("vm", at(3), at(4)))
    assert books.bill(hours("vm", at(4), at(5))) == invoice
    other = hours("other", at(3), at(3, 1))
    assert "replaces it or is a further part" in books.take("invoice", focus(other))["errors"][0]["message"]
    assert books.bill(other, earlier="add").total == 49 * 24


@pytest.mark.parametrize(
    "second",
    [
        focus(hours("vm", at(1), at(8))),
        focus(hours("vm", at(1), at(11))).replace("B-2", "B-99"),
        "Provider,Invoice,Date,Description,Amount,Currency\nCloudco,B-2,2026-02-03,H100,5,EUR\n",
    ],
    ids=["an older draft", "another number", "another format"],
)
def test_what_may_or_may_not_be_the_same_bill_is_asked_about(books, second):
    books.bill(hours("vm", at(1), at(11)))
    assert books.take("invoice", second)["questions"] == ["earlier"]


def test_one_part_is_reissued_and_the_other_stays(books):
    books.bill(hours("a", at(1), at(2)))
    first = books.bill(hours("b", at(1), at(2)), earlier="add")
    second = books.bill(hours("b", at(1), at(3)))
    assert (first.total, second.total, second.num_lines, books.parts(second)) == (
        48 * 24,
        72 * 24,
        72,
        {"never_run": 72 * 24},
    )


CHEAPER = ("2026-02-10", "vm-b", 480)
CORRECTIONS = {
    "a new number": (sheet(A, B, C), sheet(A, CHEAPER, C, number="C-1001-R1")),
    "any other number": (sheet(A, B, C), sheet(A, CHEAPER, C, number="77")),
    "no number": (sheet(A, B, C), sheet(A, CHEAPER, C, number="")),
    "no provider": (sheet(A, B, C), sheet(A, CHEAPER, C, provider="")),
    "a provider at last": (sheet(A, B, C, provider=""), sheet(A, CHEAPER, C)),
    "another name": (sheet(A, B, C), sheet(A, CHEAPER, C, provider="Nimbus", number="7")),
    "another currency": (sheet(A, B, C), sheet(A, CHEAPER, C, currency="USD")),
    "no ids": (sheet(*unnamed(A, B, C)), sheet(*unnamed(A, CHEAPER, C), number="7")),
    "no ids, another name": (
        sheet(*unnamed(A, B, C)),
        sheet(*unnamed(A, CHEAPER, C), number="7", provider="Nimbus"),
    ),
    "no ids, spelled otherwise, new prices": (
        sheet(*unnamed(A, B, C)),
        sheet(*unnamed((*A[:2], 460), (*B[:2], 560), (*C[:2], 360)), number="7", provider="CloudCo GmbH"),
    ),
    "only tax": (sheet((A[0], "", 1500), what="VAT"), sheet((A[0], "", 1380), what="VAT", number="7")),
    "a revision with other dates": (sheet(A), sheet(("2026-01-03", "vm-a", 1380), number="C-1001-R1")),
    "another format": (focus(hours("vm-a", at(3), at(3, 5))), sheet((*A[:2], 1380))),
}


@pytest.mark.parametrize("case", CORRECTIONS)
def test_an_overlapping_file_is_asked_about_and_then_counts_once(books, case):
    first, second = CORRECTIONS[case]
    old = books.upload(first)
    report = books.take("invoice", second)
    assert (report["questions"], counted()) == (["earlier"], [old.total])
    new = books.upload(second, earlier="replace")
    assert (counted(), new.month, new.series, new.version) == ([1380], old.month, old.series, 2)
    assert new.provider.name == "Cloudco"
    for again in (first, second):
        assert books.take("invoice", again)["summary"]["invoices"][0]["action"] == "known"
    assert counted() == [1380]


VM = hours("vm", at(28, 20), at(1, 0, 3))
DIFFERENT = {
    "next month's": (focus(VM), focus(hours("vm", at(1, 0, 3), at(1, 4, 3)), month=3)),
    "next month's sheet": (sheet(A), sheet(("2026-03-03", "vm-a", 500), number="C-1002")),
    "next month's, typed": (focus(VM), sheet(("2026-03-01", "", 500))),
    "other machines": (sheet(A), sheet((A[0], "vm-x", 500), number="C-1002")),
    "another account's": (focus(VM), focus(VM).replace("invented-account", "2").replace("research", "sales")),
    "another currency": (focus(VM), focus(hours("other", at(28, 20), at(28, 22)), currency="USD")),
    "another provider's": (sheet(*unnamed(A)), sheet((A[0], "", 77), provider="Nimbus", number="7")),
    "a credit note": (sheet(A), sheet((A[0], "", -50), what="Credit", number="G-1")),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_different_invoices_need_no_question(books, case):
    assert sorted(books.upload(each).total for each in DIFFERENT[case]) == counted()
    assert len(counted()) == 2


def test_invoices_that_were_kept_side_by_side_are_reissued_one_by_one(books):
    books.upload(sheet(A, B))
    books.upload(sheet(A, C, number="7"), earlier="add")
    books.upload(sheet(A, (*C[:2], 1), number="7"))
    assert counted() == [501, 1100]


@pytest.mark.parametrize("slug", ["cloudco", "nimbus"])
def test_a_renamed_provider_keeps_its_invoices(books, slug):
    first = books.upload(sheet(A, B))
    Provider.objects.filter(name="Cloudco").update(name="Nimbus", slug=slug)
    assert books.upload(sheet(A, B)) == books.upload(sheet(A, B, provider="Nimbus")) == first
    books.upload(sheet(A, CHEAPER))
    books.upload(sheet(C, number="7"))
    assert (counted(), {each.provider for each in Invoice.objects.all()}) == ([400, 980], {first.provider})


def test_one_file_corrects_two_invoices_and_two_correct_one(books):
    books.upload(joined(sheet(A), sheet(B, number="C-1002"), sheet(C, number="C-1003")))
    books.upload(sheet(A, CHEAPER, number="M"), earlier="replace")
    assert counted() == [400, 980]
    halves = joined(sheet(A, number="X"), sheet(B, number="Y"))
    assert books.take("invoice", halves)["questions"] == ["earlier"]
    books.upload(halves, earlier="replace")
    assert counted() == [400, 500, 600]


@pytest.mark.parametrize("is_back", [False, True])
def test_a_line_that_moves_to_another_month_counts_once_and_keeps_its_decision(books, is_back):
    versions = [sheet(A, B, C, number=""), sheet(A, B, ("2026-03-01", "vm-c", 400), number="")]
    first, second = versions[::-1] if is_back else versions
    books.upload(first)
    books.decide(Invoice.objects.first(), "vm-c", shares={books.company.vision: Decimal(100)})
    assert books.take("invoice", second)["questions"] == ["earlier"]
    report = books.take("invoice", second, earlier="replace")
    assert [(each["outcome"], each["difference"]) for each in report["differences"]] == [("changed", "0")]
    assert (sum(counted()), books.payers(Invoice.objects.current().first())["Vision"]) == (1500, 400)
    books.upload(first)
    assert sum(counted()) == 1500


def test_a_line_that_moves_in_does_not_replace_its_new_month(books):
    books.upload(sheet(A, B, C, number=""))
    books.upload(sheet(("2026-03-01", "vm-x", 7), number=""))
    books.upload(sheet(A, B, ("2026-03-01", "vm-c", 400), number=""), earlier="replace")
    assert counted() == [407, 1100]


def test_a_late_line_does_not_cost_the_month_before(books):
    books.bill(hours("vm", at(1), at(28, 23)))
    march = hours("vm", at(1, 0, 3), at(2, 0, 3))
    books.bill(march, month=3)
    late = [*march, *hours("vm", at(28, 22), at(28, 23))]
    assert books.take("invoice", focus(late, month=3))["questions"] == ["earlier"]
    books.bill(late, month=3, earlier="replace")
    assert counted() == [25 * 24, 671 * 24]


def test_a_reissue_keeps_its_month_and_its_decisions(books):
    lines = [("2026-01-16", "vm-0", 900), ("2026-01-30", "vm-a", 100), ("2026-02-15", "vm-b", 600)]
    first = books.upload(sheet(*lines))
    books.decide(first, "vm-a", shares={books.company.vision: Decimal(100)})
    second = books.upload(sheet(*lines[1:]))
    assert (first.month, second.month, books.payers(second)["Vision"]) == (date(2026, 1, 1), first.month, 100)
    invoice_withdraw(second, by=None)
    third = books.upload(sheet(*lines[1:]))
    assert (third.version, counted(), books.payers(third)["Vision"]) == (3, [700], 100)


def test_decisions_follow_an_invoice_that_gets_its_provider(books):
    books.decide(books.upload(sheet(A, provider="")), "vm-a", shares={books.company.vision: Decimal(100)})
    assert books.payers(books.upload(sheet(A), earlier="replace")) == {"Vision": 500}


def test_only_the_lines_that_differ_are_shown(books):
    books.upload(sheet(A, B, C))
    report = books.take("invoice", sheet(A, CHEAPER, ("2026-02-21", "vm-d", 5)), apply=False)
    fields = ("outcome", "resource", "before", "after", "difference")
    assert [tuple(each[name] for name in fields) for each in report["differences"]] == [
        ("removed", "vm-c", "400", None, "-400"),
        ("changed", "vm-b", "600", "480", "-120"),
        ("new", "vm-d", None, "5", "5"),
    ]
    counts = [report["summary"][name] for name in ("new", "changed", "unchanged", "removed", "difference")]
    assert counts == [1, 1, 1, 1, {"EUR": "-515"}]
    assert [record["outcome"] for record in report["records"]] == ["unchanged", "changed", "new"]


@pytest.mark.parametrize(("answer", "totals"), [("replace", [100]), ("add", [100, 120])])
def test_the_form_asks_about_an_uploaded_invoice_and_offers_the_choice(books, answer, totals):
    books.bill(hours("vm", at(3), at(3, 5)))
    browser = books.company.browser(books.company.admin)
    assert '<select name="earlier"' not in browser.get("/bills/add/").text
    assert '<select name="earlier"' in browser.post("/bills/add/", typed()).text
    assert (browser.post("/bills/add/", typed(earlier=answer)).status_code, counted()) == (302, totals)


def test_a_file_is_asked_about_after_its_invoice_was_typed_in(books):
    books.company.browser(books.company.admin).post("/bills/add/", typed())
    assert books.take("invoice", focus(hours("vm", at(3), at(3, 5))))["questions"] == ["earlier"]


def test_a_late_part_leaves_the_closed_version_whole_and_says_where_it_is_charged(books):
    first = books.bill(hours("vm", at(3), at(3, 2)))
    browser = books.company.browser(books.company.admin)
    month_close(FEBRUARY, by=None, now=timezone.now())
    assert "month=2026-03" not in browser.get("/bills/").text
    second = books.bill(hours("vm", at(9), at(9, 1)))
    assert (Invoice.objects.get(pk=first.pk).total, counted()) == (48, [72])
    for page in ("/bills/", second.get_absolute_url()):
        assert '?month=2026-03">March 2026</a>' in browser.get(page).text


def test_typing_in_an_uploaded_number_is_asked_about_and_recovers_nothing(books):
    uploaded = books.upload(sheet(("2026-02-03", "vm-a", 60), ("2026-02-10", "vm-b", 40), number="R-7"))
    dispute = books.dispute(uploaded, "vm-a", amount=Decimal(20))
    browser = books.company.browser(books.company.admin)
    assert '<select name="earlier"' in browser.post("/bills/add/", typed()).text
    assert (browser.post("/bills/add/", typed(earlier="replace")).status_code, counted()) == (302, [100])
    dispute.refresh_from_db()
    assert (dispute.state, dispute.recovered) == ("open", 0)


def test_nothing_is_claimed_of_a_withdrawn_invoice(books):
    withdrawn = books.upload(sheet(A))
    books.upload(sheet(B, number="D-7"))
    books.dispute(withdrawn, "vm-a", amount=Decimal(20))
    assert 20 in [each.amount for each in open_amounts(FEBRUARY)]
    invoice_withdraw(withdrawn, by=None)
    assert 20 not in [each.amount for each in open_amounts(FEBRUARY)]
