"""Invented demand whose best answers can be worked out by hand. Rent is 3.00, and a month has 730 hours."""

from django.utils import timezone

from core.slots import DAY, HOUR
from planner.capacity.company import Company
from planner.capacity.forecast import forecast_of
from planner.capacity.history import logged_demand
from planner.capacity.optimizer import best_steps
from planner.capacity.question import Question
from planner.simulation.replay.logs import Log, LoggedJob


def flat(gpus=64, days=1, team=""):
    return [LoggedJob(day * DAY, DAY, 8, team=team) for day in range(days) for _ in range(gpus // 8)]


def daily_peak(days=1):
    """32 GPUs all day, and 64 more for a quarter of it."""
    return flat(32, days) + [
        LoggedJob(day * DAY + 10 * HOUR, 6 * HOUR, 8) for day in range(days) for _ in range(8)
    ]


def log_of(jobs):
    return Log(sorted(jobs, key=lambda job: job.submit), [])


def text_of(jobs):
    return "submit,duration,gpus\n" + "".join(f"{job.submit},{job.seconds},{job.gpus}\n" for job in jobs)


def buy(hourly_price=1.5, **more):
    return {"purchases": [{"gpu_type": "H100", "hourly_price": hourly_price} | more]}


def commit(hourly_price=2, **more):
    return {"commitments": [{"gpu_type": "H100", "hourly_price": hourly_price} | more]}


def question(**fields):
    return Question.from_json({"gpus": 0, "spot_price": 0} | fields)


def forecast(jobs, **fields):
    asked = question(**fields)
    company = Company(asked, timezone.now())
    return forecast_of(asked, logged_demand(log_of(jobs)), company.market, company.options)


def steps(jobs, **fields):
    """The model's plan, as (month from 0, action, GPUs)."""
    made = forecast(jobs, **fields)
    chosen = ((step, made.options[step.option]) for step in best_steps(made))
    return [(step.month, option.action, abs(step.units * option.unit_gpus)) for step, option in chosen]
