import django_tables2 as tables

from core.text import gap_percent
from core.web.tables import Moment, Number
from planner.models import Plan
from planner.tables import Money, MoneyTable, cell


class PlanTable(MoneyTable):
    id = cell("plan_name", verbose_name="Plan")
    made_at = Moment("Created")
    cause = tables.Column(orderable=False)
    author = tables.Column(default="gpuplan")
    jobs_moved = Number("Moved")
    jobs_late = Number("Late")
    jobs_waiting = Number("Unplaced")
    rent = Money()
    undone_value = Money("Waiting and other costs", orderable=False)
    gap = Number("Gap")

    def render_gap(self, value: float, record: Plan) -> str:
        return "No useful bound" if record.has_weak_bound else f"≤\u202f{gap_percent(value)}"
