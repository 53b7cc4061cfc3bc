"""One row of everything, with hostile names. The lead's team has what has a team, and its member the jobs."""

from datetime import date
from decimal import Decimal

import msgspec
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from billing.models import BillRule, Dispute, InternalRate, Invoice, MonthMail
from billing.models.invoices import stored_file
from core.imports.tables import Options
from core.models import ApiToken, ChangeRecord, Channel, Notification, Role, Team, User
from core.services.notifications import Message, notify
from core.services.tokens import token_create
from core.services.uploads import upload_create
from fleet import models as fleet
from fleet.backends.cluster_state import Request
from fleet.services.quotes import commitment_save
from fleet.services.sharing import shared_nodes_save
from planner import models as planner
from planner.advice.commands import Target, recipe_for
from planner.advice.models import StoredMove
from planner.capacity import services as capacity
from planner.capacity.question import PurchaseOption, Question
from planner.dispatch.alarms import alarm_raise
from planner.scheduling.cluster_queue.moves import Move, MoveKind
from planner.scheduling.cluster_queue.state import JobTraits, QueuedJob
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replays import replay_ask
from planner.simulation.what_ifs import answer_next, what_if_ask
from planner.teams.services import top_up_ask
from tests.billing.books import Books, at, charge, hours
from tests.company import fresh, local

HOSTILE = """=<a href=//x.t>"&amp;'%{x}$(id)</script><x-evil>"""
SECRET = "hush-hush"
SECRET_NAME = f"{HOSTILE}{SECRET}"
PROGRAM = "only-for-the-team"  # In a command and an environment.
CLOSED = "127.0.0.1:9"


class World:
    """`ids` has a real id for each part of a path that an id follows."""

    def __init__(self, company, take, folder):
        self.company, self.folder, self.ids = company, folder, {}
        self.lead, self.planner, self.admin = company.lead, company.planner, company.admin
        self.outsider = User.objects.create_user("outsider")
        self.outsider.teams.add(company.vision)
        self.member, self.colleague = company.person("member"), company.person("colleague")
        self.viewer = company.person("viewer", Role.VIEWER)
        self.books = Books(company, take)
        self._add_bills(self.books)
        self._add_jobs()
        self._add_fleet()
        self._add_the_rest()

    def _name(self, row, *parts):
        self.ids |= dict.fromkeys(parts, row.pk)
        return row

    def _add_bills(self, books):
        company = self.company
        whose = {"submitted_by": self.member, "project": SECRET_NAME}
        self._name(books.run(at(3), at(3, 31), name=SECRET_NAME, fields=whose), "run-bills", "runs")
        lines = [*hours(HOSTILE, at(3), at(3, 31), "37"), charge(HOSTILE, 3, service=HOSTILE)]
        invoice = self._name(books.bill(lines), "bills", "invoices")
        books.decide(invoice, HOSTILE, status="disputed", comment=HOSTILE, amount=Decimal(1))
        self._name(Dispute.objects.get(), "disputes")
        books.decide(invoice, HOSTILE, status="accepted", comment=HOSTILE)
        self.machine, self.source = books.machine(invoice, HOSTILE), invoice.batches.get().source
        assert stored_file(self.source.digest).exists()
        Invoice.objects.update(pdf_name=HOSTILE, pdf_digest=self.source.digest, number=HOSTILE)
        rental = planner.Rental(
            provider=company.cloud.provider, resource_id=HOSTILE, started_at=local("01:00")
        )
        rule = BillRule(value=HOSTILE, team=company.vision)
        rate = InternalRate(gpu_type=company.h100, rate=1)
        for row, parts in (
            (rental, ["rentals"]),
            (rule, ["rules", "bill-rules"]),
            (rate, ["internal-rates"]),
        ):
            row.save()
            self._name(row, *parts)

    def _add_jobs(self):
        company = self.company
        for row in (company.north, company.cloud.provider, company.language):
            type(row).objects.filter(pk=row.pk).update(name=HOSTILE)
        fleet.Site.objects.filter(pk=company.cloud.pk).update(name=f"{HOSTILE} 2", location="eu-1")
        fleet.Rack.objects.filter(pk=fleet.Rack.objects.first().pk).update(name=HOSTILE[:30])
        Team.objects.filter(pk=company.language.pk).update(monthly_rent_budget=Decimal(987_654))
        ours = {"name": SECRET_NAME, "project": SECRET_NAME, "by": self.member}
        program = {"command": ["echo", SECRET_NAME, PROGRAM], "environment": {"WORD": PROGRAM}}
        self.rented = company.submit(gpus=232, hours=3, deadline="12:45", **ours)
        self.job = company.submit(gpus=8, not_before="12:00", image="image", **program, **ours)
        self.service = company.submit("inference", 8, None, **ours)
        self.outsiders_job = company.submit("training", 16, team=company.vision, name=HOSTILE)
        self._name(self.job, "jobs", "use")
        company.plan()
        company.submit("experiment", 1, name=SECRET_NAME)
        self._name(company.plan(), "plans")
        company.go_to("10:00")
        self._name(
            what_if_ask(planner.WhatIf(lost_site=fresh(company.north)), by=self.planner),
            "what-if",
            "what-ifs",
        )
        answer_next(timezone.now, iterations=50)

    def _add_fleet(self):
        company, name = self.company, self._name
        span = {"starts_at": local("2026-04-01 10:00"), "ends_at": local("2026-04-01 12:00")}
        window, team = {"pool": company.pool, "note": HOSTILE, **span}, company.language
        (
            name(company.north, "sites"),
            name(company.cloud, "regions"),
            name(company.cloud.provider, "providers"),
        )
        name(company.pool, "pools"), name(company.on_demand, "quotes"), name(team, "teams")
        name(company.h100, "gpu-types", "speeds", "speed-corrections")
        name(fleet.Rack.objects.first(), "racks")
        name(fleet.Outage.objects.create(**window), "outages")
        name(fleet.Reservation.objects.create(team=team, num_gpus=8, **window), "reservations")
        cluster = fleet.Cluster.objects.create(
            name=HOSTILE,
            kind="kubernetes",
            site=company.north,
            default_team=team,
            address=f"https://{CLOSED}",
            token="token",
            warnings=[HOSTILE],
        )
        name(cluster, "clusters")
        queued = QueuedJob(SECRET_NAME, JobTraits(SECRET_NAME, "", HOSTILE, 8, None), 0, Request(), 0)
        move = Move(MoveKind.RENT, company.pool.pk, 8, (), 2 * 10**9, 60, 1, None, 60, Decimal(1), Decimal(1))
        recipe = recipe_for(queued, move, cluster, Target(company.pool, HOSTILE, HOSTILE))
        moves = msgspec.to_builtins([StoredMove(move, HOSTILE, recipe)])
        said = {
            "key": SECRET_NAME,
            "reason": HOSTILE,
            "as_of": timezone.now(),
            "jobs_ahead": 0,
            "moves": moves,
        }
        name(planner.Advice.objects.create(job=self.job, cluster=cluster, **said), "advice")
        name(fleet.Account.objects.create(cluster=cluster, name=HOSTILE, team=team), "accounts")
        root = name(fleet.StorageRoot.objects.create(location=str(self.folder / "<x-evil>")), "storage-roots")
        self.backend = fleet.Backend.objects.create(name=HOSTILE, root=root, volume="v", error=HOSTILE)
        name(self.backend, "backends", "back-ends")
        name(fleet.Tenancy.objects.create(backend=self.backend, team=team, name="words"), "team-mappings")
        name(fleet.Window.objects.create(name=HOSTILE, weekly="Sat"), "windows")
        name(fleet.GpuAlias.objects.create(alias=HOSTILE, gpu_name="H100"), "aliases", "gpu-aliases")
        rate = fleet.ExchangeRate.objects.create(
            day=date(2026, 3, 2), currency="USD", per_euro=Decimal("1.1")
        )
        name(rate, "rates", "exchange-rates")
        terms = {"site": company.cloud, "gpu_type": company.h100, "num_gpus": 8, "total_price": 1, **span}
        name(commitment_save(fleet.Commitment(name=HOSTILE, **terms), by=None), "commitments")
        shared = fleet.SharedNodes(pool=company.pool, mode="time_slicing", replicas=2, across_teams=True)
        name(shared_nodes_save(shared, by=None, num_nodes=1), "sharing", "shared-nodes")

    def _add_the_rest(self):
        company, name, now = self.company, self._name, timezone.now()
        planner.LaunchRules.load()
        MonthMail.load()
        self.run = self.rented.runs.get()
        launch = planner.Launch(run_id=self.ids["runs"], backend=self.backend, key="gp-k", created_at=now)
        launch.job, launch.detail, launch.closed_at, launch.has_disks = launch.run.job, HOSTILE, now, True
        launch.save()
        name(launch, "launches")
        alarm_raise("x", HOSTILE, "/", now=now)
        name(planner.Alarm.objects.latest("pk"), "alarms")
        top_up = planner.TopUp(team=fresh(company.language), amount=Decimal(54_321), reason=SECRET_NAME)
        name(top_up_ask(top_up, by=self.lead), "top-ups")
        limit = planner.MemberLimit.objects.create(team=company.language, user=self.member, max_gpus=4096)
        name(limit, "member-limits")
        measured = {"plan_id": self.ids["plans"], "measured_at": now, "amount": 1, "more_late": 0}
        name(planner.FairnessCost.objects.create(**measured), "fairness-costs")
        name(planner.IdleCost.objects.create(gpu_type=company.h100, ownership=1), "costs", "idle-costs")
        source = planner.MetricSource.objects.create(
            name=HOSTILE, slug="m", url=f"http://{CLOSED}", error=HOSTILE
        )
        name(source, "sources", "metric-sources")
        log = SimpleUploadedFile("<x-evil>.csv", b"submit_time,duration,gpus\n0,60,8\n")
        name(replay_ask(log, ReplayConfig(), by=self.planner, now=now), "replays")
        name(capacity_plan(log, self.planner), "capacity", "capacity-plans")
        name(Channel.objects.create(name=HOSTILE, address=f"json://{CLOSED}/"), "channels")
        cell = SECRET_NAME.replace('"', "")
        rows = f"name,team,kind,gpus,hours,{cell}\n{cell},language,training,1,1,\n"
        upload = upload_create(
            "jobs", SimpleUploadedFile(f"{SECRET}.csv", rows.encode()), Options(), by=self.lead, now=now
        )
        self.upload = name(upload, "files", "uploads")
        notify([Message(SECRET_NAME, "/", SECRET_NAME, company.language.pk)], now=now)
        name(Notification.objects.filter(user=self.lead).first(), "notifications")
        self.feed = token_create(self.outsider, name=HOSTILE, scope=ApiToken.Scope.CALENDAR)
        token_create(self.lead, name=SECRET_NAME)
        name(self.lead.tokens.get(), "tokens"), name(self.lead, "users")
        name(ChangeRecord.objects.first(), "changes")


def capacity_plan(log, by):
    purchase = PurchaseOption(gpu_type="H100", site=HOSTILE, hourly_price=0.001)
    question = Question(name=HOSTILE, months=1, gpus=0, purchases=(purchase,))
    asked = capacity.capacity_plan_ask(question, log, by=by, now=timezone.now())
    capacity.answer_next(timezone.now)
    return asked
