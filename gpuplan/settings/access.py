"""Who gets in, and from where."""

from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from gpuplan import home
from gpuplan.settings.base import DATA_FOLDER, env, whole_number


def _host_of(url: str, variable: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    except ValueError:
        pass
    raise ImproperlyConfigured(f"{variable} must be an address such as https://host.example, not {url!r}.")


SECRET_KEY = env.str("GPUPLAN_SECRET_KEY", default="") or home.secret_key(DATA_FOLDER)
DEBUG = env.bool("GPUPLAN_DEBUG", default=False)

BASE_URL = (env.str("GPUPLAN_URL", default="") or "http://127.0.0.1:8000").rstrip("/")
PUBLIC_HOST = _host_of(BASE_URL, "GPUPLAN_URL")
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", PUBLIC_HOST]
ALLOWED_HOSTS += env.list("GPUPLAN_ALLOWED_HOSTS", default=[])
CSRF_TRUSTED_ORIGINS = [BASE_URL]

# X-Forwarded-For and X-Forwarded-Proto are believed only when the operator says who sets them.
NUM_PROXIES = whole_number("GPUPLAN_PROXIES", 0)
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = BASE_URL.startswith("https://")
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if SECURE_SSL_REDIRECT else None
SECURE_SSL_HOST = urlsplit(BASE_URL).netloc
SECURE_HSTS_SECONDS = whole_number("GPUPLAN_HSTS_SECONDS", 365 * 86_400) if SECURE_SSL_REDIRECT else 0
SECURE_HSTS_INCLUDE_SUBDOMAINS = env.bool("GPUPLAN_HSTS_SUBDOMAINS", default=False)
SECURE_HSTS_PRELOAD = env.bool("GPUPLAN_HSTS_PRELOAD", default=False)
# They ask for those two, which bind other services' hosts and are for the domain's owner to decide.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

AUTH_USER_MODEL = "core.User"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]
PASSWORD_RESET_TIMEOUT = 3600
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "start"
AXES_HANDLER = "core.auth.throttling.LockoutHandler"
AXES_USERNAME_CALLABLE = "core.auth.throttling.attempt_key"
AXES_CLIENT_IP_CALLABLE = "core.auth.throttling.attempt_address"
AXES_SENSITIVE_PARAMETERS = ["username", "ip_address", "old_password", "new_password1", "new_password2"]
AXES_FAILURE_LIMIT = 10
AXES_COOLOFF_TIME = 0.25
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False  # The page promises 15 minutes.
AXES_DISABLE_ACCESS_LOG = True  # The audit log has the sign-ins.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_LOCKOUT_TEMPLATE = "core/locked_out.html"

OIDC_ISSUER = env.str("GPUPLAN_OIDC_ISSUER", default="")
OIDC_RP_CLIENT_ID = env.str("GPUPLAN_OIDC_CLIENT_ID", default="")
OIDC_RP_CLIENT_SECRET = env.str("GPUPLAN_OIDC_CLIENT_SECRET", default="")
OIDC_NAME = env.str("GPUPLAN_OIDC_NAME", default="") or "your company account"
OIDC_NEW_USER_DOMAINS = [name.strip().lower() for name in env.list("GPUPLAN_OIDC_DOMAINS", default=[])]
OIDC_TRUST_EMAIL = env.bool("GPUPLAN_OIDC_TRUST_EMAIL", default=False)
OIDC_RP_SIGN_ALGO = "RS256"
OIDC_USE_PKCE = True
OIDC_TIMEOUT = 10
OIDC_AUTHENTICATION_CALLBACK_URL = "oidc-callback"
if OIDC_ISSUER:
    _is_local = _host_of(OIDC_ISSUER, "GPUPLAN_OIDC_ISSUER") in ("127.0.0.1", "localhost", "[::1]")
    if not (OIDC_ISSUER.startswith("https://") or _is_local):
        raise ImproperlyConfigured("GPUPLAN_OIDC_ISSUER must begin with https://.")
    if not (OIDC_RP_CLIENT_ID and OIDC_RP_CLIENT_SECRET):
        raise ImproperlyConfigured(
            "GPUPLAN_OIDC_ISSUER needs GPUPLAN_OIDC_CLIENT_ID and GPUPLAN_OIDC_CLIENT_SECRET."
        )
