"""A malformed scenario is refused with the field's name."""

import json

import pytest

from planner.engine import Limits, ScenarioError, parse_scenario, read_scenario
from tests.planner.engine.samples import cloud, document, job, pool


def refusal(data, **options) -> ScenarioError:
    with pytest.raises(ScenarioError) as caught:
        parse_scenario(data, **options)
    return caught.value


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"gpus": 0}, "gpus"),
        ({"gpus": 1.5}, "gpus"),
        ({"wait_price": -1}, "wait_price"),
        ({"unplaced_cost": "much"}, "unplaced_cost"),
        ({"opportunity_share": -0.5}, "opportunity_share"),
        ({"gpus": "8"}, "gpus"),
        ({"work": float("nan")}, "work"),
        ({"deadline": 9, "priority": 2}, "deadline"),
        ({"deadline": 4}, "priority"),
        ({"due": 8, "priority": 2}, "due"),
        ({"throughput": 4}, "deadline"),
        ({"data_sites": ["mars"]}, "data_sites[0]"),
        ({"pools": ["gone"]}, "pools[0]"),
        ({"only_in": [[0, 4], [3, 6]]}, "only_in"),
        ({"pinned": {"pool": "own", "runs": [[2, 2]]}}, "pinned.runs"),
        ({"promised": {"pool": "own", "start": 1}}, "promised.move_cost"),
    ],
)
def test_bad_job_field_is_named(changes, field):
    assert refusal(document([pool()], [job() | changes])).field == f"jobs[0].{field}"


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"gpus": [8, 8]}, "gpus"),
        ({"speed": 0}, "speed"),
        ({"platform": " CUDA "}, "platform"),
        ({"price": -1}, "price"),
        ({"opportunity_price": 1}, "opportunity_price"),
        ({"purchase": "own", "gpus": 8, "opportunity_price": [1, 2]}, "opportunity_price"),
        ({"purchase": "lease"}, "purchase"),
        ({"can_start": [2] * 8}, "can_start[0]"),
    ],
)
def test_bad_pool_field_is_named(changes, field):
    assert refusal(document([cloud() | changes], [])).field == f"pools[0].{field}"


def test_repeated_id_is_refused():
    assert refusal(document([pool()], [job(), job()])).field == "jobs[1].id"


def test_refusal_names_the_limit():
    assert "the limit is 1" in str(refusal(document([], [job("a"), job("b")]), limits=Limits(jobs=1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_are_read(tmp_path, encoding):
    data = document([pool()], [job("prévision")])
    path = tmp_path / "day.json"
    path.write_bytes(json.dumps(data, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding))
    assert read_scenario(path) == parse_scenario(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not valid JSON"), ('{"slots": 1, "slots": 2}', "appears twice"), ("[" * 60 + "]" * 60, "nested")],
)
def test_unreadable_file_is_refused_with_the_cause(tmp_path, content, message):
    path = tmp_path / "day.json"
    path.write_text(content)
    with pytest.raises(ScenarioError, match=message):
        read_scenario(path)
