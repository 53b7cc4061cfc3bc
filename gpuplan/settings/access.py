"""Who gets in, and from where."""

from gpuplan import home
from gpuplan.settings.base import DATA_FOLDER, DEMO, env

SECRET_KEY = env.str("GPUPLAN_SECRET_KEY", default="") or home.secret_key(DATA_FOLDER)
DEBUG = env.bool("GPUPLAN_DEBUG", default=False)
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]"]
if not DEMO:
    ALLOWED_HOSTS += env.list("GPUPLAN_ALLOWED_HOSTS", default=[])
BASE_URL = env.str("GPUPLAN_URL", default="http://127.0.0.1:8000").rstrip("/")
CSRF_TRUSTED_ORIGINS = [BASE_URL]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = BASE_URL.startswith("https://")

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
SIGN_IN_APPS = ["axes"]
SIGN_IN_MIDDLEWARE = ["axes.middleware.AxesMiddleware"]
