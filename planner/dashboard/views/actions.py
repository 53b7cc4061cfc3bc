"""The steps that carry the plan out, as a page and as a calendar feed."""

from datetime import timedelta
from typing import Any

import icalendar
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.core.paginator import Paginator
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from core.models import ApiToken, Installation, Role
from core.money import format_money
from core.services.tokens import token_create, token_revoke, token_use
from core.slots import SLOT, instant, to_datetime
from core.text import count
from core.web.access import SignedIn, button, needs
from core.web.confirmation import NeedsConfirmation, confirm, confirmation_page
from core.web.pages import PAGE_SIZE
from planner.dashboard.action_items import group_rows, open_proposals, visible_action_items
from planner.dashboard.filters import ActionItemFilter
from planner.plans.overrides import action_items_resolve

DEFAULT_HOURS = 4
FEED_HOURS = 48


@needs(Role.MEMBER)
def do_next(request: SignedIn) -> HttpResponse:
    form, now = ActionItemFilter(request.GET), timezone.now()
    values = form.valid_values()
    rows, as_of = visible_action_items(request.user, now, int(values.get("hours", DEFAULT_HOURS)))
    rows = [row for row in rows if values.get("action") in (None, row.action)]
    steps = Paginator(group_rows([row for row in rows if not row.needs_approval]), PAGE_SIZE)
    context: dict[str, Any] = {
        "filter": form,
        "page": steps.get_page(request.GET.get("page")),
        "as_of": as_of,
        "now": instant(now),
        "soon": instant(now) + SLOT,
        "approvals": group_rows([row for row in rows if row.needs_approval]),
        "proposals": open_proposals() if request.user.is_planner else [],
    }
    return render(request, "planner/do_next.html", context)


@button(Role.MEMBER)
def answer(request: SignedIn, key: str) -> str:
    """`also` holds the keys of the same step for the other jobs of a sweep."""
    done, keys = "done" in request.POST, [key, *request.POST.get("also", "").split()]
    first, *others = action_items_resolve(keys, done=done, by=request.user, now=timezone.now())
    what = first.sentence
    if others:
        what += f", and the same for {count(len(others), 'other job')}"
    return f"Done: {what}." if done else f"Declined: {what}. {first.effect_of_declining}"


@require_POST
@needs(Role.MEMBER)
@never_cache
@transaction.atomic
def new_feed(request: SignedIn) -> HttpResponse:
    feeds = request.user.tokens.filter(scope=ApiToken.Scope.CALENDAR)
    lost = (
        ["The present address stops working, and calendars that use it get no more steps."] if feeds else []
    )
    try:
        confirm(request, "Replace your calendar feed?", lost, button="Replace the feed")
    except NeedsConfirmation as asked:
        return confirmation_page(request, asked, reverse("do-next"))
    for earlier in feeds:
        token_revoke(earlier, by=request.user)
    secret = token_create(request.user, name="Calendar feed", scope=ApiToken.Scope.CALENDAR)
    return render(
        request, "planner/feed.html", {"address": request.build_absolute_uri(reverse("feed", args=[secret]))}
    )


# Calendar programs cannot sign in, so the address holds a token that can do nothing else.
@login_not_required
@never_cache
def feed(request: HttpRequest, secret: str) -> HttpResponse:
    now = timezone.now()
    token = token_use(secret, scope=ApiToken.Scope.CALENDAR, now=now)
    if token is None:
        raise Http404
    rows, _ = visible_action_items(token.user, now, FEED_HOURS)
    currency, action = Installation.load().currency, request.GET.get("action")
    calendar = icalendar.Calendar()
    for name, value in {"prodid": "-//gpuplan//EN", "version": "2.0", "x-wr-calname": "gpuplan"}.items():
        calendar.add(name, value)
    for row in rows:
        if action in (None, row.action):
            event, start = icalendar.Event(), to_datetime(row.at)
            cost = f" (whole rent {format_money(row.whole_rent, currency)})" if row.whole_rent else ""
            event.add("uid", f"{row.event_id}@gpuplan")
            event.add("summary", row.sentence + cost)
            event.add("url", settings.BASE_URL + reverse("job", args=[row.job_id]))
            for name, at in {
                "dtstamp": now,
                "dtstart": start,
                "dtend": start + timedelta(minutes=15),
            }.items():
                event.add(name, at)
            calendar.add_component(event)
    return HttpResponse(calendar.to_ical(), content_type="text/calendar; charset=utf-8")
