"""A replay's settings. Each assumption has its label and range, for the form, the command and the API."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from planner.models import PlanningRules
from planner.simulation.fixed_costs import ASSUMED_OWN_PRICE

MAX_DAYS = 366
# The assumptions that take the place of planning rules, with those rules.
RULES_REPLACED = {
    "value": ("training_value", "deadline_value"),
    **{
        name: (name,)
        for name in ("experiment_value", "wait_price", "wait_value_percent", "overrun_percent", "move_price")
    },
}


def _assumed(default: float | None, label: str, low: float, high: float, about: str = "") -> Any:
    return field(
        default=default, metadata={"label": label, "min_value": low, "max_value": high, "help_text": about}
    )


def _rule(label: str, high: float, about: str = "") -> Any:
    return _assumed(None, label, 0, high, f"{about} By default, the planning rule.".strip())


@dataclass(frozen=True)
class Assumptions:
    """What a job log does not say. The default kinds and prices are those of the reference day."""

    seed: int = _assumed(1, "Seed", 0, 10**9, "For kinds, teams and estimates.")
    teams: int = _assumed(4, "Teams", 1, 100, "For a log that names none.")
    training: float = _assumed(45, "Training, % of jobs", 0, 100)
    finetune: float = _assumed(5, "Fine-tuning, %", 0, 100)
    batch: float = _assumed(30, "Batch inference, %", 0, 100, "The rest are experiments.")
    checkpoints: float = _assumed(
        100, "With checkpoints, %", 0, 100, "Of training and batch. The others have none."
    )
    deadline_factor: float = _assumed(2, "Deadline, times the estimate", 1, 100, "For fine-tuning and batch.")
    deadline_hours: float = _assumed(4, "Deadline, plus hours", 0, 1000)
    estimate_error: float = _assumed(
        30, "Error of estimates, %", 0, 200, "Log-normal. For jobs without a time limit."
    )
    on_demand_price: float = _assumed(3, "On demand, per GPU hour", 0.01, 10**6, "For a stand-in fleet.")
    spot_price: float = _assumed(
        1.2, "Spot, per GPU hour", 0, 10**6, "For a stand-in fleet. 0: there is none."
    )
    spot_surcharge: float = _assumed(15, "Spot surcharge, %", 0, 1000, "For a stand-in fleet.")
    load: float = _assumed(
        117, "Load, %", 1, 1000, "Sizes the fleet when there is none, and no number of GPUs."
    )
    fleet_price: float = _assumed(
        float(ASSUMED_OWN_PRICE), "A GPU that you own, per hour", 0, 10**6, "For types without an idle cost."
    )
    own_price: float = _assumed(
        float(ASSUMED_OWN_PRICE), "A bought GPU, per hour", 0, 10**6, "Written off, with power and space."
    )
    committed_price: float = _assumed(1.8, "A committed GPU, per hour", 0, 10**6, "Used or not.")
    value: float | None = _rule("Value of work", 10**6, "For each A100 hour.")
    experiment_value: float | None = _rule("The same for experiments", 10**6)
    wait_price: float | None = _rule("Price of waiting, per job and hour", 10**6)
    wait_value_percent: float | None = _rule("Price of waiting a day, % of value", 10_000)
    overrun_percent: float | None = _rule("Allowance for overruns, %", 500)
    move_price: float | None = _rule("Price of moving a job", 10**6)
    preemptible: bool = field(
        default=False,
        metadata={"label": "Jobs with checkpoints are preemptible", "help_text": "Only gpuplan preempts."},
    )

    def applied_to(self, rules: PlanningRules) -> PlanningRules:
        """A copy of the rules, not to be saved, with the values that are given here."""
        rules = copy(rules)
        for name, replaced in RULES_REPLACED.items():
            for rule in replaced if getattr(self, name) is not None else ():
                setattr(rules, rule, getattr(self, name))
        return rules

    def as_played(self, rules: PlanningRules) -> Self:
        """With the values of the rules that were played."""
        values: dict[str, Any] = {
            name: float(getattr(rules, each[0])) for name, each in RULES_REPLACED.items()
        }
        return replace(self, **values)


@dataclass(frozen=True)
class ReplayConfig:
    """Without `gpus`, the installation's fleet is used. `buy` and `commit` each add a fleet to compare."""

    gpus: int | None = None
    gpu_type: str = "H100"
    from_day: int = 0
    days: int = 7
    buy: int | None = None
    commit: int | None = None
    assumptions: Assumptions = Assumptions()
    # Empty: as the largest own pool, and for `commit` at any provider. An unknown site is a new one.
    buy_type: str = ""
    buy_site: str = ""
    commit_type: str = ""
    commit_site: str = ""
    date_order: str = ""  # of the log, where it leaves that open
    decimal_mark: str = ""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "assumptions": Assumptions(**stored["assumptions"])})
