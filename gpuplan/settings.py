"""Settings, read from the environment. docs/running.md lists the variables."""

from pathlib import Path
from typing import Any

import django_stubs_ext
import environ

from gpuplan import home

django_stubs_ext.monkeypatch()
env = environ.Env()

PACKAGE = Path(__file__).resolve().parent
# A wheel carries templates and static files inside the package; a checkout has them beside it.
ASSETS = PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent

DATA_FOLDER = home.data_folder()
home.create(DATA_FOLDER)
DEMO = env.bool("GPUPLAN_DEMO", default=False) and (DATA_FOLDER / home.DEMO_MARKER).exists()

SECRET_KEY = env.str("GPUPLAN_SECRET_KEY", default="") or home.secret_key(DATA_FOLDER)
DEBUG = env.bool("GPUPLAN_DEBUG", default=False)
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]"]
if not DEMO:
    ALLOWED_HOSTS += env.list("GPUPLAN_ALLOWED_HOSTS", default=[])
BASE_URL = env.str("GPUPLAN_URL", default="http://127.0.0.1:8000").rstrip("/")
CSRF_TRUSTED_ORIGINS = [BASE_URL]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = BASE_URL.startswith("https://")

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
METRIC_DAYS = env.int("GPUPLAN_METRIC_DAYS", default=90)
IDLE_PERCENT = env.int("GPUPLAN_IDLE_PERCENT", default=5)
IDLE_MINUTES = env.int("GPUPLAN_IDLE_MINUTES", default=30)

INSTALLED_APPS = [
    "gpuplan",
    "billing",
    "planner",
    "fleet",
    "core",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django.forms",
    "axes",
    "django_filters",
    "django_tables2",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "core.web.middleware.content_security_policy",
    "core.web.middleware.body_limit",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "core.web.middleware.installation_time_zone",
    "axes.middleware.AxesMiddleware",
]

ROOT_URLCONF = "gpuplan.urls"
WSGI_APPLICATION = "gpuplan.wsgi.application"
FORM_RENDERER = "core.web.forms.Renderer"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["core.templatetags.ui", "django.templatetags.static"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "gpuplan.navigation.navigation",
            ],
        },
    }
]
DJANGO_TABLES2_TEMPLATE = "core/table.html"

STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

DATABASES: dict[str, dict[str, Any]] = {"default": {"ENGINE": "django.db.backends.sqlite3"}}
if env.str("DATABASE_URL", default=""):
    DATABASES["default"] = env.db("DATABASE_URL")
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    DATABASES["default"].setdefault("NAME", DATA_FOLDER / home.DATABASE_FILE)
    DATABASES["default"]["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
    }
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

AUTH_USER_MODEL = "core.User"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "daily-plan"
AXES_FAILURE_LIMIT = 10
AXES_COOLOFF_TIME = 0.25
AXES_RESET_ON_SUCCESS = True
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_LOCKOUT_TEMPLATE = "core/locked_out.html"

LANGUAGE_CODE = "en-gb"
TIME_ZONE = "UTC"  # Pages use the installation's zone, which an admin chooses.
USE_TZ = True

SENDS_EMAIL = bool(env.str("EMAIL_URL", default=""))
if SENDS_EMAIL:
    globals().update(env.email("EMAIL_URL"))
EMAIL_TIMEOUT = 10
DEFAULT_FROM_EMAIL = env.str("GPUPLAN_FROM_EMAIL", default="gpuplan@localhost")

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "core.api.authentication.BearerAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["core.api.policies.HasRole"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["core.api.policies.BoundedJSONParser", "rest_framework.parsers.FormParser"],
    "DEFAULT_FILTER_BACKENDS": [
        "django_filters.rest_framework.DjangoFilterBackend",
        "rest_framework.filters.SearchFilter",
    ],
    "DEFAULT_PAGINATION_CLASS": "core.api.policies.Pages",
    "DEFAULT_THROTTLE_CLASSES": ["core.api.authentication.TokenThrottle"],
    "DEFAULT_THROTTLE_RATES": {"token": f"{env.int('GPUPLAN_API_CALLS_PER_MINUTE', default=1200)}/min"},
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "core.api.errors.handle_exception",
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "gpuplan API",
    "DESCRIPTION": "Send `Authorization: Bearer TOKEN`. Make a token on your account page.",
    "VERSION": "1",
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SERVE_INCLUDE_SCHEMA": False,
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {
        "JobStateEnum": "planner.states.JobState",
        "RunStateEnum": "planner.states.RunState",
        "InvoiceStateEnum": "billing.models.invoices.Invoice.State",
        "MachineStatusEnum": "billing.states.Status",
        "ChargeKindEnum": "fleet.charges.ChargeKind",
        "SchedulerEnum": "fleet.models.clusters.Cluster.Kind",
        "BackendKindEnum": "fleet.models.backends.Backend.Kind",
        "LaunchStateEnum": "planner.models.launches.Launch.State",
        "TopUpStateEnum": "planner.models.teams.TopUp.State",
        "ReplayStateEnum": "planner.models.replays.Replay.State",
        "RentedEnum": "fleet.models.quotes.RENTED",
        "PurchaseEnum": "fleet.models.hardware.Purchase",
        "KindEnum": "planner.states.Kind",
    },
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "/static/logo.svg",
}

CELERY_BROKER_URL = env.str("CELERY_BROKER_URL", default="") or "filesystem://localhost"
if CELERY_BROKER_URL.startswith("filesystem://"):
    CELERY_BROKER_TRANSPORT = "gpuplan.broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "data_folder_in": str(DATA_FOLDER / "broker" / "messages"),
        "data_folder_out": str(DATA_FOLDER / "broker" / "messages"),
        "control_folder": str(DATA_FOLDER / "broker" / "control"),
        "polling_interval": 0.1,
    }
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_TASK_DEFAULT_QUEUE = "short"
CELERY_TASK_ROUTES = {
    "planner.tasks.replan": {"queue": "solve"},
    "planner.tasks.dispatch": {"queue": "dispatch"},
    "planner.tasks.measure_fairness": {"queue": "long"},
    "planner.tasks.refresh_prices": {"queue": "long"},
    "planner.tasks.answer_what_ifs": {"queue": "long"},
    "planner.tasks.play_replays": {"queue": "long"},
    "planner.tasks.poll_metrics": {"queue": "long"},
    "core.tasks.read_uploads": {"queue": "long"},
    "billing.tasks.reconcile": {"queue": "long"},
}
# Every request for work is a row, so these ticks also make up for lost messages and killed workers.
CELERY_BEAT_SCHEDULE = {
    task: {"task": task, "schedule": seconds, "options": {"expires": 2 * seconds}}
    for task, seconds in {
        "planner.tasks.replan": 2,
        "planner.tasks.follow_clock": 5,
        "planner.tasks.dispatch": 10,
        "planner.tasks.measure_fairness": 60,
        "planner.tasks.refresh_prices": 300,
        "planner.tasks.answer_what_ifs": 15,
        "planner.tasks.play_replays": 15,
        "planner.tasks.poll_clusters": 30,
        "planner.tasks.poll_metrics": 60,
        "core.tasks.deliver": 15,
        "core.tasks.read_uploads": 15,
        "billing.tasks.reconcile": 30,
    }.items()
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "{asctime} {levelname} {name}: {message}", "style": "{"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": env.str("GPUPLAN_LOG_LEVEL", default="WARNING")},
    "loggers": {"django.request": {"level": "ERROR"}, "django": {"handlers": []}},
}
