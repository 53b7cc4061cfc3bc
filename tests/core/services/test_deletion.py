"""Deleting a record says what goes with it."""

import pytest

from core.models import Channel, Team
from fleet.models import Backend, StorageRoot, Tenancy
from tests.html_forms import form_in


@pytest.fixture
def team(company, tmp_path):
    team = company.vision
    Channel.objects.create(name="Vision chat", address="json://127.0.0.1:9/", team=team)
    root = StorageRoot.objects.create(location=str(tmp_path), team=team)
    company.lead.teams.add(team)
    backend = Backend.objects.create(name="k", root=StorageRoot.objects.create(location=f"{root}/all"))
    Tenancy.objects.create(backend=backend, team=team, name="vision-space")
    return team


def test_a_team_goes_only_after_its_channel_root_and_mappings_were_named(company, team, tmp_path):
    browser = company.browser(company.admin)
    question = browser.post(f"/settings/teams/{team.pk}/delete/")
    for named in ("1 channel: Vision chat", str(tmp_path), "vision-space", "1 user: lead"):
        assert named in question.text
    assert Team.objects.filter(pk=team.pk).exists()
    form_in(question).send(browser)
    assert not (Team.objects.filter(pk=team.pk).exists() or Channel.objects.exists())


def test_the_question_is_asked_again_when_more_would_go(company, team):
    browser = company.browser(company.admin)
    question = browser.post(f"/settings/teams/{team.pk}/delete/")
    Channel.objects.create(name="Pager", address="json://127.0.0.1:9/pager", team=team)
    again = form_in(question).send(browser)
    assert "this list has changed" in again.text and "Vision chat and Pager" in again.text
    assert Channel.objects.count() == 2


def test_the_api_names_them_and_wants_cascade(company, team):
    api, path = company.api(company.admin), f"/api/v1/teams/{team.pk}/"
    refusal = api.delete(path)
    assert (refusal.status_code, refusal.json()["code"]) == (409, "has_dependents")
    assert "Vision chat" in refusal.json()["detail"]
    assert api.delete(f"{path}?cascade=true").status_code == 204
    assert not Channel.objects.exists()


def test_a_team_with_jobs_stays_without_a_question(company, team):
    company.submit(team=team)
    answer = company.browser(company.admin).post(f"/settings/teams/{team.pk}/delete/", follow=True)
    assert "cannot be deleted, because it is used by 1 job" in answer.text
    assert Channel.objects.exists()
