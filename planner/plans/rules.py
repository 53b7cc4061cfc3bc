from datetime import time
from decimal import Decimal

from django.conf import settings
from django.db import models

from core.fields import ExactDecimalField
from core.models import Singleton
from core.slots import SLOT, slots_for
from core.validators import Between
from planner.scheduling.snapshot import Rules
from planner.states import Kind

VALUE = Between(0, 1_000_000)
AMOUNT = Between(0, 10**12)


class PlanningRules(Singleton):
    training_value = ExactDecimalField(
        "training",
        default=Decimal("2.00"),
        validators=[VALUE],
        help_text="The loss for each A100 hour behind.",
    )
    deadline_value = ExactDecimalField(
        "fine-tuning and batch",
        default=Decimal("2.00"),
        validators=[VALUE],
        help_text="For each A100 hour left undone. Deadlines come before any cost.",
    )
    experiment_value = ExactDecimalField(
        "experiments",
        default=Decimal("1.00"),
        validators=[VALUE],
        help_text="For each A100 hour left undone.",
    )
    wait_price = ExactDecimalField(
        "price of waiting, per job and hour",
        default=Decimal("1.00"),
        validators=[VALUE],
        help_text="What an hour's wait costs the person, for a job without a deadline.",
    )
    wait_value_percent = models.PositiveIntegerField(
        "price of waiting a day, % of the job's value",
        default=100,
        validators=[Between(0, 10_000)],
        help_text="What it costs the work. A higher price means shorter waits and more rent.",
    )
    experiments_may_rent = models.BooleanField(default=False)
    resume_minutes = models.PositiveIntegerField(
        "restart overhead, minutes",
        default=15,
        validators=[Between(0, 240)],
        help_text="Rounded up to a quarter hour.",
    )
    max_pauses = models.PositiveIntegerField(
        "maximum pauses per job", default=1, validators=[Between(0, 20)], help_text="The most in one plan."
    )
    min_run_minutes = models.PositiveIntegerField(
        "minimum run time, minutes",
        default=30,
        validators=[Between(0, 10_080)],
        help_text="A preemptible job works at least this long before it is stopped or moved.",
    )
    checkpoint_minutes = models.PositiveIntegerField(
        "minutes between checkpoints",
        default=30,
        validators=[Between(1, 10_080)],
        help_text="For jobs that do not say. Work since the last one is lost in a failure.",
    )
    daily_rent_budget = ExactDecimalField(
        null=True, blank=True, validators=[AMOUNT], help_text="For rent and copying on each day. Empty: none."
    )
    approval_above = ExactDecimalField(
        "rent approval threshold",
        null=True,
        blank=True,
        validators=[AMOUNT],
        help_text="A job that costs more waits until a planner approves. Empty: never.",
    )
    move_price = ExactDecimalField(
        "penalty for moving a job, per GPU",
        default=Decimal("3.00"),
        validators=[VALUE],
        help_text="What must be saved to move a start that is imminent. It is half that 12 hours ahead.",
    )
    overrun_percent = models.PositiveIntegerField(
        "allowance for overruns, %",
        default=0,
        validators=[Between(0, 500)],
        help_text="A job is planned to meet its deadline even if it takes this much longer, where it can.",
    )
    half_life_hours = models.PositiveIntegerField(
        "fair-share decay half-life, hours",
        default=72,
        validators=[Between(1, 720)],
        help_text="Past use counts against a team's fair share, and halves in this time.",
    )
    aging_percent = models.PositiveIntegerField(
        "daily ageing of waiting experiments, %",
        default=25,
        validators=[Between(0, 1000)],
        help_text="How much their value rises each day.",
    )
    patience_hours = models.PositiveIntegerField(
        "starvation limit, hours",
        null=True,
        blank=True,
        default=24,
        validators=[Between(1, 10_000)],
        help_text="After this wait, a job without a deadline gets the first free GPUs. Empty: never.",
    )
    saving_threshold = ExactDecimalField(
        "minimum saving for a new plan",
        default=Decimal(50),
        validators=[AMOUNT],
        help_text="When nothing has changed, jobs move only if that saves this much.",
    )
    review_first = models.BooleanField(
        "review plans before they are published",
        default=False,
        help_text="Each new plan is a draft until a planner publishes it.",
    )
    solve_seconds = models.PositiveIntegerField(
        "search time, seconds",
        default=10,
        validators=[Between(1, 600)],
        help_text="After an event a first plan comes in about two seconds, and the search goes on this long.",
    )
    digest_time = models.TimeField(
        "morning digest time", null=True, blank=True, default=time(7), help_text="Empty: no digest."
    )

    class Meta:
        verbose_name = verbose_name_plural = "planning rules"

    def value_of(self, kind: str) -> Decimal:
        if kind == Kind.INFERENCE:
            return Decimal(0)
        by_kind = {Kind.TRAINING: self.training_value, Kind.EXPERIMENT: self.experiment_value}
        return Decimal(by_kind.get(Kind(kind), self.deadline_value))

    @property
    def facts(self) -> Rules:
        return Rules(
            resume_seconds=slots_for(self.resume_minutes) * SLOT,
            max_pauses=self.max_pauses,
            move_price=float(self.move_price),
            saving_threshold=float(self.saving_threshold),
            overrun_allowance=self.overrun_percent / 100,
            wait_price=float(self.wait_price),
            wait_value_share=self.wait_value_percent / 100,
            min_run_seconds=60 * self.min_run_minutes,
            daily_rent_budget=self.daily_rent_budget,
            approval_above=self.approval_above,
            aging_per_day=self.aging_percent / 100,
            patience_hours=self.patience_hours,
            review_first=self.review_first,
            max_jobs=settings.MAX_PLAN_JOBS,
            max_pools=settings.MAX_PLAN_POOLS,
            max_slots=settings.MAX_PLAN_SLOTS,
        )
