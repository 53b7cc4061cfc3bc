"""Every way to set a password refuses the user's own name."""

import io

import pytest
from django.core.management import CommandError, call_command

from core.models import Delivery, User
from tests.company import fresh

NAME, OLD = "lena.lindqvist", "a long passphrase"
TWICE = {"new_password1": NAME, "new_password2": NAME}
REFUSAL = "too similar to the username"


@pytest.fixture
def lena(company):
    return User.objects.create_user(NAME, "l@example.org", OLD)


def test_an_admin_cannot_add_such_a_user(company):
    user = {"username": NAME, "role": "lead"}
    page = company.browser(company.admin).post("/settings/users/add/", user | {"new_password": NAME})
    assert REFUSAL in page.context["form"].errors["new_password"][0]
    answer = company.api(company.admin).post("/api/v1/users/", user | {"password": NAME.upper()})
    assert REFUSAL in answer.json()["errors"]["password"][0]
    assert not User.objects.filter(username=NAME).exists()


@pytest.mark.parametrize(
    "change", [{"password": NAME}, {"username": "rosalind.k", "password": "rosalind.k"}], ids=str
)
def test_an_admin_cannot_set_it_later(company, lena, change):
    assert REFUSAL in company.api(company.admin).patch(f"/api/v1/users/{lena.pk}/", change).text
    form = {"username": change["password"], "role": "lead", "new_password": change["password"]}
    assert REFUSAL in company.browser(company.admin).post(f"/settings/users/{lena.pk}/", form).text
    assert fresh(lena).check_password(OLD)


def test_a_user_cannot_be_renamed_to_their_password(company):
    user = User.objects.create_user("lena", password=NAME)
    answer = company.api(company.admin).patch(f"/api/v1/users/{user.pk}/", {"username": NAME})
    assert "username" in answer.json()["errors"] and fresh(user).username == "lena"


def test_the_user_cannot_choose_it(company, lena, client, settings):
    assert REFUSAL in company.browser(lena).post("/account/password/", TWICE | {"old_password": OLD}).text
    settings.SENDS_EMAIL = True
    client.post("/sign-in/reset/", {"email": lena.email})
    (link,) = (word for word in Delivery.objects.get().body.split() if word.startswith("http"))
    assert REFUSAL in client.post(client.get(link.removeprefix(settings.BASE_URL)).url, TWICE).text


@pytest.mark.parametrize(
    "command", [["createadmin", NAME], ["createsuperuser", "--no-input", "--username", NAME, "--email", ""]]
)
def test_no_command_makes_such_an_admin(db, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO(NAME))
    monkeypatch.setenv("DJANGO_SUPERUSER_PASSWORD", NAME)
    with pytest.raises(CommandError, match=REFUSAL):
        call_command(*command)
    assert not User.objects.exists()


def test_changepassword_refuses_it(lena, monkeypatch):
    monkeypatch.setattr("getpass.getpass", lambda prompt: NAME)
    with pytest.raises(CommandError, match="Aborting"):
        call_command("changepassword", NAME, stdout=io.StringIO(), stderr=(said := io.StringIO()))
    assert REFUSAL in said.getvalue()
