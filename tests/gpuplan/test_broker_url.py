import runpy

import pytest
from django.core.exceptions import ImproperlyConfigured

from gpuplan.settings import broker_url, queues


def loaded(monkeypatch, url):
    monkeypatch.setenv("CELERY_BROKER_URL", url)
    return runpy.run_path(queues.__file__)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *(
            (f"{name}://:hush@127.0.0.1", f"{name}:// is not")
            for name in ("sentinel", "amqp", "memory", "sqs")
        ),
        ("redis://127.0.0.1;sentinel://:hush@127.0.0.1", "sentinel:// is not"),
        ("hush@127.0.0.1:6379", "must begin with redis://"),
        ("redis://:hush@127.0.0.1/jobs", "numbers"),
        ("redis://:hush/1@127.0.0.1/0", "Percent-encode"),
    ],
)
def test_a_broker_that_cannot_work_is_refused_without_its_password(monkeypatch, url, cause):
    with pytest.raises(ImproperlyConfigured, match=cause) as refusal:
        loaded(monkeypatch, url)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["redis://127.0.0.1", "rediss://:a@127.0.0.1:1/2?ssl_cert_reqs=required", "redis+socket:///x.sock"]
)
def test_redis_gets_its_time_limits_and_needs_its_client(monkeypatch, url):
    assert loaded(monkeypatch, url)["CELERY_BROKER_TRANSPORT_OPTIONS"]["socket_timeout"] == 10
    monkeypatch.setattr(broker_url, "find_spec", lambda name: None)
    with pytest.raises(ImproperlyConfigured, match="production"):
        loaded(monkeypatch, url)
