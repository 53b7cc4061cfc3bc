"""Finds the provider that an invoice means, under any of its usual names."""

from billing.models import Invoice
from core.imports.formats import plain
from core.services.audit import free_slug
from fleet.models import Provider

UNNAMED = "Unnamed provider"
ALIASES = (
    ("AWS", "Amazon Web Services", "Amazon Web Services, Inc.", "Amazon Web Services EMEA SARL", "Amazon"),
    ("Azure", "Microsoft", "Microsoft Azure"),
    ("GCP", "Google Cloud", "Google Cloud Platform", "Google"),
    ("Oracle", "OCI", "Oracle Cloud", "Oracle Cloud Infrastructure"),
)


class Providers:
    """Looks providers up by name, or by one that their invoices had. A new one is stored only by `saved`."""

    def __init__(self) -> None:
        providers = Provider.objects.in_bulk()
        invoices = Invoice.objects.exclude(state=Invoice.State.WITHDRAWN).order_by("pk")
        former = [*invoices.values_list("provider_name", "provider")]
        former += [(each.slug, pk) for pk, each in providers.items()]
        self.known = {plain(name): providers[pk] for name, pk in former if name and pk in providers}
        self.known.pop(plain(UNNAMED), None)  # Once it has a name, it is not that of every unnamed file.
        self.known |= {plain(each.name): each for each in providers.values()}

    def named(self, name: str) -> Provider:
        names = next((names for names in ALIASES if plain(name) in map(plain, names)), (name,))
        found = next(filter(None, (self.known.get(plain(each)) for each in (name, *names))), None)
        return found or self.known.setdefault(plain(names[0]), Provider(name=names[0]))

    def saved(self, name: str) -> Provider:
        if (provider := self.named(name)).pk is None:
            provider.slug = free_slug(provider.name, set(Provider.objects.values_list("slug", flat=True)))
            provider.save()
        return provider
