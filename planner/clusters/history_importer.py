"""Imports sacct's history as the past runs of outside jobs, and the nodes' past outages."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice

from django.db.models import F
from django.urls import reverse

from core.imports.errors import Unreadable
from core.imports.formats import Column, Format
from core.imports.importers import Importer
from core.imports.report import MOST_LISTED, Outcome
from core.imports.sheets import Sheet
from core.imports.tables import Row, Table
from core.imports.unpacking import UnpackedFile
from core.models import Role, Team, User
from core.slots import HOUR, instant, to_datetime
from core.text import count, listing
from fleet.backends.cluster_state import claim_in
from fleet.backends.interface import installation_id_of
from fleet.backends.slurm.collect import OUTAGE
from fleet.backends.slurm.sacct import PATTERNS, sacct_sheet
from fleet.backends.slurm.states import node_fault, phase_of
from fleet.backends.slurm.values import gpus_in, hosts_in, project_in, replicas_in, seconds_in, time_limit
from fleet.models import Cluster, Outage
from fleet.models.hardware import MAX_GPUS
from planner.clusters.history import Attempt, Placer, Unplaced
from planner.clusters.history_comparison import Comparison, compare
from planner.clusters.history_outages import NodeEvent, missing_outages
from planner.clusters.history_storage import store
from planner.clusters.job_matching import CLOCK_SKEW_SECONDS, printable
from planner.clusters.models import PART
from planner.clusters.team_mapping import AccountTeams
from planner.models import LaunchRules, SchedulerJob
from planner.states import RunState, Trust

COLUMNS = (
    Column(
        "JobID",
        f"Such as 4711 or 4711_3, or “{OUTAGE}” for a time in which nodes were out of service.",
        required=True,
    ),
    Column("JobIDRaw", "An array task's own number, which its metrics carry."),
    Column("JobName"),
    Column("User"),
    Column("Account", "It decides the team."),
    Column("WCKey", "The project, unless the comment names one."),
    Column("Comment", "It may have project=NAME."),
    Column("State", "Such as COMPLETED or REQUEUED.", required=True),
    Column("Submit", holds="time"),
    Column("Start", required=True, holds="time"),
    Column("End", required=True, holds="time"),
    Column("Timelimit", "Such as 1-12:00:00."),
    Column("TimelimitRaw", "Or in minutes."),
    Column("AllocTRES", "Such as gres/gpu=8.", ("AllocGRES",), required=True),
    Column("NodeList", "Such as gpu[01-02]."),
    Column("Partition"),
    Column("Cluster", "Only for a file with several clusters' jobs."),
)
NO_TIME = ("Unknown", "None")
# Besides the final states, those in which an attempt ends while its job goes on.
INTERRUPTED = ("REQUEUED", "RESIZING", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT")
EXPORTED_STATES = {
    RunState.COMPLETED: "COMPLETED",
    RunState.FAILED: "FAILED",
    RunState.CANCELLED: "CANCELLED",
}


class HistoryImporter(Importer):
    kind, label, role = "history", "Slurm history", Role.ADMIN
    about = "A cluster's past jobs, from its script's --history or from sacct --duplicates --parsable2."
    formats = (Format("Slurm sacct", COLUMNS),)
    asks_for = ("cluster",)
    shown = ("job", "name", "user", "team", "project", "pool", "gpus", "start", "hours", "state")
    examples = (
        {"JobID": "4711", "JobName": "example", "User": "example-user", "Account": "example-team"}
        | {"State": "COMPLETED", "Submit": "2026-01-05T08:30:00", "Start": "2026-01-05T09:00:00"}
        | {"End": "2026-01-05T11:00:00", "Timelimit": "04:00:00", "AllocTRES": "gres/gpu=8"},
    )

    def begin(self) -> None:
        self.attempts: dict[tuple[str, int], Attempt] = {}
        self.cluster: Cluster | None = None
        self.comparison = Comparison()
        self.has_gpus = False
        self.events: list[NodeEvent] = []
        self.outages: list[Outage] = []

    def convert(self, part: UnpackedFile) -> Sheet | None:
        return sacct_sheet(part)

    def read(self, table: Table) -> None:
        cluster = self.cluster = self.cluster or _cluster(self.options.cluster)
        self.placer, self.installation_id = Placer(cluster), LaunchRules.load().installation_id
        if not self.placer.pools:
            raise Unreadable(f"{cluster} has not reported its nodes yet. Let its script run once first.")
        self.zone = cluster.site.zone
        is_shared = _has_several_clusters(table, cluster)
        for row in table:
            if len(row.cells) < table.width - 1 and not row.raw("AllocTRES"):
                row.error("", "It has fewer cells than the header. Is the file cut off?")
            elif is_shared and _text(row, "Cluster").casefold() != cluster.name.casefold():
                row.skip("It is another cluster's.")
            elif row.raw("JobID") == OUTAGE:
                self._read_outage(row, instant(cluster.synced_at or self.now))
            else:
                self._read(row)
        if (named := self.placer.named_hosts) and self.placer.hosts and named.isdisjoint(self.placer.hosts):
            examples = listing(sorted(named)[:3])[:200]
            raise Unreadable(f"{cluster} has none of this file's nodes, such as {examples}. Is it another's?")

    def _read(self, row: Row) -> None:
        key, state = row.text("JobID", required=True, limit=10_000), row.text("State", required=True)
        if key and not PATTERNS["jobid"].fullmatch(key):
            row.error("JobID", f"“{key[:60]}” is no id of a Slurm job.")
        if state and not PATTERNS["state"].fullmatch(state):
            row.error("State", f"“{state[:60]}” is no state of a Slurm job.")
        resources, state = row.text("AllocTRES", limit=10_000), state.partition(" ")[0].rstrip("+")
        if resources.endswith("+") or key.endswith("+"):
            row.error("AllocTRES", "sacct has cut it short. Use --parsable2.")
        if (gpus := gpus_in(resources)[0]) > MAX_GPUS:
            row.error("AllocTRES", f"It has more than {MAX_GPUS:,} GPUs.")
        has_gpus = bool(gpus or replicas_in(resources))
        self.has_gpus |= has_gpus
        if row.failed:
            return
        name = printable(_text(row, "JobName"), 200)
        if "." in key:
            row.skip("It is a step, which repeats its job's GPUs.")
        elif not (phase_of(state).is_over or state in INTERRUPTED) or row.raw("End") in NO_TIME:
            row.skip("It has not ended. The cluster's script reports it.")
        elif not has_gpus or row.raw("Start") in NO_TIME:
            row.skip("It had no GPU.")
        elif installation_id_of(name) == self.installation_id:
            row.skip("gpuplan launched it, and has its run.")
        elif times := self._times(row):
            comment, raw_id = _text(row, "Comment"), row.text("JobIDRaw", limit=20)
            try:
                places = self.placer.places(
                    row.text("NodeList", limit=100_000), resources, row.text("Partition")
                )
            except Unplaced as reason:
                row.skip(str(reason))
                return
            except Unreadable as error:
                row.error("NodeList", str(error))
                return
            attempt = Attempt(
                row.number,
                key[:300],
                *times,
                raw_id="" if raw_id == key else raw_id,
                name=name or key[:200],
                user=printable(_text(row, "User"), 150),
                account=printable(_text(row, "Account"), 100),
                project=printable(project_in(comment, _text(row, "WCKey")), 100),
                state=state,
                limit_seconds=time_limit(_limit(row)),
                claim=claim_in(comment, name),
                places=places,
                is_local_time=not str(row.raw("Start")).isdecimal(),
            )
            if self.attempts.setdefault((attempt.key, attempt.start), attempt) is not attempt:
                row.skip("It repeats an earlier row.")

    def _read_outage(self, row: Row, last_sync: int) -> None:
        """From the last sync on, the cluster's script tells."""
        names = row.text("NodeList", required=True, limit=100_000)
        reason = printable(_text(row, "Comment"), 200)
        fault, is_down = node_fault(row.text("State", required=True), reason)
        start = row.time("Start", required=True, zone=self.zone)
        end = None if row.raw("End") in NO_TIME else row.time("End", required=True, zone=self.zone)
        try:
            hosts = tuple(host for host in hosts_in(names) if host in self.placer.hosts)
        except Unreadable as error:
            row.error("NodeList", str(error))
        if row.failed or not start:
            return
        began = instant(start)
        ended = _not_before(end, began) if end else max(began, last_sync)
        if ended < began:
            row.error("End", "The outage ends before it starts.")
        elif not hosts:
            row.skip("It is an outage of nodes without known GPUs.")
        elif not fault:
            row.skip("In that state a node takes jobs.")
        elif min(ended, last_sync) <= began:
            row.skip("It took no time before the cluster's last report.")
        else:
            span = began, min(ended, last_sync)
            self.events.append(NodeEvent(row.number, names[:200], hosts, *span, fault, is_down))

    def _times(self, row: Row) -> tuple[int, int, int] | None:
        """When it was submitted, began and ended. None if the row is at fault, or took no time."""
        start, end = (row.time(key, required=True, zone=self.zone) for key in ("Start", "End"))
        submit = start if row.raw("Submit") in (None, *NO_TIME) else row.time("Submit", zone=self.zone)
        if row.failed or not (submit and start and end):
            return None
        began = _not_before(start, instant(submit))
        ended = _not_before(end, began)
        if ended < began:
            row.error("End", "The job ends before it starts.")
        elif ended > instant(self.now) + CLOCK_SKEW_SECONDS:
            row.error(
                "End", f"It is in the future, if it is in {self.zone}. Set SLURM_TIME_FORMAT=%s for sacct."
            )
        elif (ended := min(ended, instant(self.now))) <= began:
            row.skip("It took no time.")
        else:
            return min(instant(submit), began), began, ended
        return None

    def compare(self) -> None:
        if self.cluster is None:
            return
        if not (self.has_gpus or self.events or self.report.errors):
            raise Unreadable(f"No job in {self.name} has GPUs. Is gres/gpu in Slurm's AccountingStorageTRES?")
        self.comparison = found = compare(self.cluster, self.attempts.values())
        for attempt, reason in found.left_out:
            self.report.skip(reason, sheet=self.name, row=attempt.row)
        teams = AccountTeams.of(self.cluster)
        slugs = dict(Team.objects.values_list("pk", "slug"))
        changed = [change.attempt for change in found.changes]
        outcomes: dict[Outcome, list[Attempt]] = {
            "new": found.new,
            "changed": changed,
            "unchanged": found.known,
        }
        for outcome, attempts in outcomes.items():
            listed = list(islice(attempts, MOST_LISTED - len(self.report.records)))
            for each in listed:
                self.report.record(outcome, each.row, **_shown(each), team=slugs[teams.team_of(each.account)])
            self.report.counts[outcome] += len(attempts) - len(listed)
        self._summarize(self.cluster, found.new, teams)
        self._compare_outages()

    def _compare_outages(self) -> None:
        self.outages = []
        for event, outages in missing_outages(self.events, self.placer.hosts):
            self.outages += outages
            shown = {
                "job": OUTAGE,
                "name": event.names,
                "state": event.fault,
                "start": to_datetime(event.start),
            }
            hours = round((event.end - event.start) / HOUR, 2)
            self.report.record("new" if outages else "unchanged", event.row, **shown, hours=hours)
        if self.outages:
            self.report.note(f"Its nodes get {count(len(self.outages), 'past outage')}.")
        elif self.comparison.new and not self.events:
            self.report.note(
                "It lists no outages, so it is not known whether nodes were out of service on those days, "
                "and all count as in service. A file from the script's --history adds them, also later."
            )

    def _summarize(self, cluster: Cluster, new: list[Attempt], teams: AccountTeams) -> None:
        hours = sum(each.gpu_seconds for each in new) / HOUR
        self.report.summary |= {"cluster": cluster.name, "gpu_hours": round(hours, 2)}
        if not new:
            return
        first, last = min(each.start for each in new), max(each.end for each in new)
        days = [f"{to_datetime(at).astimezone(self.zone):%Y-%m-%d}" for at in (first, last)]
        users = count(len({each.user for each in new} - {""}), "user")
        self.report.note(f"{cluster} gets {hours:,.0f} GPU hours of {users}, from {days[0]} to {days[1]}.")
        if any(each.is_local_time for each in new):
            self.report.note(f"Times without an offset are taken to be in {self.zone}.")
        accounts = Counter(each.account for each in new if each.account not in ("", *teams.mapped))
        if unmapped := [name for name, _ in accounts.most_common(20)]:
            self.report.note(
                f"These accounts have no team, so their jobs go to {cluster.default_team} until they get "
                f"one: {listing(unmapped)}."
            )

    def apply(self) -> None:
        assert self.cluster
        store(self.cluster, self.comparison, self.outages, by=self.by, now=self.now)
        self.report.links[reverse("run-list")] = "See the runs"

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        rows = SchedulerJob.objects.filter(cluster__kind=Cluster.Kind.SLURM, job__is_external=True)
        rows = rows.exclude(ended_at=None).exclude(key__contains=PART).filter(job__gpu_share=None)
        names = ("state", "starts_at", "ends_at", "num_gpus", "project", "trust", "pool__selector")
        runs = rows.annotate(**{f"run_{name}": F(f"job__runs__{name}") for name in names})
        columns = ("key", "raw_id", "user", "account", "cluster__name", "job__name", "job__hours")
        for each in (
            runs.order_by("pk").values(*columns, "job__submitted_at", *runs.query.annotations).iterator()
        ):
            if each["run_trust"] != Trust.CONFIRMED or each["run_state"] == RunState.UNKNOWN:
                continue
            selector, gpus = each["run_pool__selector"], each["run_num_gpus"]
            yield {
                "JobID": each["key"],
                "JobIDRaw": each["raw_id"],
                "JobName": each["job__name"],
                "User": each["user"],
                "Account": each["account"],
                "WCKey": each["run_project"],
                "State": EXPORTED_STATES.get(each["run_state"], "REQUEUED"),
                "Submit": each["job__submitted_at"].isoformat(),
                "Start": each["run_starts_at"].isoformat(),
                "End": each["run_ends_at"].isoformat(),
                "TimelimitRaw": each["job__hours"] and round(each["job__hours"] * 60),
                "AllocTRES": f"gres/gpu:{selector}={gpus}" if selector else f"gres/gpu={gpus}",
                "Cluster": each["cluster__name"],
            }


def _cluster(name: str) -> Cluster:
    clusters = list(Cluster.objects.filter(kind=Cluster.Kind.SLURM).select_related("site", "default_team"))
    if not clusters:
        raise Unreadable("There is no Slurm cluster yet. Connect it first.")
    named = [each for each in clusters if name.casefold() in ("", each.name.casefold())]
    if len(named) != 1:
        fault = f"There is no Slurm cluster “{name}”." if name else "Say which cluster's history it is."
        raise Unreadable(f"{fault} Choose {listing([each.name for each in clusters], 'or')}.")
    return named[0]


def _has_several_clusters(table: Table, cluster: Cluster) -> bool:
    if (at := table.layout.positions.get("Cluster")) is None:
        return False
    rows = (cells for number, cells in table.sheet.rows() if number > table.layout.header_number)
    names = {str(cells[at] or "").strip().casefold() for cells in rows if len(cells) > at} - {"", "cluster"}
    if len(names) > 1 and cluster.name.casefold() not in names:
        raise Unreadable(
            f"{table.sheet.name} has the jobs of several clusters, and none is named {cluster}. "
            "Ask sacct for one cluster's."
        )
    return len(names) > 1


def _text(row: Row, key: str) -> str:
    """Free text, of any length."""
    return "" if row.raw(key) is None else row.text(key, limit=10**7)


def _limit(row: Row) -> int | None:
    if isinstance(length := row.raw("Timelimit"), timedelta):  # A spreadsheet has converted it.
        return round(length.total_seconds())
    minutes = _text(row, "TimelimitRaw")
    is_number = minutes.isdecimal() and len(minutes) < 10
    return int(minutes) * 60 if is_number else seconds_in(_text(row, "Timelimit"))


def _not_before(when: datetime, earliest: int) -> int:
    """An hour repeats when the clocks go back. A time in it is the first, unless that is too early."""
    return instant(when) if instant(when) >= earliest else instant(when.replace(fold=1))


def _shown(attempt: Attempt) -> dict[str, object]:
    return {
        "job": attempt.key,
        **{name: getattr(attempt, name) for name in ("name", "user", "project", "gpus", "state")},
        "pool": listing([place.pool_name for place in attempt.places]),
        "start": to_datetime(attempt.start),
        "hours": round((attempt.end - attempt.start) / HOUR, 2),
    }
