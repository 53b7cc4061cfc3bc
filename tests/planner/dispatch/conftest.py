import pytest

from tests.planner.dispatch.cloud import Cloud, install


@pytest.fixture
def cloud(company, tmp_path, monkeypatch):
    install(company, cloud := Cloud(), tmp_path, monkeypatch)
    return cloud
