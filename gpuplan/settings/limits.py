"""Stated limits, and thresholds that an operator may change."""

from gpuplan.settings.base import env

MAX_PLAN_JOBS = env.int("GPUPLAN_MAX_JOBS", default=20_000)
MAX_PLAN_POOLS = env.int("GPUPLAN_MAX_POOLS", default=500)
MAX_PLAN_SLOTS = env.int("GPUPLAN_MAX_SLOTS", default=1_000)
DATA_UPLOAD_MAX_MEMORY_SIZE = env.int("GPUPLAN_MAX_BODY_MB", default=5) * 1024 * 1024
MAX_UPLOAD_BYTES = env.int("GPUPLAN_MAX_UPLOAD_MB", default=500) * 2**20
MAX_UNPACKED_BYTES = env.int("GPUPLAN_MAX_UNPACKED_MB", default=4096) * 2**20
MAX_DOCUMENT_BYTES = env.int("GPUPLAN_MAX_JSON_MB", default=50) * 2**20
MAX_ROW_BYTES = env.int("GPUPLAN_MAX_ROW_MB", default=1) * 2**20
MAX_FILE_ROWS = env.int("GPUPLAN_MAX_ROWS", default=5_000_000)
DATA_UPLOAD_MAX_NUMBER_FIELDS = 5_000
# Where the runner on an EC2 machine asks for its spot notice. gpuplan itself never does.
METADATA_URL = env.str("GPUPLAN_METADATA_URL", default="http://169.254.169.254")
SOLVER_THREADS = env.int("GPUPLAN_SOLVER_THREADS", default=2)
PLAN_DAYS = env.int("GPUPLAN_PLAN_DAYS", default=30)
METRIC_DAYS = env.int("GPUPLAN_METRIC_DAYS", default=90)
IDLE_PERCENT = env.int("GPUPLAN_IDLE_PERCENT", default=5)
IDLE_MINUTES = env.int("GPUPLAN_IDLE_MINUTES", default=30)
