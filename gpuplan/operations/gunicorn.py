"""gunicorn's configuration, as `--config python:gpuplan.operations.gunicorn`."""

from gpuplan.operations.logs import name_connections
from gpuplan.settings.logs import LOGGING

logconfig_dict = LOGGING
threads = 8
timeout = 120
graceful_timeout = 2
control_socket_disable = True


def post_fork(server: object, worker: object) -> None:
    name_connections("web")
