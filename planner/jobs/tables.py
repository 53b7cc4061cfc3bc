import django_tables2 as tables

from core.web.tables import RIGHT, Moment, Number
from planner.models import Job
from planner.tables import Money, MoneyTable, cell


class JobTable(MoneyTable):
    id = tables.Column("No.", attrs=RIGHT)
    name = cell("job_name")
    team = tables.Column(order_by="team__name")
    state = cell("job_state")
    gpus = Number("GPUs")
    planned_start = Moment("Start")
    planned_finish = Moment("Finish")
    deadline = Moment()
    planned_pool = tables.Column("Pool", empty_values=(), order_by="planned_pool_id")
    planned_cost = Money("Cost")

    def render_gpus(self, record: Job) -> str:
        sizes = [record.size] if record.chosen_gpus else record.gpu_choices or [record.size]
        return "–".join(dict.fromkeys(f"{size:,}" for size in (sizes[0], sizes[-1])))

    def render_planned_pool(self, record: Job) -> str:
        return str(record.planned_pool or ("Several" if record.is_group and record.planned_start else "–"))


class JobWithOwnerTable(JobTable):
    name = cell("job_with_owner")
