from tests.planner.dispatch.conftest import cloud

__all__ = ["cloud"]
