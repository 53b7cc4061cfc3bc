import atexit
import os
import shutil
import tempfile

os.environ["GPUPLAN_HOME"] = tempfile.mkdtemp(prefix="gpuplan-tests-")
atexit.register(shutil.rmtree, os.environ["GPUPLAN_HOME"], ignore_errors=True)
for name in ("DATABASE_URL", "CELERY_BROKER_URL", "EMAIL_URL", "GPUPLAN_DEMO"):
    os.environ.pop(name, None)

from gpuplan.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # Otherwise each test client indexes the static files anew.
