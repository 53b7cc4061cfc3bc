"""Reading sbatch scripts. The last tests have the real sbatch read the same lines."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from benchmarks.live import wait_for
from core.imports.errors import BadValue
from fleet.backends.slurm.sbatch import directives, forwarding
from fleet.backends.slurm.sbatch.arrays import array_from
from fleet.backends.slurm.sbatch.size import size_from
from fleet.backends.slurm.sbatch.times import limit_minutes, point_in_time
from fleet.backends.slurm.values import seconds_in
from tests import schedulers

slurm_server = schedulers.slurm_server
NOW = datetime(2026, 3, 3, 9, 5, tzinfo=ZoneInfo("Europe/Berlin"))
# The options, and the GPUs, their type and the nodes that they ask for.
SIZES = [
    ("--gres=gpu", 1, "", 1),
    ("--gres gpu:2", 2, "", 1),
    ("--gres=gpu:h100", 1, "h100", 1),
    ("-N2 --gres=gpu:h100:8", 16, "h100", 2),
    ("-G 4", 4, "", 0),
    ("-Gh100:16 --nodes 2", 16, "h100", 2),
    ("--nodes=3 --gpus-per-node=h100:2", 6, "h100", 3),
    ("--gpus=8 --gpus-per-node=4", 8, "", 2),
    ("-n 6 --gpus-per-task=1", 6, "", 0),
    ("-N 2 --ntasks-per-node=4 --gpus-per-task=h100:2", 16, "h100", 2),
    ("--ntasks=8 --tasks-per-node=4 --gres=gpu:4", 8, "", 2),
    ("--nodes=2 --gres=gpu:1 --gres=gpu:3", 6, "", 2),
    ("--gpus-per-n=2 --nodes=2", 4, "", 2),
]
LIMITS = {"90": 90, "90:01": 91, "2:30:00": 150, "48:00:00": 2880, "1-2": 1560, "1-2:03": 1563}
LIMITS |= {"1-02:03:04": 1564, "0:30": 1, "0": None, "UNLIMITED": None}


def script(*lines):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in lines), "true", ""])


def options(*lines):
    return directives.options_in(script(*lines))


def values(found):
    return {name: option.value for name, option in found.items()}


@pytest.mark.parametrize(
    ("line", "gpus", "name", "nodes"),
    [
        *SIZES,
        ("--nodes=2-4 --gres=tmpfs:10G,gpu:a100_80gb:2", 4, "a100_80gb", 2),
        ("--gres=gpu:2080ti", 1, "2080ti", 1),
        ("--gres=gpu:3090:2", 2, "3090", 1),
        ("--sockets-per-node=2 --gpus-per-socket=2 -N2", 8, "", 2),
        ("-n4 --tres-per-task=gres/gpu:a100=2", 8, "a100", 0),
        ("-n8 --ntasks-per-gpu=2", 4, "", 0),
        ("--gpus-per-task=2", 2, "", 0),
        ("--gres=none -N2", 0, "", 2),
    ],
)
def test_gpus_in_every_spelling(line, gpus, name, nodes):
    size = size_from(options(line))
    assert (size.gpus, size.gpu_name, size.nodes) == (gpus, name, nodes)


def test_directives_end_at_the_first_command_and_keep_quoted_text():
    text = """#!/bin/bash -l

# SBATCH --nodes=7
##SBATCH --nodes=6
  #SBATCH --nodes=5
#SBATCH\t-J "two words" --mail-type END   # --nodes=4
#SBATCH -Ok --exclusive --output='a#b'
module load cuda
#SBATCH --nodes=3
"""
    found = {"job-name": "two words", "mail-type": "END", "output": "a#b"}
    assert values(directives.options_in(text)) == found | dict.fromkeys(
        ["overcommit", "no-kill", "exclusive"], ""
    )
    assert directives.unread_lines(text) == [5, 9]
    assert directives.interpreter(text) == ["/bin/bash", "-l"]


def test_what_editors_add_is_removed():
    assert directives.normalised("\ufeff\r\n" + script("-N2").replace("\n", "\r\n")) == script("-N2")


def test_added_options_win_and_are_read_back_as_they_were():
    added = directives.options_from(["-N3", "--output=it's #1 $HOME"])
    found = directives.options_in(directives.with_options(script("-N2"), added))
    assert values(found) == {"nodes": "3", "output": "it's #1 $HOME"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nodes", "Line 2: --nodes needs a value."),
        ("--nodes=two", "Line 2: --nodes=two: Give a whole number"),
        ("–-nodes=2", "is not an option"),
        ("--nodes = 2", "'2' is not an option"),
        ("-J 'open", "A quote is not closed"),
        ("--gp=2", "could be --gpu-bind"),
        ("hetjob", "heterogeneous"),
        ("-H", "cannot hold"),
        ("--gpus=a100:1,h100:1", "of one type"),
        ("--gres=gpu:a100:1 --gpus=h100:1", "of one type"),
        ("--gres=shard:2", "--gpu-share"),
        ("-N2 --gpus=3", "do not divide evenly"),
        ("-N2 --gpus=4 --gpus-per-node=4", "4 GPUs in all, and for 2 × 4"),
        ("--gpus-per-socket=1", "needs --sockets-per-node"),
        ("--wckey='a\" --uid=\"0'", "cannot hold double quotes"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(line, message):
    with pytest.raises(BadValue, match=re.escape(message)):
        size_from(options(line))


def test_time_limits():
    assert {text: limit_minutes(text) for text in LIMITS} == LIMITS
    for text in ("", "2h", "1.5", "1:2:3:4", "-5"):
        with pytest.raises(BadValue):
            limit_minutes(text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("16:00", "2026-03-03 16:00"),
        ("08:00:00", "2026-03-04 08:00"),
        ("4:30PM", "2026-03-03 16:30"),
        ("12:15 am", "2026-03-04 00:15"),
        ("midnight", "2026-03-04 00:00"),
        ("teatime", "2026-03-03 16:00"),
        ("tomorrow", "2026-03-04 00:00"),
        ("tomorrow noon", "2026-03-04 12:00"),
        ("now", "2026-03-03 09:05"),
        ("now+120", "2026-03-03 09:07"),
        ("now+1hour", "2026-03-03 10:05"),
        ("now+4weeks", "2026-03-31 10:05"),  # The clocks have changed by then.
        ("2026-04-01", "2026-04-01 00:00"),
        ("2026-04-01T12:34:00", "2026-04-01 12:34"),
        ("2026-04-01 12:34", "2026-04-01 12:34"),
        ("040126", "2026-04-01 00:00"),
        ("04/01/26-18:00", "2026-04-01 18:00"),
        ("02.01", "2027-02-01 00:00"),
    ],
)
def test_points_in_time(text, wanted):
    assert f"{point_in_time(text, NOW):%Y-%m-%d %H:%M}" == wanted


def test_a_date_as_a_deadline_is_the_end_of_that_day():
    assert {point_in_time(text, NOW, is_end=True).day for text in ("today", "03/03", "2026-03-03")} == {4}
    assert point_in_time("2026-03-03T18:00", NOW, is_end=True).day == 3


@pytest.mark.parametrize("text", ["", "soon", "25:00", "2026-02-30", "now+1year", "now+999999999weeks", "7"])
def test_no_point_in_time(text):
    with pytest.raises(BadValue, match="Write it as"):
        point_in_time(text, NOW)


def test_arrays():
    array = array_from("0-15:4,2,4%3", 100)
    assert (array.spans, array.indexes, array.max_running) == ("0-15:4,2,4", [0, 2, 4, 8, 12], 3)
    assert array_from("1-3%8", 100).max_running is None
    told = array_from("10-30:10", 100).variables(7, 1)
    assert [told[f"SLURM_ARRAY_TASK_{name}"] for name in ("ID", "MIN", "MAX", "STEP")] == [
        "20",
        "10",
        "30",
        "10",
    ]
    for text in ("", "3-1", "1-5:0", "a", "1,,2", "1-3%", "0-100", "0-999999999"):
        with pytest.raises(BadValue):
            array_from(text, 100)


def test_no_spelling_of_a_place_or_an_identity_is_passed_on():
    lines = ("--ui=0 --gid 0 -pdebug --qo=high -w n1 --reservation=x -Mother --nice=-9 -s", "--mem=4G")
    assert values(forwarding.passed_on(options(*lines, "--plugin-option x"), lambda _: False)) == {
        "mem": "4G",
        "plugin-option": "x",
    }


@pytest.mark.parametrize(
    ("given", "kept"), [("ib|opa", "ib|opa"), ("a100&ib", "ib"), ("a100", None), ("ib&a100|h100", None)]
)
def test_a_constraint_is_passed_on_without_gpu_types(given, kept):
    passed = forwarding.passed_on(options(f"-C '{given}'"), lambda word: word.endswith("100"))
    assert values(passed).get("constraint") == kept


@pytest.mark.parametrize(
    ("line", "gpus", "largest", "nodes", "tasks"),
    [
        ("-N2 --gres=gpu:2", 4, 8, 2, {}),
        ("-N2 --gres=gpu:8 --ntasks-per-node=1", 32, 8, 4, {"ntasks": "4", "ntasks-per-node": "1"}),
        ("-N2 --gres=gpu:8 --ntasks-per-node=8", 16, 4, 4, {"ntasks": "16", "ntasks-per-node": "4"}),
        ("-n16 --gpus-per-task=1", 32, 8, 4, {"ntasks": "32", "ntasks-per-node": "8"}),
        ("-G16 --ntasks-per-node=8", 16, 8, 2, {"ntasks-per-node": "8"}),
        ("-N1 -n1 -G4", 8, 8, 2, {"ntasks": "2"}),
    ],
)
def test_nodes_and_tasks_follow_the_size_that_the_plan_chose(line, gpus, largest, nodes, tasks):
    size = size_from(found := options(line))
    assert size.nodes_for(gpus, largest) == nodes
    assert forwarding.task_options(found, size, gpus, nodes) == tasks


def shown(server, *lines):
    """What Slurm makes of the directives, for a job that is held."""
    job = server.run("sbatch", "--parsable", "--hold", typed=script(*lines))
    return dict(re.findall(r"(\w+)=(\S*)", server.run("scontrol", "-o", "show", "job", job)))


def test_sbatch_counts_the_same_gpus_and_nodes(slurm_server):
    for line, gpus, _, nodes in SIZES:
        seen = slurm_server.folder / "seen"
        report = "scontrol -d show job $SLURM_JOB_ID"
        slurm_server.run("sbatch", f"--output={seen}", typed=script(line).replace("true", report))
        text = wait_for(lambda seen=seen: seen.exists() and seen.read_text(), line, 60)
        seen.unlink()
        assert re.search(r"JOB_GRES=gpu:(?:h100:)?(\d+)", text)[1] == str(gpus), line
        assert not nodes or f"NumNodes={nodes} " in text, line


def test_sbatch_reads_the_same_times(slurm_server):
    for text, minutes in LIMITS.items():
        assert seconds_in(shown(slurm_server, f"-t {text}")["TimeLimit"]) == (minutes and minutes * 60), text
    for text in ("4:30PM", "fika", "tomorrow", "2035-04-01T12:34", "040135", "04/01/35-18:00", "04.01.35"):
        wanted = point_in_time(text, datetime.now().astimezone())
        assert shown(slurm_server, f"--begin={text}")["StartTime"] == f"{wanted:%Y-%m-%dT%H:%M:%S}", text
