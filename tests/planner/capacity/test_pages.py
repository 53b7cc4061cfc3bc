import io
import json

import openpyxl
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from planner.capacity.services import answer_next
from planner.models import CapacityPlan, Replay
from planner.simulation.replays import play_next
from tests.html_forms import form_in, open_form
from tests.planner.capacity.cases import buy, flat, text_of

API = "/api/v1/capacity-plans/"
PURCHASE = {"purchases-0-gpu_type": "H100", "purchases-0-hourly_price": "1.5"}


def log():
    return SimpleUploadedFile("jobs.csv", text_of(flat(16)).encode())


def send(browser, path, changes):
    return open_form(browser, path).send(browser, **changes)


def test_a_plan_is_asked_changed_compared_exported_and_deleted(company):
    browser = company.browser(company.planner)
    asked = {"name": "=1+1 <b>", "gpus": "0", "spot_price": "0", "log": log()} | PURCHASE
    address = send(browser, "/capacity/add/", asked).url
    assert "<progress" in browser.get(address).text
    first = CapacityPlan.objects.get()
    send(browser, f"/capacity/add/?like={first.pk}", {"name": "Dear", "purchases-0-hourly_price": "4"})
    assert answer_next(timezone.now) and answer_next(timezone.now)
    second = CapacityPlan.objects.latest("pk")
    page = browser.get(address).text
    assert "Buy 16 H100 in April 2026" in page and "=1+1 &lt;b&gt;" in page and "<b>" not in page
    assert (second.log_name, second.answer["best"]["buy"]) == ("jobs.csv", {})
    assert "none of the options pays" in browser.get(second.get_absolute_url()).text

    advice, answers, questions = browser.get(f"/capacity/compare/?plan={first.pk}&plan={second.pk}").context[
        "sections"
    ]
    assert [row["saving"] for row in answers.rows] == [16 * 1.5 * 8760, 0]
    assert [row["plan"] for row in advice.rows] == ["1. =1+1 <b>", "2. Dear"]
    assert [row["setting"] for row in questions.rows] == ["Purchase 1"]
    assert browser.get(f"/capacity/compare/?plan={first.pk}&plan=x").url == "/capacity/"

    book = openpyxl.load_workbook(io.BytesIO(browser.get(f"{address}export/").content))
    assert (book["The advice"]["A1"].value, book["The advice"]["A1"].data_type) == ("=1+1 <b>", "s")
    assert sum(cell.value for cell in book["Month by month"]["B"][1:]) == first_total(first)

    browser.post(f"{address}delete/")
    assert second.log_path.exists()
    browser.post(f"{second.get_absolute_url()}delete/")
    assert not CapacityPlan.objects.exists() and not second.log_path.exists()


def first_total(plan):
    plan.refresh_from_db()
    return plan.answer["best"]["total_cost"]


def test_a_refused_form_keeps_its_rows_and_asks_for_the_log_again(company):
    browser = company.browser(company.planner)
    refused = send(browser, "/capacity/add/", PURCHASE | {"purchases-0-price": "9", "log": log()})
    assert "Give either it or those" in refused.text and "Choose jobs.csv again" in refused.text
    again = browser.post("/capacity/add/", form_in(refused).values | {"purchases-0-price": ""})
    assert "Choose jobs.csv again" in again.text and not CapacityPlan.objects.exists()
    assert "No run is on record" in browser.post("/capacity/add/", form_in(again).values).text
    assert browser.post("/capacity/add/", form_in(again).values | {"log": log()}).status_code == 302


def test_the_api_takes_a_log_and_its_stored_question_can_be_sent_again(company):
    api, asked = company.api(company.planner), {"gpus": 0, "spot_price": 0} | buy()
    made = api.post(API, {"question": json.dumps(asked), "log": log()}, format="multipart").json()
    answer_next(timezone.now)
    done = api.get(f"{API}{made['id']}/").json()
    assert (done["state"], done["answer"]["best"]["buy"]) == ("done", {"H100": 16})
    broken = SimpleUploadedFile("jobs.csv", b"submit,gpus\n0,8\n")
    again = api.post(
        API, {"question": json.dumps(done["question"]), "log": broken}, format="multipart"
    ).json()
    assert again["question"] == done["question"]
    answer_next(timezone.now)
    assert "has no column for “duration”" in api.get(f"{API}{again['id']}/").json()["error"]


def test_the_api_names_the_field_at_fault(company):
    api, pool = company.api(company.planner), {"pool": company.pool.slug, "hourly_saving": 1}
    for asked, field, message in [
        (buy(), "log", "No run is on record"),
        (buy() | {"mnths": 3}, "mnths", "no such field"),
        (buy(prize=3), "purchases[0].prize", "no such field"),
        (buy(None), "purchases[0].price", "Give a price"),
        (buy(site="cloud"), "purchases[0].site", "provider's site"),
        (buy(delivery_months=12), "purchases[0].delivery_months", "after the plan's last month"),
        (buy(max_gpus=4), "purchases[0].max_gpus", "less than one unit"),
        (buy([1]), "purchases[0].hourly_price", "a number or a text"),
        ({"purchases": "H100"}, "purchases", "list of objects"),
        ({"commitments": [{"gpu_type": None}]}, "commitments[0].gpu_type", "required"),
        ({"retirements": [pool, pool]}, "retirements[1].pool", "in the list already"),
        ({"retirements": [pool], "gpus": 8}, "retirements[0].pool", "your own fleet"),
    ]:
        response = api.post(API, asked, format="json")
        assert response.status_code == 400
        assert message in response.json()["errors"][field][0]
    assert not CapacityPlan.objects.exists()


@pytest.mark.parametrize("body", [[1], "text"])
def test_a_question_must_be_an_object(company, body):
    assert company.api(company.planner).post(API, body, format="json").status_code == 400


def test_a_new_log_is_not_silently_replaced_by_the_old_one(company):
    browser = company.browser(company.planner)
    send(browser, "/capacity/add/", PURCHASE | {"log": log()})
    new = SimpleUploadedFile("new.csv", b"submit")
    page = send(browser, f"/capacity/add/?like={CapacityPlan.objects.get().pk}", {"months": 40, "log": new})
    for months in (37, 1):
        page = form_in(page).send(browser, months=months)
    assert "Choose new.csv again. Otherwise jobs.csv is used." in page.text


@pytest.mark.parametrize(("order", "days"), [("month", 2), ("day", 29)])
def test_the_order_of_a_logs_dates_can_be_given_for_plans_and_replays(company, order, days):
    def file():
        return SimpleUploadedFile("us.csv", b"submit,duration,gpus\n2/2/2026 0:00,60,8\n2/3/2026 0:00,60,8\n")

    browser = company.browser(company.planner)
    send(browser, "/capacity/add/", PURCHASE | {"log": file(), "date_order": order, "months": 1})
    send(browser, "/replays/", {"log": file(), "date_order": order, "days": 2})
    assert answer_next(timezone.now) and play_next(timezone.now)
    assert CapacityPlan.objects.get().answer["demand"]["days"] == days
    assert Replay.objects.get().answer["jobs"] == (2 if order == "month" else 1)
