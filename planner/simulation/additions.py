"""Finds the GPU type and the site that a what-if or a replay names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from fleet.models import FleetDefaults, GpuType, Site
from fleet.snapshot import Fleet, SiteSnapshot
from planner.scheduling.added_gpus import GpuModel, new_site

AnySite = TypeVar("AnySite", Site, SiteSnapshot)


def gpu_model(gpu_type: GpuType) -> GpuModel:
    return GpuModel(gpu_type.name, gpu_type.memory_gb or 0, gpu_type.platform, gpu_type.speed or 1)


def site_named(name: str, sites: Iterable[AnySite]) -> AnySite | None:
    """By its name or its short name, in any letter case."""
    wanted = name.strip().casefold()
    return next((site for site in sites if wanted in (site.name.casefold(), site.slug.casefold())), None)


def site_fault(site: Site | SiteSnapshot | None, *, is_bought: bool) -> str:
    """Why GPUs cannot be added there in that way. Empty if they can, as at any new site."""
    if site is None:
        return ""
    is_own = site.provider_id is None if isinstance(site, Site) else site.is_own
    if is_bought and not is_own:
        return f"{site.name} is a provider's site. Bought GPUs need an own site, or a new name."
    if is_own and not is_bought:
        return f"{site.name} is your own site. Rented GPUs need a provider's site, or a new name."
    return ""


def site_in(fleet: Fleet, name: str, *, is_bought: bool, region: str = "") -> SiteSnapshot:
    """The fleet's site of that name, or a new one as its form would make it. Raises ValueError."""
    known = site_named(name, fleet.sites.values())
    if fault := site_fault(known, is_bought=is_bought):
        raise ValueError(fault)
    if known:
        return known
    defaults = FleetDefaults.load()
    minutes = defaults.own_copy_minutes if is_bought else defaults.cloud_copy_minutes
    return replace(
        new_site(name, minutes, is_own=is_bought), bandwidth_gbit=Site().bandwidth_gbit, region=region
    )
