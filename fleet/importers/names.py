"""Finds the GPU types, providers and sites that a file means. New ones stay unsaved until `save`."""

import re

from core.imports.formats import plain
from core.imports.report import Report
from core.services.audit import free_slug
from core.text import sample
from fleet.backends.cluster_state import UNKNOWN_TYPE
from fleet.importers.cards import Card, card_in
from fleet.models import FleetDefaults, GpuAlias, GpuType, Platform, Provider, Site
from fleet.sharing.mig import is_same_card

# For names that `cards` does not know: words that do not tell one card from another. PCIe and NVL do.
NOISE = re.compile(r"nvidia|tesla|geforce|amd|instinct|oam|gpu|shared|tensor|core|sxm\d?|hbm\d?e?")
MEMORY = re.compile(r"(?<![a-z0-9.])(\d{1,3}) ?gi?b?\b|(?<=sxm )(\d\d)$|(?<=pcie )(\d\d)$")


class GpuNames:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.types = {plain(gpu_type.name): gpu_type for gpu_type in GpuType.objects.all()}
        self.aliases = {plain(alias.alias): alias for alias in GpuAlias.objects.all()}
        self.found: dict[tuple[str, int | None], GpuType] = {}

    def instance_gpus(self, name: str) -> int | None:
        alias = self.aliases.get(plain(name))
        return alias.instance_gpus if alias else None

    def gpu_type(self, name: str, memory_gb: int | None = None) -> GpuType:
        if (name, memory_gb) not in self.found:
            gpu_type = self.found[name, memory_gb] = self._find(name, memory_gb or None)
            if plain(gpu_type.name) != plain(name):
                size = f" with {memory_gb} GB" if memory_gb else ""
                self.report.note(f"“{name}”{size} is taken as {gpu_type}.")
        return self.found[name, memory_gb]

    def note_unknown(self) -> None:
        if unknown := sorted({each.name for each in self.found.values() if each.speed is None}):
            names = sample(unknown if len(unknown) < 13 else unknown[:10], len(unknown))
            note = f"Not planned on until they have a speed, under GPU types: {names}."
            self.report.notes = {note: None, **self.report.notes}

    def save(self) -> None:
        GpuType.objects.bulk_create(gpu_type for gpu_type in self.types.values() if gpu_type.pk is None)

    def _find(self, name: str, memory_gb: int | None) -> GpuType:
        if name == UNKNOWN_TYPE:  # A speed lets it have runs. Its memory keeps off jobs that need any.
            return self.types.setdefault(plain(name), GpuType(name=name, memory_gb=1, speed=1))
        name = self._unaliased(name)
        if (exact := self.types.get(plain(name))) and _has_memory(exact, memory_gb):
            return exact
        base, stated = _split(name)
        if card := card_in(name):
            base, stated = self._name_of(card, base), _real_memory(card, memory_gb)
            if (unreal := memory_gb or card.named_gb) and not card.real_size(unreal):
                self.report.note(f"No {base} has {unreal:,} GB, so that figure is not used.")
            memory_gb = None
        memory_gb = memory_gb or stated
        base, stated = _split(self._unaliased(f"{base} {memory_gb}GB", self._unaliased(base)))
        memory_gb = memory_gb or stated
        sized = f"{base[:40]} {memory_gb}GB"
        if memory_gb and (found := self.types.get(plain(sized))):
            return found
        found = self.types.get(plain(base))
        only_size = card.sizes[0] if card and len(card.sizes) == 1 else None
        if found and (_has_memory(found, memory_gb) or (only_size and not found.memory_gb)):
            return found
        new = GpuType(name=sized if found else base, memory_gb=memory_gb or only_size)
        new.platform = found.platform if found else _guess_platform(name)
        return self.types.setdefault(plain(new.name), new)

    def _name_of(self, card: Card, as_written: str) -> str:
        """A spelling that has been given an alias or a speed here is meant as it is."""
        own = self.types.get(plain(as_written))
        if plain(as_written) in self.aliases or (own and own.speed is not None):
            return as_written
        return f"{_split(card.model)[0]} {card.board}".strip()

    def _unaliased(self, name: str, otherwise: str = "") -> str:
        alias = self.aliases.get(plain(name))
        return alias.gpu_name if alias else otherwise or name


def _real_memory(card: Card, stated_gb: int | None) -> int | None:
    return card.real_size(stated_gb) or card.real_size(card.named_gb)


def _has_memory(gpu_type: GpuType, memory_gb: int | None) -> bool:
    return not memory_gb or is_same_card(gpu_type.memory_gb or 0, memory_gb)


def _guess_platform(name: str) -> Platform:
    if re.search(r"intel|gaudi|ascend", name.lower()):
        return Platform.OTHER
    return Platform.ROCM if re.search(r"amd|instinct|radeon|^mi\d", name.lower()) else Platform.CUDA


def _split(name: str) -> tuple[str, int | None]:
    """`NVIDIA A100-SXM4-40GB` is A100, with 40 GB."""
    text = " ".join(re.split(r"[-_\s()]+", name.lower())).strip()
    memory = None if " mig " in text else MEMORY.search(text)
    words = (text.replace(memory[0], " ") if memory else text).split()
    kept = [word for word in words if not NOISE.fullmatch(word)] or words or [name]
    spelt = [word.title() if word.isalpha() and len(word) > 4 else word.upper() for word in kept]
    spelt = ["PCIe" if word == "PCIE" else word for word in spelt]
    return " ".join(spelt)[:50], int(next(filter(None, memory.groups()))) if memory else None


class SiteNames:
    def __init__(self) -> None:
        self.copy_minutes = FleetDefaults.load().cloud_copy_minutes
        providers = Provider.objects.all()
        self.providers = {plain(name): each for each in providers for name in (each.slug, each.name)}
        self.provider_slugs = {each.slug for each in providers}
        self.sites = list(Site.objects.select_related("provider"))
        self.names = {site.name for site in self.sites}
        self.slugs = {site.slug for site in self.sites}
        self.by_location = {
            (plain(site.provider.name), plain(name)): site
            for site in self.sites
            if site.provider
            for name in (site.slug, site.name, site.location or site.name)
        }
        self.seen: dict[str, Site] = {}

    def rented_site_named(self, location: str) -> Site | None:
        """Return the only stored site of any provider that has this name, for a row without a provider."""
        wanted = plain(location)
        named = {site for (_, name), site in self.by_location.items() if name == wanted and site.pk}
        return named.pop() if len(named) == 1 else None

    def rented_site(self, provider_name: str, location: str, *, allowed: bool) -> Site:
        """Find or prepare a site. Without a location it is the provider's only one, or named after it."""
        provider = self.providers.get(plain(provider_name))
        if provider is None:
            slug = free_slug(provider_name, self.provider_slugs)
            provider = Provider(name=provider_name, slug=slug, is_allowed=allowed)
            self.providers[plain(provider_name)] = provider
        key = (plain(provider.name), plain(location or provider.name))
        if key not in self.by_location:
            theirs = [site for site in self.sites if site.provider_id and site.provider_id == provider.pk]
            is_only = len(theirs) == 1 and not location
            self.by_location[key] = theirs[0] if is_only else self._new(provider, location, allowed)
        site = self.by_location[key]
        return self.seen.setdefault(site.name, site)

    def save(self, *, allow: bool) -> None:
        Provider.objects.bulk_create(each for each in self.providers.values() if each.pk is None)
        Site.objects.bulk_create(site for site in self.seen.values() if site.pk is None)
        if allow:
            Site.objects.filter(name__in=self.seen).update(is_allowed=True)
            Provider.objects.filter(sites__name__in=self.seen).update(is_allowed=True)

    def _new(self, provider: Provider, location: str, allowed: bool) -> Site:
        name = f"{provider.name} {location}".strip()[:90]
        while name in self.names:
            name += " (rented)" if len(name) < 90 else "+"
        self.names.add(name)
        site = Site(name=name, provider=provider, location=location, is_allowed=allowed)
        site.slug = free_slug(name, self.slugs)
        site.copy_minutes = self.copy_minutes
        return site
