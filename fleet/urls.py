from functools import partial

from django.urls import path
from django.utils import timezone

from core.models import Role
from core.web.pages import RecordPages, singleton_page
from fleet import connection_views, forms, models, selectors, tables, views
from fleet.connection_forms import TeamMappingForm
from fleet.connections import connection_names
from fleet.services import hardware, outages, quotes, reservations, sites
from fleet.services.team_mappings import mapping_save

NEEDS_OWN_POOL = (selectors.own_pools, "pool", "pool of your own")
NEEDS_OWN_SITE = (selectors.own_sites, "site", "site of your own")
NEEDS_PROVIDER_SITE = (selectors.provider_sites, "site", "site of a provider")
BY_BACKEND = {"part": models.Backend}
AdminPages = partial(RecordPages, write_role=Role.ADMIN)

gpu_types = RecordPages(
    "gpu-type",
    models.GpuType.objects.all,
    tables.GpuTypeTable,
    forms.GpuTypeForm,
    search=["name"],
    about="The shipped speeds are assumptions. Replace them with what you measure on your jobs.",
)
site_pages = views.SitePages(
    "site",
    lambda: selectors.usable_sites().select_related("provider"),
    tables.SiteTable,
    forms.SiteForm,
    search=["name", "slug", "provider__name"],
    about="A site is a data centre of your own, or one region of a provider. Only admins edit the latter.",
    save=sites.site_save,
    delete=sites.site_delete,
)
pools = RecordPages(
    "pool",
    selectors.pools_with_sizes,
    tables.PoolTable,
    forms.PoolForm,
    search=["slug", "site__name", "gpu_type__name"],
    about="A pool is GPUs of one type at one site. Rented pools appear by themselves, with their quotes.",
    save=hardware.pool_save,
    delete=hardware.pool_remove,
    delete_label="Remove",
    prerequisite=NEEDS_OWN_SITE,
)
racks = RecordPages(
    "rack",
    lambda: selectors.racks_with_state(timezone.now()),
    tables.RackTable,
    forms.RackForm,
    search=["name", "pool__site__name", "pool__gpu_type__name", "state"],
    about="When a rack fails or is removed, only the jobs on it are interrupted and planned again.",
    save=hardware.rack_save,
    delete=hardware.rack_remove,
    delete_label="Remove",
    prerequisite=NEEDS_OWN_POOL,
)
outage_pages = RecordPages(
    "outage",
    lambda: models.Outage.objects.select_related("rack", "node", "pool__site", "pool__gpu_type"),
    tables.OutageTable,
    forms.OutageForm,
    search=["note", "kind", "rack__name", "pool__slug"],
    about="Maintenance windows and failures take racks out of the plan. "
    "Restricted nodes work but take no planned job, such as those reserved in Slurm or tainted.",
    save=outages.outage_save,
    delete=outages.outage_delete,
    prerequisite=NEEDS_OWN_POOL,
)
reservation_pages = RecordPages(
    "reservation",
    lambda: models.Reservation.objects.select_related("team", "pool__site", "pool__gpu_type"),
    tables.ReservationTable,
    forms.ReservationForm,
    search=["note", "team__name", "pool__slug"],
    about="Reserved GPUs serve only that team's jobs that begin and end inside the window. "
    "Reservations made in Slurm are under Outages.",
    save=reservations.reservation_save,
    prerequisite=NEEDS_OWN_POOL,
)
storage_roots = AdminPages(
    "storage-root",
    lambda: models.StorageRoot.objects.select_related("team"),
    tables.StorageRootTable,
    forms.StorageRootForm,
    search=["location", "team__name"],
    about="The durable places for inputs, checkpoints and outputs. Jobs may name nothing outside them.",
)
team_mappings = AdminPages(
    "team-mapping",
    lambda: models.TeamMapping.objects.select_related("cluster__backend", "backend__cluster", "team"),
    tables.TeamMappingTable,
    TeamMappingForm,
    search=["name", "unix_user", "instance_profile", "team__name", "cluster__name", "backend__name"],
    about=(
        "Jobs in a mapped account or namespace are that team's, and gpuplan launches the team's jobs there. "
        "For observing, a team's short name needs no entry."
    ),
    save=mapping_save,
    prerequisite=(connection_names, "connection", "connection"),
)
providers = AdminPages(
    "provider",
    models.Provider.objects.all,
    tables.ProviderTable,
    forms.ProviderForm,
    search=["name", "slug"],
    about="A provider rents out GPUs. Give it a site for each region, and then add its quotes.",
)
quote_pages = AdminPages(
    "quote",
    lambda: models.Quote.objects.select_related("site", "gpu_type"),
    tables.QuoteTable,
    forms.QuoteForm,
    search=["site__name", "site__provider__name", "gpu_type__name", "purchase", "product"],
    about="Where two quotes for one product overlap, one with weekly hours applies, or else the later.",
    save=quotes.quote_save,
    delete=quotes.quote_withdraw,
    delete_label="Withdraw",
    prerequisite=NEEDS_PROVIDER_SITE,
)
commitments = AdminPages(
    "commitment",
    models.Commitment.objects.all,
    None,
    forms.CommitmentForm,
    search=[],
    about="A job uses a commitment when it fits inside it, in GPUs and in time.",
    save=quotes.commitment_save,
    delete=quotes.commitment_delete,
    prerequisite=NEEDS_PROVIDER_SITE,
)
aliases = AdminPages(
    "gpu-alias",
    models.GpuAlias.objects.all,
    tables.GpuAliasTable,
    forms.GpuAliasForm,
    search=["alias", "gpu_name"],
    about="Maps providers' names to GPU types in later uploads. Makers and form factors are ignored.",
)
windows = AdminPages(
    "window",
    models.Window.objects.all,
    tables.WindowTable,
    forms.WindowForm,
    search=["name"],
    about="A job can be limited to a window: it pauses when the window closes, and goes on in the next.",
)
rates = AdminPages(
    "rate",
    models.ExchangeRate.objects.all,
    None,
    forms.ExchangeRateForm,
    search=[],
    about="Runs that have begun and months that are closed keep the rates that they have.",
)
defaults = singleton_page(
    models.FleetDefaults,
    forms.FleetDefaultsForm,
    role=Role.PLANNER,
    about="Defaults for new sites, racks and quotes, and two rules for all quotes.",
)

urlpatterns = [
    *gpu_types.urls("fleet/gpu-types"),
    *site_pages.urls("fleet/sites"),
    *pools.urls("fleet/pools"),
    path("fleet/pools/repairs/", views.pool_repairs, name="pool-repairs"),
    path("fleet/pools/<id:pk>/repair/", views.repair_pool, name="pool-repair"),
    *racks.urls("fleet/racks"),
    path("fleet/racks/<id:pk>/fail/", views.fail_rack, name="rack-fail"),
    path("fleet/racks/<id:pk>/repair/", views.repair_rack, name="rack-repair"),
    *outage_pages.urls("fleet/outages"),
    *reservation_pages.urls("fleet/reservations"),
    path("fleet/clusters/", connection_views.connection_list, name="connection-list"),
    path("fleet/clusters/add/", connection_views.edit, name="connection-add"),
    path("fleet/clusters/<id:pk>/", connection_views.edit, name="cluster-edit"),
    path("fleet/clusters/<id:pk>/delete/", connection_views.remove, name="cluster-delete"),
    path("launches/back-ends/<id:pk>/", connection_views.edit, BY_BACKEND, name="backend-edit"),
    path("launches/back-ends/<id:pk>/delete/", connection_views.remove, BY_BACKEND, name="backend-delete"),
    *storage_roots.urls("launches/storage-roots"),
    *team_mappings.urls("launches/team-mappings"),
    path("prices/", views.price_list, name="price-list"),
    path("prices/regions/", views.region_list, name="region-list"),
    path("prices/regions/<id:pk>/allow/", views.allow_region, name="region-allow"),
    path("prices/rates/", views.rate_list, name="rate-list"),
    *rates.urls("prices/rates"),
    *commitments.urls("prices/commitments"),
    *aliases.urls("prices/aliases"),
    *windows.urls("prices/windows"),
    *providers.urls("prices/providers"),
    *quote_pages.urls("prices/quotes"),
    path("settings/fleet-defaults/", defaults, name="fleet-defaults"),
]
