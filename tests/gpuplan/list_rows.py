"""One more row for every list. Each has related rows of its own, so that a query for each row would show."""

from datetime import date, timedelta
from decimal import Decimal

from django.utils import timezone

from billing import models as billing
from core import models as core
from core.services import audit
from core.services.tokens import token_create
from fleet import models as fleet
from fleet.services.quotes import commitment_save, quote_save
from planner import models as planner
from planner.dispatch.alarms import alarm_raise


def add(model, **fields):
    return model.objects.create(**fields)


def add_rows(company, number):
    name, now, month = f"row{number}", timezone.now(), date(2025, number, 1)
    later = {"starts_at": now + timedelta(days=30), "ends_at": now + timedelta(days=31)}
    named = {"name": name, "slug": name}

    gpu_type = add(fleet.GpuType, name=name, speed=1, memory_gb=80, platform="cuda")
    site, provider = audit.save(fleet.Site(name=name), by=company.admin), add(fleet.Provider, **named)
    region = audit.save(fleet.Site(name=f"{name} cloud", provider=provider), by=None)
    pool, team = company.add_pool(site, name, 16), add(core.Team, home_site=site, **named)
    quote_save(fleet.Quote(site=region, gpu_type=gpu_type, rate=Decimal(9)), by=None)
    terms = {"site": region, "gpu_type": gpu_type, "num_gpus": 8, "total_price": 1}
    commitment_save(fleet.Commitment(name=name, **terms, **later), by=None)
    add(fleet.GpuAlias, alias=name, gpu_name=name)
    add(fleet.ExchangeRate, currency="USD", day=month, per_euro=1)
    add(fleet.Window, name=name, weekly="Sat")
    add(fleet.Outage, pool=pool, rack=pool.racks.first(), **later)
    add(fleet.Reservation, pool=pool, team=team, num_gpus=8, **later)
    add(fleet.SharedNodes, pool=pool, team=team)
    cluster = add(fleet.Cluster, name=name, site=site, default_team=team)
    add(fleet.Account, cluster=cluster, name=name, team=team)
    backend = add(fleet.Backend, name=name, root=add(fleet.StorageRoot, location=f"/{name}", team=team))
    add(fleet.Tenancy, backend=backend, team=team, name=name)

    user = core.User.objects.create_user(name)
    user.teams.add(team)
    token_create(user, name=name)
    add(core.Channel, name=name, address="json://127.0.0.1:9/", team=team)
    add(core.Notification, user=company.admin, title=name, path="/", created_at=now)
    add(core.Upload, kind="jobs", name=name, size=1, user=user, uploaded_at=now)

    job = company.submit(
        gpus=8,
        hours=9,
        name=name,
        project=name,
        by=user,
        team=team,
        gpu_type=gpu_type,
        sites=[site],
        deadline="23:00",
    )
    waits = company.submit(gpus=8, name=name, not_before="13:00")
    plan = company.plan()
    company.go_to(f"10:{15 * number:02}")
    run = job.runs.get()
    add(planner.Launch, run=run, job=job, backend=backend, key=name, created_at=now, closed_at=now)
    add(planner.Advice, job=waits, cluster=cluster, pool=pool, key=name, as_of=now, jobs_ahead=0)
    add(planner.Rental, provider=provider, resource_id=name, gpu_type=gpu_type, team=team, started_at=now)
    add(planner.TopUp, team=team, amount=1, month=date(2026, 3, 1), asked_by=user)
    add(planner.MemberLimit, team=team, user=user, max_gpus=64)
    add(planner.FairnessCost, plan=plan, measured_at=now, amount=1, more_late=0)
    add(planner.MetricSource, url="http://127.0.0.1:9", site=site, **named)
    add(planner.IdleCost, gpu_type=gpu_type, ownership=1)
    add(planner.WhatIf, asked_at=now, asked_by=user, lost_site=site)
    add(planner.Replay, question={"days": 1, "from_day": 0, "gpus": 8}, asked_at=now, asked_by=user)
    add(planner.Replay, kind="waiting_prices", question={}, asked_at=now, asked_by=user)
    add(planner.CapacityPlan, question={"months": 1}, asked_at=now, asked_by=user)
    alarm_raise(name, name, "/", now=now)

    add(billing.InternalRate, gpu_type=gpu_type, rate=1)
    add(billing.BillRule, provider=provider, team=team, field="account", value=name, effect="include")
    add(billing.ClosedMonth, month=month, starts_at=now, ends_at=now, closed_at=now, internal_rates={})
    bill = {"total": 1, "num_lines": 1, "is_whole_in_scope": True, "imported_at": now, "currency": "EUR"}
    invoice = add(
        billing.Invoice, provider=provider, month=month, series=name, state="current", **bill, **later
    )
    claim = {"amount": 1, "billed": 1, "currency": "EUR", "opened_at": now}
    add(billing.Dispute, provider=provider, month=month, invoice=invoice, label=name, **claim)
