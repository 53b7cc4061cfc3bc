import json

import pytest

from core.imports.errors import Unreadable
from core.slots import FOREVER
from planner.simulation.replay.spot_traces import read_spot_trace


def series(tick, *data):
    return {"metadata": {"gap_seconds": tick}, "data": data}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_series_are_played_in_turn_and_then_again(encoding, indent):
    text = "\r\n".join(json.dumps(each, indent=indent) for each in (series(10, 0, 1, 0, 1), series(5, 1, 0)))
    trace = read_spot_trace("trace", text.encode(encoding))
    assert [trace.next_outage(at) for at in (0, 19, 20, 45, 70)] == [
        (10, 20),
        (10, 20),
        (30, 45),
        (60, 70),
        (80, 95),
    ]


def test_a_trace_may_have_no_outage():
    assert read_spot_trace("trace", json.dumps(series(10, 0)).encode()).next_outage(99) == (FOREVER, FOREVER)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no data"),
        (b"time,free\n", "not valid JSON"),
        (b"\xff\xfd", "not valid JSON"),
        (b"[0, 1]", "must be an object"),
        (b'{"data": [0]}', "metadata: is missing"),
        (json.dumps(series(0, 1)).encode(), "gap_seconds: must be at least 1"),
        (json.dumps(series(10, 0, 4)).encode(), r"data\[1\]: must be at most 1"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(content, cause):
    with pytest.raises(Unreadable, match=cause):
        read_spot_trace("trace", content)


def test_the_public_traces_are_read(shared):
    paths = list((shared / "traces" / "spot").glob("*.json*"))
    assert paths
    assert any(0 < read_spot_trace(path.name, path.read_bytes()).share_out < 1 for path in paths)
