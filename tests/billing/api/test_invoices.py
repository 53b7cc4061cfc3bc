from tests.billing.books import at, hours


def test_the_api_reconciles_decides_and_closes(books):
    run = books.run(at(3), at(3, 4))
    invoice, api = books.bill(hours("a", at(3), at(3, 4), "30")), books.company.api(books.company.admin)
    route = f"/api/v1/invoices/{invoice.pk}/"
    (machine,) = api.get(f"{route}machines/?status=review").json()["results"]
    assert (machine["label"], machine["findings"][0]["amount"]) == ("a", "24")
    assert api.post(f"{route}decide/", {"machines": ["x"]}, format="json").status_code == 400
    decision = {"machines": [machine["key"]], "status": "accepted", "shares": {"vision": 100}}
    result = api.post(f"{route}decide/", decision, format="json").json()
    assert result["chargeback"] == [{"team": "Vision", "unallocated": "", "amount": "120.00"}]
    assert api.get(f"/api/v1/run-bills/{run.pk}/").json()["actual"][0]["quantity"] == "32"
    closing = [
        api.post("/api/v1/closed-months/", {"month": "2026-02"}, format="json").status_code for _ in range(2)
    ]
    assert closing == [201, 409]
