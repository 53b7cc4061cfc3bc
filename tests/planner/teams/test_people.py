"""Members' limits, and a team's use by owner and project."""

import pytest
from django.core.exceptions import PermissionDenied

from core.models import ChangeRecord, Role
from planner.models import MemberLimit, ReplanRequest
from planner.teams.member_limits import limit_save
from tests.html_forms import open_form

PATH = "/api/v1/member-limits/"
LIMIT = {"team": "language", "user": "alice", "max_gpus": 512, "monthly_rent": "5000"}


@pytest.fixture
def alice(company):
    return company.person("alice")


def test_a_lead_sets_changes_and_lifts_limits_on_the_teams_page(company, alice):
    browser, team = company.browser(company.lead), f"/teams/{company.language.pk}/"
    assert (path := f"{team}members/{alice.pk}/") in browser.get(team).text
    for gpus, rent, stored in ((8, "", [(8, None)]), ("", "0", [(None, 0)]), ("", "", [])):
        assert open_form(browser, path).send(browser, max_gpus=gpus, monthly_rent=rent).url == team
        assert list(MemberLimit.objects.values_list("max_gpus", "monthly_rent")) == stored
    changes = ChangeRecord.objects.filter(object_type="member limit", user=company.lead).order_by("pk")
    assert [change.action for change in changes] == ["added", "changed", "deleted"]
    assert list(ReplanRequest.objects.values_list("cause", flat=True)) == ["A member's limits changed"] * 3
    assert company.news(alice) == [
        f"Your limits in Language were {verb} by lead" for verb in ("changed", "changed", "removed")
    ]
    assert "max_gpus" in open_form(browser, path).send(browser, max_gpus=0).context["form"].errors


def test_limits_are_only_for_members_of_the_leads_own_team(company, alice):
    api = company.api(company.lead)
    company.person("bob")
    assert api.post(PATH, LIMIT | {"team": "vision"}).status_code == 403
    made = api.post(PATH, LIMIT).json()
    for wrong in ({}, {"user": "lead"}, {"user": "nobody"}):
        assert list(api.post(PATH, LIMIT | wrong).json()["errors"]) == ["user"]
    assert api.patch(f"{PATH}{made['id']}/", {"user": "bob"}).status_code == 400
    with pytest.raises(PermissionDenied):
        limit_save(MemberLimit.objects.get(), by=alice)


def test_a_member_sees_their_own_limit_and_use_and_no_colleagues_limit(company, alice):
    company.person("bob")
    for user, gpus in (("alice", 512), ("bob", 7777)):
        company.api(company.lead).post(PATH, LIMIT | {"user": user, "max_gpus": gpus})
    company.submit(gpus=256, by=alice, deadline="12:00")
    company.plan()
    company.go_to("10:30")
    (row,) = company.api(alice).get(PATH).json()["results"]
    assert (row["user"], row["gpus_in_use"], row["rent_this_month"]) == ("alice", 256, "1536.00")
    page = company.browser(alice).get(f"/teams/{company.language.pk}/").text
    assert [text in page for text in ("€5,000", "€1,536", "7,777", "Set limits")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("change", [{"role": Role.LEAD}, {"teams": ["vision"]}])
def test_limits_end_with_the_membership(company, alice, change):
    admin = company.api(company.admin)
    admin.post(PATH, LIMIT)
    admin.patch(f"/api/v1/users/{alice.pk}/", {"teams": ["language", "vision"]})
    assert MemberLimit.objects.count() == 1
    admin.patch(f"/api/v1/users/{alice.pk}/", change)
    assert MemberLimit.objects.count() == 0


def test_use_is_grouped_and_filtered_by_owner_and_project(company, alice):
    company.submit(gpus=256, by=alice, project="atlas", deadline="12:00")
    company.submit(gpus=16, by=alice, deadline="12:00")
    company.submit(gpus=8, by=company.lead, project="atlas", deadline="12:00")
    company.submit(gpus=8, team=company.vision, project="atlas", deadline="12:00")
    company.plan()
    company.go_to("13:00")

    def usage(query):
        rows = company.api(alice).get(f"/api/v1/team-usage/?{query}").json()["results"]
        return [(row["name"], row["own_gpu_hours"], row["rented_gpu_hours"], row["rent"]) for row in rows]

    assert usage("by=owner") == [("alice", 32, 512, "1536.00"), ("lead", 16, 0, "0.00")]
    assert usage("by=project") == [("atlas", 16, 512, "1536.00"), ("", 32, 0, "0.00")]
    assert usage("by=project&owner=lead&days=1") == [("atlas", 16, 0, "0.00")]
    shown = company.browser(alice).get(f"/teams/{company.language.pk}/").context["usage"]
    assert [row.name for row in shown["project"]] == ["atlas", ""]
