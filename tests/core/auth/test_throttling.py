from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.test import Client

from core.models import Delivery, User

PASSWORD, NEW = "a long passphrase", "another long one"
SIGNED_IN, WRONG, BLOCKED = 302, 200, 429


@pytest.fixture
def lena(company):
    return User.objects.create_user("lena", "lena@example.org", PASSWORD)


def sign_in(address, name="lena", password=PASSWORD, browser=None):
    form = {"username": name, "password": password}
    return (browser or Client()).post("/sign-in/", form, REMOTE_ADDR=address).status_code


def guess_from_everywhere(name="lena"):
    return [sign_in(f"198.51.100.{number}", name, "wrong") for number in range(21)]


@pytest.mark.parametrize("name", ["lena", "nobody"])
def test_one_name_gets_twenty_guesses_from_all_addresses_whether_or_not_it_exists(lena, name):
    assert guess_from_everywhere(name) == [WRONG] * 20 + [BLOCKED]


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::{}"])
def test_one_caller_gets_thirty_guesses_at_all_names(lena, address):
    answers = [sign_in(address.format(number), f"user{number}") for number in range(29)]
    assert sign_in(address.format(98)) == SIGNED_IN  # An account of one's own earns no more guesses.
    answers += [sign_in(address.format(number), f"user{number}") for number in (29, 30)]
    assert answers == [WRONG] * 30 + [BLOCKED]
    assert (sign_in(address.format(99)), sign_in("2001:db8:1::1")) == (BLOCKED, SIGNED_IN)


def test_tries_during_a_block_do_not_prolong_it(company, lena):
    guess_from_everywhere()
    company.clock.shift(timedelta(minutes=14))
    assert {*guess_from_everywhere(), sign_in("192.0.2.1")} == {BLOCKED}
    company.clock.shift(timedelta(minutes=2))
    assert sign_in("192.0.2.1") == SIGNED_IN


def test_a_stranger_cannot_block_the_users_browser_even_from_the_same_address(lena):
    sign_in("192.0.2.1", browser=(own := Client()))
    own.post("/sign-out/")
    for number in range(40):
        sign_in("192.0.2.1", "lena" if number < 10 else f"user{number}", "wrong")
    guess_from_everywhere()
    assert (sign_in("192.0.2.1"), sign_in("192.0.2.1", browser=own)) == (BLOCKED, SIGNED_IN)


def test_strangers_elsewhere_cannot_block_the_users_usual_address(lena):
    sign_in("192.0.2.1")
    guess_from_everywhere()
    assert (sign_in("192.0.2.2"), sign_in("192.0.2.1")) == (BLOCKED, SIGNED_IN)


def test_a_reset_link_lets_a_new_browser_in_while_the_guessing_goes_on(lena, client, settings):
    settings.SENDS_EMAIL = True
    client.post("/sign-in/reset/", {"email": lena.email})
    (link,) = (word for word in Delivery.objects.get().body.split() if word.startswith("http"))
    form = client.get(link.removeprefix(settings.BASE_URL)).url
    client.post(form, {"new_password1": NEW, "new_password2": NEW})
    assert guess_from_everywhere()[-1] == BLOCKED
    assert sign_in("192.0.2.1", password=NEW, browser=client) == SIGNED_IN


def test_a_known_browser_is_limited_too_and_known_only_for_its_user_and_password(company, lena):
    sign_in("192.0.2.1", browser=(own := Client()))
    guess_from_everywhere("admin")
    assert sign_in("192.0.2.2", "admin", browser=own) == BLOCKED
    assert [sign_in("192.0.2.2", password="wrong", browser=own) for _ in range(11)][-1] == BLOCKED
    company.api(company.admin).patch(f"/api/v1/users/{lena.pk}/", {"password": NEW})
    guess_from_everywhere()
    assert sign_in("192.0.2.3", password=NEW, browser=own) == BLOCKED


def test_a_password_set_through_the_api_lifts_the_block(company, lena):
    guess_from_everywhere()
    assert sign_in("192.0.2.1") == BLOCKED
    company.api(company.admin).patch(f"/api/v1/users/{lena.pk}/", {"password": NEW})
    assert sign_in("192.0.2.1", password=NEW) == SIGNED_IN


def test_the_form_that_changes_a_password_is_no_way_to_guess_it(company, lena):
    browser, form = company.browser(lena), {"new_password1": NEW, "new_password2": NEW}
    for old in [*["wrong"] * 10, PASSWORD]:
        answer = browser.post("/account/password/", form | {"old_password": old})
    assert "long" not in str(AccessAttempt.objects.values().get())
    assert answer.status_code == BLOCKED and User.objects.get(pk=lena.pk).check_password(PASSWORD)


def test_a_password_typed_as_the_name_is_not_kept(lena, caplog):
    sign_in("192.0.2.1", name=PASSWORD)
    assert "passphrase" not in str(AccessAttempt.objects.values().get()) + caplog.text
