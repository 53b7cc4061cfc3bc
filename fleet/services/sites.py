"""Saving and deleting sites. A provider's sites decide where money goes, so only admins change them."""

from datetime import datetime

from django.core.exceptions import PermissionDenied

from core.models import User
from core.services import audit
from fleet.models import Site


def site_save(site: Site, *, by: User | None, now: datetime | None = None) -> Site:
    check_may_change(site, by=by)
    return audit.save(site, by=by, now=now)


def site_delete(site: Site, *, by: User | None, now: datetime | None = None) -> None:
    check_may_change(site, by=by)
    audit.delete(site, by=by, now=now)


def check_may_change(site: Site, *, by: User | None) -> None:
    was_a_providers = Site.objects.filter(pk=site.pk).exclude(provider=None).exists()
    if (site.provider_id or was_a_providers) and by and not by.is_admin:
        raise PermissionDenied("Adding, changing or deleting a provider's site needs the role admin.")
