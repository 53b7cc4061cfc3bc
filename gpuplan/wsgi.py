import gc
import os

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuplan.settings")
application = get_wsgi_application()
# A large plan is a million objects that hold no cycles. By default the collector would go through them all
# several times for one page.
gc.set_threshold(50_000, 20, 50)
