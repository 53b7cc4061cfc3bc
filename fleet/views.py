from dataclasses import replace

from django import forms
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone
from django_tables2 import RequestConfig

from core.errors import Conflict
from core.locks import writing
from core.models import Role
from core.services import audit
from core.text import count
from core.web.access import SignedIn, button, needs, require
from core.web.confirmation import confirm
from core.web.pages import PAGE_SIZE, RecordPages, list_page, searched
from fleet.comparison import price_curves, price_rows
from fleet.forms import OwnSiteForm
from fleet.models import ExchangeRate, GpuType, Pool, Quote, Rack, Site
from fleet.models.quotes import RENTED
from fleet.selectors import active_pools, active_racks, provider_sites
from fleet.services import placeholders
from fleet.services.outages import rack_fail, rack_repair
from fleet.services.sites import check_may_change
from fleet.signals import failure_asked
from fleet.tables import OwnSiteTable, PriceTable, RateTable, RegionTable

MAX_CURVES = 8


@button(Role.PLANNER)
def fail_rack(request: SignedIn, pk: int) -> str:
    with writing(Rack, pk):
        rack = get_object_or_404(active_racks(), pk=pk)
        gpus = count(rack.num_gpus, "GPU")
        effects = [f"{rack.pool} is without these {gpus} until the rack is back in service."]
        for _, sentences in failure_asked.send(Rack, instance=rack):
            effects += sentences or ()
        confirm(request, f"Mark {rack} as failed?", effects, button="Mark as failed")
        rack_fail(rack, by=request.user, now=timezone.now())
    return f"{rack} is marked as failed. Its jobs are being planned again."


@button(Role.PLANNER)
def repair_rack(request: SignedIn, pk: int) -> str:
    with writing(Rack, pk):
        rack = get_object_or_404(active_racks(), pk=pk)
        rack_repair(rack, by=request.user, now=timezone.now())
    return f"{rack} is back in service."


@needs(Role.PLANNER)
def pool_repairs(request: SignedIn) -> HttpResponse:
    return render(request, "fleet/pool_repairs.html", {"repairs": placeholders.repairs()})


@button(Role.PLANNER)
def repair_pool(request: SignedIn, pk: int) -> str:
    with writing(Pool, pk):
        pool, now = get_object_or_404(active_pools(), pk=pk), timezone.now()
        repair = placeholders.repair_of(pool)
        if not repair.surplus:
            return f"{pool} counts no GPU twice."
        if "keep" in request.POST:
            placeholders.pool_keep_size(pool, by=request.user, now=now)
            return f"{pool} keeps its {repair.gpus_before:,} GPUs."
        if request.POST.get("gpus") != str(repair.gpus_after):
            raise Conflict(f"Nothing was done, because {pool} has changed. Check it again.", code="changed")
        placeholders.pool_repair(pool, by=request.user, now=now)
    return f"{pool} has {repair.gpus_after:,} GPUs."


class PriceFilter(forms.Form):
    gpu_type = forms.ModelChoiceField(
        GpuType.objects.all(), required=False, empty_label="All GPU types", label="GPU type"
    )
    purchase = forms.ChoiceField(choices=[("", "On demand and spot"), *RENTED], required=False)


@needs(Role.PLANNER)
def price_list(request: SignedIn) -> HttpResponse:
    now = timezone.now()
    form = PriceFilter(request.GET)
    form.is_valid()
    quotes = Quote.objects.filter(**{name: value for name, value in form.cleaned_data.items() if value})
    if (pk := request.GET.get("quote", "")).isdecimal() and len(pk) < 18:
        quotes = quotes.filter(**get_object_or_404(Quote, pk=pk).pool_lookup)
    quotes = searched(quotes, request, ["site__name", "site__provider__name", "gpu_type__name", "product"])
    table = PriceTable(price_rows(quotes, now))
    RequestConfig(request, paginate={"per_page": PAGE_SIZE}).configure(table)
    curves = price_curves([row.record for row in table.paginated_rows][:MAX_CURVES], now)
    unknown = GpuType.objects.filter(speed=None)
    context = {"table": table, "filter": form, "curves": curves, "unknown": unknown}
    return render(request, "fleet/prices.html", context)


@needs(Role.PLANNER)
def region_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        provider_sites().select_related("provider").annotate(num_quotes=Count("quotes")).order_by("name"),
        RegionTable,
        search=["name", "provider__name", "location"],
        hide=() if request.user.is_admin else ("actions",),
        title="Regions",
        about="GPUs are rented only where both the provider and the region are allowed.",
    )


@button(Role.ADMIN)
def allow_region(request: SignedIn, pk: int) -> str:
    """Allowing a region allows its provider too."""
    with writing(Site, pk):
        site = get_object_or_404(provider_sites(), pk=pk)
        site.is_allowed = "allow" in request.POST
        audit.save(site, by=request.user)
        if site.is_allowed and site.provider:
            site.provider.is_allowed = True
            audit.save(site.provider, by=request.user)
    return f"{site} {'may be used' if site.is_allowed else 'is no longer used for new jobs'}."


@needs(Role.PLANNER)
def rate_list(request: SignedIn) -> HttpResponse:
    return list_page(
        request,
        ExchangeRate.objects.all(),
        RateTable,
        search=["currency", "day"],
        title="Exchange rates",
        about=(
            "Prices in other currencies are planned at the latest of these "
            "rates, and a run keeps the one it began with."
        ),
        template="fleet/rates.html",
        hide=() if request.user.is_admin else ("actions",),
        edit_view="rate-edit",
        add_url=f"{reverse('files')}?kind=rates" if request.user.is_admin else "",
        add_label="Upload rates",
    )


class SitePages(RecordPages):
    """A planner sees all sites, and is offered only the own ones to change."""

    def show_list(self, request: SignedIn) -> HttpResponse:
        return RecordPages.show_list(self._for(request), request)

    def edit(self, request: SignedIn, pk: int | None = None) -> HttpResponse:
        if pk is not None:
            check_may_change(get_object_or_404(self.rows(), pk=pk), by=request.user)
        if request.POST.get("provider"):  # Otherwise it would be saved as an own site.
            require(request.user, Role.ADMIN)
        return RecordPages.edit(self._for(request), request, pk)

    def remove(self, request: SignedIn, pk: int) -> str:
        check_may_change(get_object_or_404(self.rows(), pk=pk), by=request.user)
        return super().remove(request, pk)

    def _for(self, request: SignedIn) -> RecordPages:
        return self if request.user.is_admin else replace(self, form=OwnSiteForm, table=OwnSiteTable)
