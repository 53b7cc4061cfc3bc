from functools import cached_property

import django_tables2 as tables
from django.template.loader import render_to_string

from core.web.tables import RIGHT, Cell, Moment, Number
from planner.models import Run
from planner.runs.formatting import node_names, places_in_words
from planner.scheduling.snapshot import size_in_words
from planner.tables import Money, MoneyTable, cell


class RunTable(MoneyTable):
    pick = cell("run_pick", verbose_name="", orderable=False)
    job_id = tables.Column("No.", attrs=RIGHT)
    job = tables.Column(order_by="job__name")
    pool = tables.Column(order_by="pool_id")
    num_gpus = Number("GPUs")
    placed = tables.Column("Nodes", orderable=False, empty_values=())
    starts_at = Moment("Start")
    ends_at = Moment("End")
    state = tables.Column()
    trust = cell("trust", verbose_name="Confirmation", order_by=("trust", "starts_at"))
    cost = Money()

    @cached_property
    def node_names(self) -> dict[int, str]:
        return node_names((row.record.nodes or row.record.placed)[:1] for row in self.paginated_rows)

    def render_pick(self, record: Run, column: Cell) -> str:
        return column.render(record) if self.request.user.may_change(record.team_id, record.owner_id) else ""

    def render_job(self, record: Run) -> str:
        """The job may have moved to a team that the reader does not see."""
        context = {"record": record, "sees_job": self.request.user.sees_team(record.job.team_id)}
        return render_to_string("planner/cells/run_job.html", context)

    def render_placed(self, record: Run) -> str:
        return places_in_words(record.nodes or record.placed, self.node_names, most=1) or "–"

    def render_num_gpus(self, record: Run) -> str:
        return size_in_words(record) if record.slice else f"{record.num_gpus:,}"
