"""Stated limits, and thresholds that an operator may change."""

from gpuplan.settings.base import env, whole_number

MAX_PLAN_JOBS = whole_number("GPUPLAN_MAX_JOBS", 20_000)
MAX_TEAM_JOBS = whole_number("GPUPLAN_MAX_TEAM_JOBS", MAX_PLAN_JOBS // 2)
MAX_TEAM_URGENT_JOBS = whole_number("GPUPLAN_MAX_TEAM_URGENT_JOBS", 1_000)
MAX_TEAM_BLOCKS = whole_number("GPUPLAN_MAX_TEAM_BLOCKS", 1_000)
MAX_PLAN_POOLS = whole_number("GPUPLAN_MAX_POOLS", 500)
MAX_PLAN_SLOTS = whole_number("GPUPLAN_MAX_SLOTS", 1_000)
DATA_UPLOAD_MAX_MEMORY_SIZE = whole_number("GPUPLAN_MAX_BODY_MB", 5) * 1024 * 1024
MAX_UPLOAD_BYTES = whole_number("GPUPLAN_MAX_UPLOAD_MB", 500) * 2**20
MAX_UNPACKED_BYTES = whole_number("GPUPLAN_MAX_UNPACKED_MB", 4096) * 2**20
MAX_DOCUMENT_BYTES = whole_number("GPUPLAN_MAX_JSON_MB", 50) * 2**20
MAX_ROW_BYTES = whole_number("GPUPLAN_MAX_ROW_MB", 1) * 2**20
MAX_FILE_ROWS = whole_number("GPUPLAN_MAX_ROWS", 5_000_000)
DATA_UPLOAD_MAX_NUMBER_FIELDS = 5_000
# Where the runner on an EC2 machine asks for its spot notice. gpuplan itself never does.
METADATA_URL = env.str("GPUPLAN_METADATA_URL", default="http://169.254.169.254")
SOLVER_THREADS = whole_number("GPUPLAN_SOLVER_THREADS", 2)
PLAN_DAYS = whole_number("GPUPLAN_PLAN_DAYS", 30)
JOB_LOG_DAYS = whole_number("GPUPLAN_JOB_LOG_DAYS", 30)
METRIC_DAYS = whole_number("GPUPLAN_METRIC_DAYS", 90)
IDLE_PERCENT = whole_number("GPUPLAN_IDLE_PERCENT", 5)
IDLE_MINUTES = whole_number("GPUPLAN_IDLE_MINUTES", 30)
