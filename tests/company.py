"""A small invented company, driven through the real services against a clock that tests move."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from django.test import Client
from django.utils import timezone
from rest_framework.test import APIClient

from core.models import Installation, Notification, Role, Team, User
from core.services import audit
from core.services.tokens import token_create
from fleet.models import GpuType, Pool, Provider, Quote, Site
from fleet.services.hardware import pool_save
from fleet.services.quotes import quote_save
from planner.dashboard.refresh import refresh
from planner.jobs.explanations import explain_job
from planner.jobs.services import job_save
from planner.models import Job, Plan, PlanningRules, ReplanRequest, Solve
from planner.plans.replanning import replan_if_due
from planner.runs.fast_path import start_ready_jobs
from planner.runs.services import job_report
from planner.runs.tick import follow_clock

ZONE = ZoneInfo("Europe/Berlin")
ITERATIONS = 200


def local(text):
    """`2026-03-03 14:00`, or `14:00` on that day."""
    return (
        datetime.fromisoformat(text if "-" in text else f"2026-03-03 {text}")
        .replace(tzinfo=ZONE)
        .astimezone(UTC)
    )


class Company:
    """North has 128 H100 in two racks. The cloud rents H100 at 3.00 on demand and 1.20 as spot."""

    def __init__(self, clock):
        self.clock = clock
        Installation.objects.create(pk=1, time_zone=ZONE.key)
        self.h100 = GpuType.objects.get(name="H100")
        self.north = audit.save(Site(name="North", copy_minutes=15), by=None)
        self.cloud = audit.save(
            Site(name="Cloud", provider=audit.save(Provider(name="Cloudco"), by=None), copy_minutes=30),
            by=None,
        )
        self.pool = self.add_pool(self.north, "H100", 128)
        self.on_demand, self.spot = self.quote("3.00"), self.quote("1.20", purchase="spot")
        self.language, self.vision = (
            audit.save(Team(name=name, home_site=self.north), by=None) for name in ("Language", "Vision")
        )
        self.lead, self.planner, self.admin = (
            User.objects.create_user(role, role=role) for role in (Role.LEAD, Role.PLANNER, Role.ADMIN)
        )
        self.lead.teams.add(self.language)
        ReplanRequest.objects.all().delete()
        follow_clock(now=timezone.now())

    def add_pool(self, site, gpu_type, gpus):
        pool = Pool(site=site, gpu_type=GpuType.objects.get(name=gpu_type))
        return pool_save(pool, gpus=gpus, by=None, now=timezone.now() - timedelta(days=1))

    def person(self, name, role=Role.MEMBER):
        """Someone of the team Language. A viewer is in no team."""
        user = User.objects.create_user(name, role=role)
        user.teams.set([] if role == Role.VIEWER else [self.language])
        return user

    def quote(self, price, **fields):
        fields = {"valid_from": timezone.now() - timedelta(days=1), **fields}
        return quote_save(Quote(site=self.cloud, gpu_type=self.h100, rate=Decimal(price), **fields), by=None)

    def stop_renting(self):
        for team in (self.language, self.vision):
            team.may_rent = False
            team.save()

    def rules(self, **values):
        rules = PlanningRules.load()
        vars(rules).update(values)
        audit.save(rules, by=self.planner)

    def submit(self, kind="finetune", gpus=64, hours=2, *, sites=(), data_sites=(), by=None, **fields):
        """Times are given as for `local`. Fine-tuning and batch are due at 20:00 unless told."""
        fields = {"name": kind, "team": self.language, "gpu_type": self.h100, **fields}
        if kind in ("finetune", "batch"):
            fields.setdefault("deadline", "20:00")
        fields |= {
            name: local(fields[name])
            for name in ("deadline", "not_before")
            if isinstance(fields.get(name), str)
        }
        return job_save(
            Job(kind=kind, gpus=gpus, hours=hours, **fields),
            by=by or self.planner,
            related={"sites": sites, "data_sites": data_sites},
        )

    def report(self, job, event, **details):
        job_report(job, event, by=self.planner, now=timezone.now(), **details)

    def plan(self):
        """Answer all requests, and return the current plan. Unlike `work`, it leaves out the fast path."""
        while ReplanRequest.objects.exists():
            self.clock.shift(timedelta(seconds=5))
            assert replan_if_due(timezone.now, iterations=ITERATIONS)
            assert not Solve.objects.first().error
        self.refresh()
        return Plan.objects.current()

    def work(self):
        """As the workers do: the fast path, and again after each plan that is asked for."""
        start_ready_jobs(now=timezone.now())
        while request := ReplanRequest.objects.order_by("due_at").first():
            self.clock.move_to(max(timezone.now(), request.due_at))
            assert replan_if_due(timezone.now, iterations=ITERATIONS)
            assert not Solve.objects.first().error
            start_ready_jobs(now=timezone.now())
        self.refresh()

    def go_to(self, text):
        self.clock.move_to(local(text))
        follow_clock(now=timezone.now())
        self.refresh()

    def refresh(self):
        """The worker stores what pages show."""
        refresh(now=timezone.now())

    def why(self, job):
        return explain_job(fresh(job), timezone.now())

    def news(self, user=None):
        return list(
            Notification.objects.filter(user=user or self.lead).order_by("pk").values_list("title", flat=True)
        )

    def browser(self, user):
        client = Client()
        client.force_login(user, "django.contrib.auth.backends.ModelBackend")
        return client

    def api(self, user):
        return APIClient(headers={"Authorization": f"Bearer {token_create(user, name='test')}"})


def fresh(row):
    return type(row).objects.get(pk=row.pk)


def runs(job):
    return list(job.runs.order_by("starts_at", "pk"))
