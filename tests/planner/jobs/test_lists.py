"""Job lists by owner and project, and the search for single jobs."""

import csv

import pytest

from tests.company import fresh


@pytest.fixture
def jobs(company):
    alice, bob = company.person("alice"), company.person("bob")
    made = [
        company.submit(gpus=256, name="large", by=alice, project="atlas"),
        company.submit(gpus=8, name="sweep", count=12, by=bob, project="atlas"),
        company.submit(gpus=8, name="gone", by=alice, project="=1+1"),
        company.submit(gpus=8, name="plain", by=bob),
    ]
    company.api(alice).post(f"/api/v1/jobs/{made[2].pk}/cancel/")
    company.plan()
    return [fresh(job) for job in made]


def listed(company, query):
    table = company.browser(company.lead).get(f"/jobs/?{query}").context["table"]
    return [row.record.name for row in table.paginated_rows]


def sheet(company, path):
    return list(csv.DictReader(company.browser(company.lead).get(path).text.lstrip("\ufeff").splitlines()))


def test_the_api_filters_by_owner_project_and_whether_it_is_open(company, jobs):
    api = company.api(company.lead)
    for query, names in {
        "submitted_by=alice": ["gone", "large"],
        "submitted_by=alice&open=true": ["large"],
        "open=false": ["gone"],
        "project=atlas&top_level=1": ["sweep", "large"],
        "submitted_by=nobody": [],
    }.items():
        assert [job["name"] for job in api.get(f"/api/v1/jobs/?{query}").json()["results"]] == names


def test_pages_filter_by_owner_and_project(company, jobs):
    assert listed(company, "owner=bob") == ["plain", "sweep"]
    assert listed(company, "owner=alice&project=atlas") == ["large"]
    company.go_to("19:00")
    browser = company.browser(company.lead)
    assert browser.get("/runs/?owner=bob&project=atlas").context["table"].paginator.count == 12
    later = company.submit("training", 8, project="later")
    company.submit("training", 8)
    assert [job for job, _ in browser.get("/upcoming/?project=later").context["rows"]] == [later]


def test_the_page_the_csv_and_the_api_group_alike(company, jobs):
    rows = company.api(company.lead).get("/api/v1/jobs/summary/?by=project&open=true").json()["results"]
    cost = jobs[0].planned_cost + jobs[1].planned_cost
    assert cost > 0
    assert [(row["name"], row["jobs"], float(row["cost"])) for row in rows] == [
        ("atlas", 2, float(cost)),
        ("", 1, 0),
    ]
    shown = company.browser(company.lead).get("/jobs/?by=project&show=open").context["rows"]
    assert [(row.name, row.jobs, row.cost) for row in shown] == [("atlas", 2, cost), ("", 1, 0)]
    by_owner = sheet(company, "/jobs.csv?by=owner")
    assert [(row["owner"], row["jobs"], row["waiting"]) for row in by_owner] == [
        ("alice", "2", "1"),
        ("bob", "2", "2"),
    ]


def test_exports_name_the_owner_and_keep_a_project_as_text(company, jobs):
    rows = sheet(company, "/jobs.csv?owner=alice")
    assert [(row["id"], row["owner"], row["project"]) for row in rows] == [
        (str(jobs[2].pk), "alice", "'=1+1"),
        (str(jobs[0].pk), "alice", "atlas"),
    ]
    people = {(row["owner"], row["project"]) for row in sheet(company, "/plan.csv")}
    assert people == {("alice", "atlas"), ("bob", "atlas"), ("bob", "")}


def test_search_finds_single_jobs_of_sweeps_and_series_after_their_groups(company, jobs):
    series = company.submit("training", 8, name="nightly", cron="30 2 * * *")
    browser = company.browser(company.lead)
    assert listed(company, "q=sweep+%2311") == ["sweep #11"]
    assert listed(company, "q=sweep")[:2] == ["sweep", "sweep #12"]
    assert listed(company, "q=sweep&per_page=5&page=3") == ["sweep #3", "sweep #2", "sweep #1"]
    assert "large" in listed(company, f"q={jobs[0].pk}")
    assert [job.name for job in browser.get("/search/?q=sweep+%2311").context["jobs"]] == ["sweep #11"]
    assert browser.get("/search/?q=nightly").context["jobs"] == [series, *series.members.all()]
    assert f'<td class="text-end">{series.pk}</td>' in browser.get("/jobs/").text


def test_the_form_suggests_only_the_projects_of_ones_own_teams(company, jobs):
    company.submit(team=company.vision, project="theirs")
    page = company.browser(company.lead).get("/jobs/add/").text
    assert ('<option value="atlas">' in page, "theirs" in page) == (True, False)
