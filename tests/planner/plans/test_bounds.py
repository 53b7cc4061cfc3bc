"""When a search's lower bound also holds for the scenario that is stored."""

from types import SimpleNamespace

from planner.plans.bounds import bound_for
from tests.planner.engine.samples import document, job, pool


def test_a_bound_outlasts_changes_to_recent_use_and_previous_placements_only():
    def day(gpus=8, recent_use=0.1, **fields):
        return document(
            [pool(gpus=gpus)], [job(**fields)], teams=[{"id": "vision", "recent_use": recent_use}]
        )

    answer = SimpleNamespace(lower_bound=7.0, problem=SimpleNamespace(data=day()))
    assert bound_for(day(recent_use=0.3, promised={"pool": "own", "start": 1, "move_cost": 2}), answer) == 7
    assert bound_for(day(gpus=16), answer) is None
    assert bound_for(day(hours=1), answer) is None
