"""Reading the collector's reports and sacct's files. All data is invented."""

import pytest

from core.imports.unpacking import UnpackedFile
from fleet.backends.cluster_state import Cap, Slices
from fleet.backends.errors import BackendError
from fleet.backends.slurm.collect import ALL_SACCT, ALL_SINFO, ALL_SQUEUE, packed
from fleet.backends.slurm.constraints import satisfies
from fleet.backends.slurm.parse import view_from
from fleet.backends.slurm.sacct import sacct_sheet

NOW = 1_772_500_000


def node(name, gres="gpu:h100:8", **fields):
    usual = {"NodeList": name, "Gres": gres, "Partition": "gpu*", "StateLong": "idle", "Reason": "none"}
    return dict.fromkeys(ALL_SINFO.split(), "") | usual | {"Available": "up", "PriorityTier": "1"} | fields


def job(key="1", tres="gres/gpu=8", **fields):
    names = [*ALL_SQUEUE.split(), "Allocation", "ExcNodes", "NodeRange"]
    usual = {"JobArrayID": key, "State": "PENDING", "tres-alloc": tres, "NumNodes": "1", "PriorityLong": "5"}
    return dict.fromkeys(names, "") | usual | {name.replace("_", "-"): cell for name, cell in fields.items()}


def running(key, nodes, tres, **fields):
    return job(key, tres, State="RUNNING", NodeList=nodes, StartTime=str(NOW), **fields)


def view(jobs=(), nodes=(), attempts=()):
    return view_from(packed(list(jobs)), packed(list(attempts)), packed(list(nodes) or [node("n1")]))


@pytest.mark.parametrize(
    ("phase", "reasons"),
    [
        ("pending", "Priority,InvalidAccount,QOSMaxGRESPerUser,AssocGrpGRESRunMinutes,ReqNodeNotAvail"),
        ("held", "launch failed requeued held,user env retrieval failed requeued held,JobHoldMaxRequeue"),
        ("held", "JobHeldAdmin,Dependency,PartitionDown,QOSMaxGRESPerJob,AssocGrpGRESMinutes,Licenses"),
        ("held", "PartitionNodeLimit,PartitionTimeLimit,ReservationDeleted,InvalidQOS"),
    ],
)
def test_only_what_free_gpus_would_start_is_demand(phase, reasons):
    jobs = view(job(reason, Reason=reason) for reason in reasons.split(",")).jobs
    assert {each.key: each.phase for each in jobs} == dict.fromkeys(reasons.split(","), phase)


def test_states_and_holds_that_no_reason_tells():
    jobs = [
        job("1", State="EXPEDITING"),
        job("2", Reason="any words", PriorityLong="0"),
        job("3", Reason="PartitionNodeLimit", NumNodes="2"),
        job("4", Reason="PartitionNodeLimit", NumNodes="3"),
    ]
    found = view(jobs, [node("n1"), node("n2", StateLong="drained")]).jobs
    assert [each.phase for each in found] == ["pending", "held", "pending", "held"]


def test_node_states_and_flags():
    fine = "idle mixed- allocated+ idle~ mixed# idle% idle! planned completing powered_down powering_down"
    resting, down = (
        "mixed$ allocated@ mixed^ maint reserved reboot^ draining blocked",
        "idle* down~ fail inval",
    )
    nodes = [node(state, StateLong=state) for state in f"{fine} {resting} {down}".split()]
    found = {each.name: each for each in view(nodes=[*nodes, node("closed", Available="down")]).nodes}
    assert [name for name in found if not found[name].fault] == fine.split()
    assert [name for name in found if found[name].is_down] == down.split()
    assert (found["mixed$"].fault, found["closed"].fault) == ("maintenance", "its partitions are down")


def test_a_waiting_jobs_request():
    nodes = [
        node("h1", Features="ib,big"),
        node("h1", Features="ib,big", Partition="fast", PriorityTier="3"),
        node("h2", Features="eth"),
        node("a1", "gpu:a100:8", Features="ib"),
        node("x1", Partition="other"),
    ]
    typed = {"Partition": "gpu", "tres_per_node": "gres/gpu:h100:4", "NumNodes": "2"}
    jobs = [
        job("1", **typed, Reason="QOSMaxGRESPerUser"),
        job("2", **typed, Reason="AssocGrpGRES", PriorityLong="4294967295"),
        job("3", Partition="other,fast", PriorityLong="1", NodeRange="1-1"),
        job("4", Partition="gpu", Feature="ib", ExcNodes="h[1-2]", tres_per_task="gres:gpu:2"),
        job("5", Partition="gpu", ReqNodes="h2"),
        job("6", Partition="gpu", ReqNodes="h2", NumNodes="2"),
    ]
    first, second, fast, *_ = requests = [each.request for each in view(jobs, nodes).jobs]
    allowed = ["h1 h2", "h1 h2", "h1 x1", "a1", "h2", "a1 h1 h2"]
    assert [" ".join(sorted(each.nodes)) for each in requests] == allowed
    assert [each.parts for each in requests] == [(4, 4), (4, 4), (8,), (2, 2, 2, 2), (), ()]
    assert first.nodes is second.nodes
    assert first.priority < second.priority < fast.priority
    assert [each.capped_by for each in requests[:3]] == [Cap.USER, Cap.ACCOUNT, None]
    assert (first.tres[0], first.queue) == ("tres-per-node", "gpu")


def test_constraints():
    met, unmet = ["", "a", "a&b", "c|a", "(c|a)&b", "[c|b]", "c*2", "a,b"], ["c", "a&c", "a|b&c", "(a&c)|d"]
    assert [each for each in met + unmet if satisfies({"a", "b"}, each)] == met


def test_gpus_are_where_slurm_has_put_them():
    nodes = [node("n1"), node("n2"), node("small", "gpu:h100:2"), node("mix", "gpu:a100:2(S:0),gpu:v100:4")]
    jobs = [
        running("1", "n[1-2]", "gres/gpu=8", Allocation="n1=gpu:h100:7(IDX:0-2,4-7) n2=gpu:h100:1(IDX:0)"),
        running("2", "n2,small", "gres/gpu=8"),
        running("3", "mix", "gres/gpu=3", Allocation="mix=gpu:a100:1(IDX:0),gpu:v100:2(IDX:2-3)"),
        running("4", "mix", "gres/gpu=2,gres/gpu:v100=2"),
    ]
    state = view(jobs, nodes)
    assert [(each.name, each.gpus) for each in state.nodes[3:]] == [("mix/a100", 2), ("mix/v100", 4)]
    assert [each.gpus_by_node for each in state.jobs] == [
        {"n1": 7, "n2": 1},
        {"n2": 6, "small": 2},
        {"mix/a100": 1, "mix/v100": 2},
        {"mix/v100": 2},
    ]


def test_without_an_allocation_the_types_or_the_busy_gpus_tell_the_spread():
    busy = {"n1": 8, "n2": 1}
    nodes = [node(name, GresUsed=f"gpu:h100:{gpus}") for name, gpus in busy.items()]
    jobs = [
        running("1", "n[1-2]", "gres/gpu=7", NumNodes="2"),
        running("2", "n1", "gres/gpu=2"),
        running("3", "a1,h1", "gres/gpu=8,gres/gpu:a100=1,gres/gpu:h100=7", NumNodes="2"),
    ]
    found = view(jobs, [*nodes, node("a1", "gpu:a100:8"), node("h1")]).jobs
    assert [each.gpus_by_node for each in found] == [{"n1": 6, "n2": 1}, {"n1": 2}, {"a1": 1, "h1": 7}]


def test_instances_that_no_request_for_their_profile_gets_are_out_of_service():
    named, misnamed = view(nodes=[node("a", "gpu:1g.5gb:7"), node("b", "gpu:a100_1g.5gb:7")]).sliced
    assert (named.fault, "calls a100_1g.5gb" in misnamed.fault) == ("", True)


def test_other_jobs_slices_and_shards_are_not_free():
    nodes = [
        node("mig", "gpu:a100:2,gpu:a100_1g.5gb:14", GresUsed="gpu:a100:1(IDX:0),gpu:a100_1g.5gb:3(IDX:2-4)"),
        node("s1", "gpu:h100:4,shard:32", GresUsed="gpu:h100:0(IDX:N/A),shard:(null):3(2/8,0/8,1/8,0/8)"),
        node("s2", "gpu:h100:4,shard:32", GresUsed="gpu:h100:0(IDX:N/A),shard:10"),
    ]
    jobs = [
        running("1", "mig", "gres/gpu=2,gres/gpu:a100_1g.5gb=2"),
        running("2", "mig", "gres/gpu=1,gres/gpu:a100_1g.5gb=1", Comment="gpuplan:7"),
        running("3", "mig", "gres/gpu=1,gres/gpu:a100=1"),
        running("4", "s2", "gres/shard=1", Comment="gpuplan:8"),
    ]
    state = view(jobs, nodes)
    assert [(each.gpus, each.gpus_in_slices) for each in state.nodes] == [(2, 0), (4, 2), (4, 2)]
    assert (state.sliced[0].slices, state.nodes[2].slices) == ({"1g.5gb": Slices(14, 2)}, {"": Slices(32, 9)})
    assert [sum(each.gpus_by_node.values()) for each in state.jobs] == [0, 1, 1, 1]


def test_only_a_jobs_last_attempt_is_its_state():
    def attempt(key, state, submit, end):
        times = {"Submit": str(NOW + submit), "Start": str(NOW + submit), "End": str(NOW + end)}
        return dict.fromkeys(ALL_SACCT.split(), "") | {"JobID": key, "State": state, "NodeList": "n1"} | times

    attempts = [
        attempt("1", "COMPLETED", 9, 20),
        attempt("1", "NODE_FAIL", 0, 9),
        attempt("2", "PREEMPTED", 0, 5),
    ]
    found = view([job("2")], attempts=attempts).jobs
    assert {each.key: (each.phase, each.end - NOW) for each in found} == {
        "1": ("completed", 20),
        "2": ("pending", 5),
    }


def test_a_report_that_lacks_a_field_is_refused():
    with pytest.raises(BackendError, match="squeue"):
        view([{"JobArrayID": "1"}])


TYPED = {"JobID": "7", "Account": "ml", "Submit": "2026-02-03T10:00:00", "AllocTRES": "cpu=1,gres/gpu=2"}


@pytest.mark.parametrize("text", ["a|b", "a\nb", "|\n|", "x\nv2|y", "a|b|c\n\n4", '"a', ""])
@pytest.mark.parametrize(
    "header",
    [
        "JobID|JobName|Account|Submit|AllocTRES|WorkDir",
        "JobName|JobID|Comment|Submit|WorkDir|AllocTRES|Account",
        "JobID|Account|Submit|Comment|AllocTRES|SubmitLine|",
    ],
)
def test_free_text_shifts_no_row_of_sacct(tmp_path, header, text):
    names = header.split("|")
    rows = [[TYPED.get(name, name and free) for name in names] for free in ("plain", text, text, "plain")]
    (path := tmp_path / "log").write_text("".join("|".join(row) + "\n" for row in [names, *rows]))
    found = [cells for _, cells in sacct_sheet(UnpackedFile("log", path)).rows()]
    assert found == [row[: len(header.rstrip("|").split("|"))] for row in [names, *rows]]


@pytest.mark.parametrize(
    ("line", "minutes"),
    [
        ("", None),
        ("SchedulerParameters     = (null)", 1440),
        ("SchedulerParameters     = bf_window_linear=300,BF_window=10080,defer", 10080),
        ("SchedulerParameters     = bf_window=43201", 1440),
    ],
)
def test_the_backfill_window_is_read_as_slurm_reads_it(line, minutes):
    assert view_from("", "", "", scheduler=line).backfill_window == (minutes and minutes * 60)
