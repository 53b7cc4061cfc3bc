"""Settings, read from the environment. docs/installation.md lists the variables."""

import django_stubs_ext

from gpuplan.settings.access import *
from gpuplan.settings.api import *
from gpuplan.settings.base import *
from gpuplan.settings.database import *
from gpuplan.settings.limits import *
from gpuplan.settings.logs import *
from gpuplan.settings.queues import *

django_stubs_ext.monkeypatch()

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
    "core.web.proxy.ProxyMiddleware",
    "gpuplan.operations.middleware.probes",
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "gpuplan.operations.middleware.observed",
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
    "core.web.resubmission.ResubmissionMiddleware",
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
                "gpuplan.operations.heartbeat.process_status",
            ],
        },
    }
]
DJANGO_TABLES2_TEMPLATE = "core/table.html"

STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

LANGUAGE_CODE = "en-gb"
TIME_ZONE = "UTC"  # Pages use the installation's zone, which an admin chooses.
USE_TZ = True

SENDS_EMAIL = bool(env.str("EMAIL_URL", default=""))
if SENDS_EMAIL:
    globals().update(env.email("EMAIL_URL"))
EMAIL_TIMEOUT = 10
DEFAULT_FROM_EMAIL = env.str("GPUPLAN_FROM_EMAIL", default="gpuplan@localhost")
