from django import forms

from core.web.forms import MomentField, RecordForm, SelectInput
from fleet.selectors import active_pools
from planner.models import Job, PlanningRules
from planner.plans.overrides import MOST_RENT


class PinForm(forms.Form):
    pool = forms.ModelChoiceField(active_pools(), required=False, empty_label="Any pool", widget=SelectInput)
    start = MomentField(required=False)
    prefix = "pin"


class PlanningRulesForm(RecordForm[PlanningRules]):
    headings = {
        "training_value": "Value of an A100 hour of work",
        "wait_price": "Waiting",
        "daily_rent_budget": "Renting",
        "resume_minutes": "Checkpoints",
        "half_life_hours": "Fairness",
        "move_price": "Replanning",
    }

    class Meta(RecordForm.Meta):
        model = PlanningRules
        fields = [
            *("training_value", "deadline_value", "experiment_value"),
            *("wait_price", "wait_value_percent"),
            *("daily_rent_budget", "approval_above", "experiments_may_rent"),
            *("resume_minutes", "max_pauses", "min_run_minutes", "checkpoint_minutes"),
            *("half_life_hours", "aging_percent", "patience_hours"),
            *("move_price", "overrun_percent", "saving_threshold", "solve_seconds"),
            *("digest_time", "review_first"),
        ]


class ApprovalForm(forms.Form):
    rent = forms.DecimalField(min_value=0, max_value=MOST_RENT)


class ProposalForm(forms.Form):
    pause = forms.ModelMultipleChoiceField(Job.objects.all(), required=False)
