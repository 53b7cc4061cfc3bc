"""The menu, and what every page's frame shows."""

from collections.abc import Iterator
from typing import Any

from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import SimpleLazyObject

from core.models import Installation, Role, User
from planner.models import Job
from planner.plans.selectors import planning_status

VIEWER, MEMBER, PLANNER, ADMIN = Role.VIEWER, Role.MEMBER, Role.PLANNER, Role.ADMIN
# By group, each entry's label and icon, with its tabs: a label, a URL name, and the least role for it.
MENU: dict[str, dict[tuple[str, str], list[tuple[str, str, str]]]] = {
    "Work": {
        ("Jobs", "list-details"): [
            ("Queue", "upcoming", VIEWER),
            ("All jobs", "job-list", VIEWER),
            ("Runs", "run-list", VIEWER),
        ],
        ("Advice", "adjustments"): [("Advice", "advice", VIEWER)],
        ("Teams", "users"): [("Teams", "standings", VIEWER)],
        ("Launches", "player-play"): [
            ("Launches", "launch-list", MEMBER),
            ("Alarms", "alarm-list", PLANNER),
            ("Launch rules", "launch-rules", ADMIN),
        ],
    },
    "Planning": {
        ("Daily plan", "calendar-stats"): [("Daily plan", "daily-plan", VIEWER)],
        ("Actions", "checklist"): [("Actions", "do-next", MEMBER)],
        ("What-if", "flask"): [
            ("What-if", "what-if-list", PLANNER),
            ("Replay", "replay-list", PLANNER),
            ("Capacity plans", "capacity-plan-list", PLANNER),
        ],
        ("History", "history"): [
            ("Plan history", "plan-list", VIEWER),
            ("Plan adherence", "adherence", VIEWER),
        ],
    },
    "Capacity": {
        ("Fleet", "server-2"): [
            ("Fleet map", "fleet-map", VIEWER),
            ("Sites", "site-list", PLANNER),
            ("Pools", "pool-list", PLANNER),
            ("Racks", "rack-list", PLANNER),
            ("Outages", "outage-list", PLANNER),
            ("Reservations", "reservation-list", PLANNER),
            ("GPU types", "gpu-type-list", PLANNER),
        ],
        ("Efficiency", "bolt"): [
            ("Utilization", "efficiency", VIEWER),
            ("Sharing", "shared-nodes-list", PLANNER),
            ("Idle costs", "idle-cost-list", PLANNER),
            ("Metric sources", "metric-source-list", PLANNER),
        ],
    },
    "Costs": {
        ("Cost overview", "check"): [("Cost overview", "check-up", PLANNER)],
        ("Prices", "coin"): [
            ("Compare", "price-list", PLANNER),
            ("Quotes", "quote-list", PLANNER),
            ("Commitments", "commitment-list", PLANNER),
            ("Providers", "provider-list", PLANNER),
            ("Regions", "region-list", PLANNER),
            ("Windows", "window-list", PLANNER),
            ("GPU aliases", "gpu-alias-list", PLANNER),
            ("Exchange rates", "rate-list", PLANNER),
        ],
        ("Invoices", "receipt"): [
            ("Invoices", "invoice-list", PLANNER),
            ("Disputes", "dispute-list", PLANNER),
            ("Rentals", "rental-list", PLANNER),
            ("Invoice rules", "bill-rule-list", PLANNER),
            ("Internal rates", "internal-rate-list", PLANNER),
            ("Tolerances", "tolerances", ADMIN),
        ],
        ("Reports", "chart-bar"): [
            ("Month", "report-month", VIEWER),
            ("Spend", "report-spend", VIEWER),
            ("Chargeback", "report-chargeback", VIEWER),
            ("Deferral", "report-deferral", VIEWER),
            ("Forecast", "report-forecast", VIEWER),
            ("Monthly e-mail", "month-mail", ADMIN),
        ],
    },
    "Set-up": {
        ("Connections", "key"): [
            ("Connections", "connection-list", PLANNER),
            ("Team mappings", "team-mapping-list", PLANNER),
            ("Storage roots", "storage-root-list", PLANNER),
        ],
        ("Files", "stack-2"): [("Files", "files", MEMBER)],
        ("Settings", "settings"): [
            ("Planning rules", "planning-rules", PLANNER),
            ("Fleet defaults", "fleet-defaults", PLANNER),
            ("Teams", "team-list", PLANNER),
            ("Users", "user-list", ADMIN),
            ("Tokens", "token-list", ADMIN),
            ("Channels", "channel-list", ADMIN),
            ("Installation", "installation", ADMIN),
            ("System", "system", ADMIN),
            ("Audit log", "change-log", ADMIN),
        ],
    },
}
TABS = {entry: tabs for entries in MENU.values() for (entry, _), tabs in entries.items()}


def navigation(request: HttpRequest) -> dict[str, Any]:
    user = getattr(request, "user", None)
    if not isinstance(user, User):
        return {}
    # Lazy, as tables render their cells with the request too.
    planning: Any = SimpleLazyObject(lambda: planning_status(timezone.now()))
    return {
        "menu": SimpleLazyObject(lambda: _menu(user, request.path)),
        "currency": SimpleLazyObject(lambda: Installation.load().currency),
        "planning": planning,
        "is_being_set_up": SimpleLazyObject(lambda: not (planning.plan or Job.objects.exists())),
        "count_unread": lambda: user.notifications.filter(read_at=None).count(),
    }


def menu_pages(user: User) -> Iterator[tuple[str, str]]:
    """The way to each page that the user may open, such as `Fleet → Racks`, and its address."""
    for entry, tabs in _tabs_for(user).items():
        for label, url in tabs:
            yield label if label == entry else f"{entry} → {label}", url


def _tabs_for(user: User) -> dict[str, list[tuple[str, str]]]:
    return {
        entry: [(label, reverse(name)) for label, name, role in tabs if user.has_role(role)]
        for entry, tabs in TABS.items()
    }


def _menu(user: User, path: str) -> dict[str, Any]:
    tabs = _tabs_for(user)
    if path.startswith("/launches/back-ends/"):  # A connection that only launches has its pages there.
        path = reverse("connection-list")
    entry_of = {url: entry for entry, pages in tabs.items() for _, url in pages}
    above = [url for url in entry_of if path == url or (url != "/" and path.startswith(url))]
    here = max(above, key=len, default="")
    opened = entry_of.get(here, "")
    groups = {
        group: [
            {"label": entry, "icon": icon, "url": tabs[entry][0][1], "is_open": entry == opened}
            for entry, icon in entries
            if tabs[entry]
        ]
        for group, entries in MENU.items()
    }
    return {"groups": groups, "tabs": tabs[opened] if len(tabs.get(opened, [])) > 1 else [], "here": here}
