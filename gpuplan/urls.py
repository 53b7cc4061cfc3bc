from django.contrib.auth.decorators import login_required
from django.urls import include, path, re_path
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.routers import SimpleRouter
from rest_framework.viewsets import ViewSetMixin

from billing.api import disputes, invoices, reports, rules
from billing.views.commitments import commitment_list
from core.api import views as core_api
from core.api.uploads import UploadViewSet
from fleet import api as fleet_api
from gpuplan import search, views
from gpuplan.operations.system import system
from planner import urls as planner

router = SimpleRouter()
VIEWSETS: dict[str, type[ViewSetMixin]] = {
    **planner.VIEWSETS,
    "gpu-types": fleet_api.GpuTypeViewSet,
    "sites": fleet_api.SiteViewSet,
    "pools": fleet_api.PoolViewSet,
    "racks": fleet_api.RackViewSet,
    "outages": fleet_api.OutageViewSet,
    "reservations": fleet_api.ReservationViewSet,
    "providers": fleet_api.ProviderViewSet,
    "quotes": fleet_api.QuoteViewSet,
    "commitments": fleet_api.CommitmentViewSet,
    "windows": fleet_api.WindowViewSet,
    "gpu-aliases": fleet_api.GpuAliasViewSet,
    "exchange-rates": fleet_api.ExchangeRateViewSet,
    "invoices": invoices.InvoiceViewSet,
    "disputes": disputes.DisputeViewSet,
    "rentals": rules.RentalViewSet,
    "bill-rules": rules.BillRuleViewSet,
    "internal-rates": rules.InternalRateViewSet,
    "run-bills": reports.RunBillViewSet,
    "reports": reports.ReportViewSet,
    "closed-months": reports.ClosedMonthViewSet,
    "uploads": UploadViewSet,
    "teams": core_api.TeamViewSet,
    "users": core_api.UserViewSet,
    "tokens": core_api.TokenViewSet,
    "changes": core_api.ChangeViewSet,
    "channels": core_api.ChannelViewSet,
    "notifications": core_api.NotificationViewSet,
}
for prefix, viewset in VIEWSETS.items():
    router.register(prefix, viewset, basename=f"api-{prefix}")

api = [
    *router.urls,
    *planner.API_ROUTES,
    path("fleet-defaults/", fleet_api.FleetDefaultsView.route()),
    path("tolerances/", rules.TolerancesView.route()),
    path("month-mail/", reports.MonthMailView.route()),
    path("installation/", core_api.InstallationView.route()),
    path("me/", core_api.MeView.as_view({"get": "retrieve"})),
    path("schema/", SpectacularAPIView.as_view(), name="api-schema"),
    re_path(r"^(?!.*[^/]$)", views.no_such_route),
]
api_reference = login_required(SpectacularSwaggerSplitView.as_view(url_name="api-schema"))

handler500 = "gpuplan.views.server_error"

urlpatterns = [
    path("healthz", views.health),
    path("readyz", views.readiness),
    path("metrics", views.metrics),
    path("settings/system/", system, name="system"),
    path("api/v1/", include(api)),
    path("api/", api_reference, name="api-reference"),
    path("start/", search.start, name="start"),
    path("search/", search.search, name="search"),
    path("prices/commitments/", commitment_list, name="commitment-list"),
    path("", include("billing.urls")),
    path("", include(planner)),
    path("", include("fleet.urls")),
    path("", include("core.urls")),
]
