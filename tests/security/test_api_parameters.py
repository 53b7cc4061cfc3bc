"""No list takes a parameter that it does not know, and each knows those that its description has."""

import re

import pytest


def test_every_list_knows_exactly_its_documented_parameters(world):
    api = world.company.api(world.admin)
    description = api.get("/api/v1/schema/?format=json").json()
    documented = {
        path.replace("{id}", str(world.ids["invoices"])): {each["name"] for each in query}
        for path, methods in description["paths"].items()
        if (query := [each for each in methods.get("get", {}).get("parameters", ()) if each["in"] == "query"])
        and "page" in (each["name"] for each in query)
    }
    assert len(documented) > 45
    for path, names in documented.items():
        answer = api.get(path, {"colour": "red"})
        assert (path, answer.status_code, list(answer.json()["errors"])) == (path, 400, ["colour"])
        known = re.fullmatch(r"colour: There is no such parameter. Known: (.*)\.", answer.json()["detail"])[1]
        assert (path, set(known.split(", "))) == (path, names | {"format"})
        assert api.get(path, {"page": 1, "page_size": 5, "format": "json"}).status_code == 200


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("jobs/?user=alice", "user"),
        ("jobs/?open=maybe", "open"),
        ("runs/?search=x", "search"),
        ("reports/spend/?user=alice", "user"),
        ("reports/chargeback/?by=kind", "by"),
        ("use/summary/?team=vision", "team"),
    ],
)
def test_a_filter_that_would_be_ignored_is_refused(company, query, name):
    answer = company.api(company.lead).get(f"/api/v1/{query}")
    assert (answer.status_code, list(answer.json()["errors"])) == (400, [name])
