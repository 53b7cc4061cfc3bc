"""A write that takes effect, for every route that has one. A new form or API write needs an entry here."""

from dataclasses import dataclass, field
from datetime import date, timedelta

from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import override_settings
from django.utils import timezone

from billing.models import Invoice, MonthMail
from fleet import models as fleet
from fleet.services.outages import rack_fail
from planner import models as planner
from planner.capacity.forms import LISTS
from tests.billing.books import at, hours, typed
from tests.company import fresh
from tests.planner.usage.measuring import ran
from tests.security.world import CLOSED

PASSWORD = "a long passphrase"


def records(world):
    """(the pages' path if it has its own, the API's name, a new record, a change to it)"""
    company, a100 = world.company, fleet.GpuType.objects.get(name="A100")
    north, cloud, pool, vision = company.north, company.cloud, company.pool, company.vision
    south = fleet.Site.objects.create(name="South", slug="south", copy_minutes=15)
    span = {"starts_at": "2026-05-01T10:00", "ends_at": "2026-05-01T12:00"}
    new, renamed, noted = {"name": "new"}, {"name": "renamed"}, {"note": "changed"}
    cluster, root = fleet.Cluster.objects.get(), fleet.StorageRoot.objects.get()
    terms = {"site": cloud, "gpu_type": a100, "num_gpus": 8, "total_price": 1, "currency": "EUR", **span}
    rental = {"provider": cloud.provider, "resource_id": "new", "started_at": "2026-03-03T02:00"}
    shared = {"pool": pool, "mode": "mps", "replicas": 2, "team": vision, "num_nodes": 1}
    return [
        ("/settings/teams/", "teams", new | {"home_site": north}, renamed),
        (
            "/settings/users/",
            "users",
            {"username": "new", "role": "planner", "new_password": PASSWORD},
            {"email": "new@example.org"},
        ),
        ("/settings/channels/", "channels", new | {"address": f"json://{CLOSED}/"}, renamed),
        ("/fleet/gpu-types/", "gpu-types", new | {"memory_gb": 8, "speed": 1}, renamed),
        ("/fleet/sites/", "sites", new, renamed),
        ("/fleet/pools/", "pools", {"site": north, "gpu_type": a100, "gpus": 64}, {"gpus": 128}),
        ("/fleet/racks/", "racks", {"pool": pool, "num_gpus": 8}, renamed),
        ("/fleet/outages/", "outages", {"kind": "maintenance", "pool": pool, **span}, noted),
        (
            "/fleet/reservations/",
            "reservations",
            {"pool": pool, "team": vision, "num_gpus": 8, **span},
            noted,
        ),
        ("/fleet/clusters/", "clusters", new | {"site": south, "default_team": vision}, renamed),
        (None, "accounts", new | {"cluster": cluster, "team": vision}, renamed),
        (None, "backends", new | {"kind": "slurm", "root": root}, renamed),
        (
            "/launches/storage-roots/",
            "storage-roots",
            {"location": str(world.folder / "new")},
            {"team": vision},
        ),
        (None, "team-mappings", new | {"backend": world.backend, "team": vision}, renamed),
        ("/prices/providers/", "providers", new, renamed),
        ("/prices/quotes/", "quotes", {"site": cloud, "gpu_type": a100, "rate": 2}, {"source": "changed"}),
        ("/prices/commitments/", "commitments", new | terms | {"kind": "reserved_instances"}, renamed),
        ("/prices/windows/", "windows", new | {"weekly": "Sun"}, renamed),
        ("/prices/aliases/", "gpu-aliases", {"alias": "new", "gpu_name": "H100"}, {"gpu_name": "A100"}),
        ("/bills/rentals/", "rentals", rental, {"num_gpus": 8}),
        ("/bills/rules/", "bill-rules", {"value": "new", "team": vision}, {"value": "changed"}),
        (
            "/prices/rates/",
            "exchange-rates",
            {"day": "2026-03-01", "currency": "GBP", "per_euro": "0.8"},
            {"per_euro": "0.9"},
        ),
        ("/bills/internal-rates/", "internal-rates", {"gpu_type": a100, "rate": 1}, {"rate": 2}),
        ("/efficiency/sharing/", "shared-nodes", shared, {"replicas": 4}),
        ("/efficiency/costs/", "idle-costs", {"gpu_type": a100, "ownership": 1}, {"ownership": 2}),
        ("/efficiency/sources/", "metric-sources", new | {"url": f"http://{CLOSED}"}, renamed),
    ]


SETTINGS = [
    ("/settings/rules/", "rules", {"max_pauses": 3}),
    ("/launches/rules/", "launch-rules", {"start_minutes": 25}),
    ("/settings/fleet-defaults/", "fleet-defaults", {"stale_days": 9}),
    ("/bills/tolerances/", "tolerances", {"grace_minutes": 9}),
    ("/reports/e-mail/", "month-mail", {"recipients": ["cfo@example.org"]}),
    ("/settings/installation/", "installation", {"time_zone": "Europe/Paris"}),
]


@dataclass
class Action:
    """One POST, as a page and as the API take it. Either may be None."""

    page: str | None
    api: str | None
    values: dict = field(default_factory=dict)
    page_values: dict | None = None  # Where they differ.
    is_form: bool = False  # The page shows a form that is sent to itself.


def file_of(name, content):
    return lambda: SimpleUploadedFile(name, content)


def on_jobs(world):
    company, job, rented = world.company, world.job.pk, world.rented.pk
    new = {"name": "new", "team": company.language, "kind": "training", "gpus": 8, "hours": 1}
    yield Action("/jobs/add/", "jobs/", new | {"gpu_type": company.h100}, is_form=True)
    yield Action(f"/jobs/{job}/edit/", None, {"name": "renamed"}, is_form=True)
    yield Action(f"/jobs/{job}/cancel/", f"jobs/{job}/cancel/")
    yield Action(f"/jobs/{job}/pin/", f"jobs/{job}/pin/", {"start": "2026-03-03T14:00"})
    yield Action(f"/jobs/{rented}/report/", f"jobs/{rented}/report/", {"event": "needs_longer", "hours": 2})
    yield Action(f"/jobs/{rented}/report/", f"jobs/{rented}/report/", {"event": "failed"})
    yield Action("/runs/review/", "runs/confirm/", {"runs": [world.run.pk]}, {"run": world.run.pk})
    yield Action(None, "runs/dismiss/", {"runs": [world.run.pk]})
    company.refresh()
    chores = company.api(world.admin).get("/api/v1/do-next/").json()["results"]
    key = next(chore["key"] for chore in chores if chore["job"] == job)
    yield Action(f"/do-next/{key}/", f"do-next/{key}/done/", {}, {"done": ""})
    yield Action(f"/do-next/{key}/", f"do-next/{key}/decline/")
    planner.Job.objects.filter(pk=job).update(declined_pauses=True)
    yield Action(f"/jobs/{job}/undo-declines/", None)
    company.rules(approval_above=1)
    dear = company.submit(gpus=256, not_before="15:00")
    company.plan()
    yield Action(f"/jobs/{dear.pk}/approve/", f"jobs/{dear.pk}/approve/", {"rent": fresh(dear).planned_cost})


def on_a_proposal(world):
    company = world.company
    for job in planner.Job.objects.filter(closed_at=None, group=None):
        company.api(world.admin).post(f"/api/v1/jobs/{job.pk}/cancel/")
    company.stop_renting()
    running = company.submit("training", 120, 10, checkpointable=True)
    company.plan()
    company.go_to("11:05")
    urgent = company.submit(gpus=32, urgent=True, deadline="14:00").pk
    company.plan()
    yield Action(
        f"/jobs/{urgent}/proposal/", f"jobs/{urgent}/proposal/", {"accept": True, "pause": [running.pk]}
    )


def on_plans(world):
    company, ids = world.company, world.ids
    log = file_of("log.csv", b"submit_time,duration,gpus\n0,90,8\n")
    yield Action("/plans/replan/", "plans/replan/")
    yield Action("/what-if/", "what-ifs/", {"demand_percent": 120}, is_form=True)
    yield Action(f"/what-if/{ids['what-if']}/delete/", None)
    yield Action("/replays/", "replays/", {"log": log}, is_form=True)
    planner.Replay.objects.update(state=planner.Replay.State.FAILED)
    yield Action(f"/replays/{ids['replays']}/", None, {"seed": 2}, is_form=True)
    yield Action(f"/replays/{ids['replays']}/delete/", None)
    rows = {f"{name}-{count}_FORMS": 0 for name in LISTS for count in ("TOTAL", "INITIAL")}
    rows |= {"purchases-TOTAL_FORMS": 1, "purchases-0-gpu_type": "H100", "purchases-0-hourly_price": 1}
    yield Action("/capacity/add/", None, rows | {"gpus": 8}, is_form=True)
    purchases = [{"gpu_type": "H100", "hourly_price": 1}]
    yield Action(None, "capacity-plans/", {"gpus": 8, "purchases": purchases})
    yield Action(f"/capacity/{ids['capacity']}/delete/", None)
    yield Action("/settings/rules/waiting/replay/", "waiting-prices/")
    company.rules(review_first=True)
    company.submit(not_before="15:00")
    company.plan()
    for verb in ("publish", "discard"):
        yield Action(*(f"{root}plans/{planner.Plan.objects.draft().pk}/{verb}/" for root in ("/", "")))
    planner.Solve.objects.create(started_at=timezone.now(), heartbeat_at=timezone.now())
    yield Action("/plans/stop/", None)


def on_the_fleet(world):
    company, ids, now = world.company, world.ids, timezone.now()
    rack, pool = ids["racks"], company.pool.pk
    yield Action(f"/fleet/racks/{rack}/fail/", f"racks/{rack}/fail/")
    first, *_, last = fleet.Node.objects.filter(rack__pool=pool)
    fleet.Node.objects.filter(pk=first.pk).update(is_placeholder=False)
    fleet.Node.objects.filter(pk=last.pk).update(duplicate_gpus=8)
    yield Action(f"/fleet/pools/{pool}/repair/", None, {"gpus": 120})
    yield Action(f"/prices/regions/{ids['regions']}/allow/", None)
    yield Action("/launches/switch/", "launches/stop/")
    yield Action(f"/launches/alarms/{ids['alarms']}/seen/", f"alarms/{ids['alarms']}/acknowledge/")
    rack_fail(fleet.Rack.objects.get(pk=rack), by=None, now=now - timedelta(hours=1))
    yield Action(f"/fleet/racks/{rack}/repair/", f"racks/{rack}/repair/")
    planner.LaunchRules.objects.update(is_stopped=True)
    yield Action(None, "launches/resume/")
    planner.Launch.objects.update(keeps_disks=True, disks_expire_at=now)
    yield Action(*(f"{root}launches/{ids['launches']}/keep-disks/" for root in ("/", "")))
    yield Action(*(f"{root}launches/{ids['launches']}/discard-disks/" for root in ("/", "")))
    fleet.Pool.objects.filter(pk=pool).update(unavailable_until=now + timedelta(hours=1))
    yield Action(f"/launches/pools/{pool}/resume/", f"pools/{pool}/resume/")
    # The cluster does not answer, and the effect is its error.
    yield Action(f"/fleet/clusters/{ids['clusters']}/sync/", None)
    fleet.Cluster.objects.update(kind="slurm")
    yield Action(f"/fleet/clusters/{ids['clusters']}/state/", f"clusters/{ids['clusters']}/token/")
    same = {"hours": 3, "gpu_type": company.h100}
    ran(company, "03:00", "09:00", pool=company.add_pool(company.north, "A100", 8), **same)
    ran(company, "05:00", "09:00", **same)
    yield Action(f"/efficiency/speeds/{ids['speeds']}/apply/", f"speed-corrections/{ids['speeds']}/apply/")


def on_connections(world):
    mapping = {"connection": f"backend-{world.backend.pk}", "team": world.company.vision, "name": "new"}
    yield Action("/launches/team-mappings/add/", None, mapping, is_form=True)
    mapping_page = f"/launches/team-mappings/{world.ids['team-mappings']}/"
    yield Action(mapping_page, None, {"name": "renamed"}, is_form=True)
    yield Action(f"{mapping_page}delete/", None)
    root = fleet.StorageRoot.objects.create(location="s3://bucket")
    unused = fleet.Backend.objects.create(name="unused", kind="runpod", root=root)
    yield Action(f"/launches/back-ends/{unused.pk}/", None, {"name": "renamed"}, is_form=True)
    yield Action(f"/launches/back-ends/{unused.pk}/delete/", None)
    until = timezone.now() + timedelta(hours=1)
    planner.Launch.objects.update(job=world.job, holds_until=until, closed_at=timezone.now())
    planner.Job.objects.filter(pk=world.job.pk).update(held_until=until)
    yield Action(*(f"{root}jobs/{world.job.pk}/lift-hold/" for root in ("/", "")))


def on_money(world):
    bill, key, top_up = world.ids["bills"], world.machine.key, world.ids["top-ups"]
    asked = {"team": world.company.language, "amount": 5, "reason": "more"}
    yield Action(f"/teams/{world.ids['teams']}/", "top-ups/", asked, is_form=True)
    defaults = f"teams/{world.ids['teams']}/job-defaults/"
    yield Action(f"/{defaults}", defaults, {"preemptible_by_default": True})
    limits = f"/teams/{world.ids['teams']}/members/{world.colleague.pk}/"
    yield Action(limits, None, {"max_gpus": 8}, is_form=True)
    yield Action(None, "member-limits/", {"team": "language", "user": "colleague", "max_gpus": 8})
    yield Action(f"/teams/top-ups/{top_up}/decide/", f"top-ups/{top_up}/approve/", {}, {"approve": ""})
    yield Action(None, f"top-ups/{top_up}/decline/")
    yield Action("/bills/add/", None, typed(), is_form=True)
    yield Action(f"/bills/{bill}/withdraw/", f"invoices/{bill}/withdraw/")
    verdict = {"status": "disputed", "comment": "dear"}
    yield Action(
        f"/bills/{bill}/decide/",
        f"invoices/{bill}/decide/",
        verdict | {"machines": [key]},
        verdict | {"key": key},
    )
    yield Action(f"/bills/{bill}/lines/{key}/", None, {"comment": "changed"}, is_form=True)
    yield Action(f"/bills/{bill}/match/", None)
    dispute = f"disputes/{world.ids['disputes']}/"
    yield Action(f"/bills/{dispute}", f"{dispute}state/", {"state": "sent"}, is_form=True)
    yield Action("/reports/chargeback/close/", "closed-months/", {"month": "2026-01"})
    MonthMail.objects.update_or_create(pk=1, defaults={"recipients": ["cfo@example.org"]})
    world.books.close(date(2025, 12, 1))
    with override_settings(SENDS_EMAIL=True):
        yield Action("/reports/month/send/", "closed-months/send/", {"month": "2025-12"})
    other = world.books.bill(hours("m", at(5), at(5, 2), description="8x L40S machine"), provider="Other")
    yield Action(f"/bills/{other.pk}/lines/{world.books.machine(other, 'm').key}/quote/", None)
    assert Invoice.objects.count() == 2


def on_files_and_accounts(world):
    upload, token = world.ids["uploads"], world.ids["tokens"]
    jobs = file_of("jobs.csv", b"name,team,kind,gpus,hours\none,language,experiment,8,1\n")
    yield Action("/files/", "uploads/", {"kind": "jobs", "file": jobs}, is_form=True)
    yield Action(f"/files/{upload}/apply/", f"uploads/{upload}/apply/")
    yield Action(
        f"/files/{upload}/",
        f"uploads/{upload}/reread/",
        {"mapping": {"gpus": "hours"}},
        {"column-gpus": "hours"},
        is_form=True,
    )
    yield Action(f"/files/{upload}/discard/", None)
    yield Action("/account/", None, {"name": "new"}, is_form=True)
    yield Action("/do-next/feed/", None)
    yield Action(f"/settings/tokens/{token}/revoke/", None)
    yield Action(f"/account/tokens/{world.admin.tokens.earliest('pk').pk}/revoke/", None)
    yield Action("/notifications/read/", None)
    change = {"old_password": PASSWORD, "new_password1": PASSWORD[::-1], "new_password2": PASSWORD[::-1]}
    yield Action("/account/password/", None, change, is_form=True)


# Each may change the world before it yields its later actions.
ACTIONS = [on_jobs, on_a_proposal, on_plans, on_the_fleet, on_connections, on_money, on_files_and_accounts]
# Deleted through the API without having been made by it.
DELETED = ["what-ifs", "replays", "capacity-plans", "uploads", "tokens", "member-limits"]

# Routes that take a POST and need no entry, with the reason.
EXEMPT = {
    "/{settings,api/v1}/channels/ID/test/": "It sends a test, and stores only the result.",
    "/jobs/{,ID/}preview/ /api/v1/jobs/{preview,read-script}/ /api/v1/schema/": "It stores nothing.",
    "/{fleet/clusters,launches/back-ends,api/v1/clusters,api/v1/backends}/ID/test/": "It tests anew.",
    "/launches/back-ends/ID/prices/ /api/v1/backends/ID/prices/": "It copies the provider's prices.",
    "/api/v1/{slurm,runner}-reports/": "It states facts, and is sent again and again.",
    "/api/v1/runner-reports/log/": "Its offsets show what has been sent before.",
    "/api/v1/bill-rules/preview/": "It stores nothing.",
    "/sign-in/{,demo/USERNAME/} /sign-out/": "It changes only the session.",
}
