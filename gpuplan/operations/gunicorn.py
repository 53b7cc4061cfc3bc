"""gunicorn's configuration, as `--config python:gpuplan.operations.gunicorn`."""

from gpuplan.settings.logs import LOGGING

logconfig_dict = LOGGING
threads = 8
timeout = 120
graceful_timeout = 2
control_socket_disable = True
