"""The REST API and its OpenAPI description."""

from gpuplan.settings.base import whole_number

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "core.api.authentication.BearerAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["core.api.policies.HasRole"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["core.api.policies.BoundedJSONParser", "rest_framework.parsers.FormParser"],
    "DEFAULT_FILTER_BACKENDS": ["core.api.policies.FilterBackend", "core.api.policies.SearchFilter"],
    "DEFAULT_PAGINATION_CLASS": "core.api.policies.Pagination",
    "DEFAULT_THROTTLE_CLASSES": ["core.api.authentication.TokenThrottle"],
    "DEFAULT_THROTTLE_RATES": {"token": f"{whole_number('GPUPLAN_API_CALLS_PER_MINUTE', 1200)}/min"},
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "core.api.errors.handle_exception",
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "gpuplan API",
    "DESCRIPTION": "Send `Authorization: Bearer TOKEN`. Create a token on your account page.",
    "VERSION": "1",
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SERVE_INCLUDE_SCHEMA": False,
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {
        "JobStateEnum": "planner.states.JobState.choices",
        "RunStateEnum": "planner.states.RunState.choices",
        "InvoiceStateEnum": "billing.models.invoices.Invoice.State",
        "DisputeStateEnum": "billing.states.DisputeState",
        "MachineStatusEnum": "billing.states.Status",
        "ChargeKindEnum": "fleet.expected_charges.ChargeKind",
        "SchedulerEnum": "fleet.models.clusters.Cluster.Kind",
        "BackendKindEnum": "fleet.backends.registry.kind_choices",
        "LaunchStateEnum": "planner.dispatch.models.Launch.State",
        "TopUpStateEnum": "planner.teams.models.TopUp.State",
        "ReplayStateEnum": "planner.simulation.models.Replay.State",
        "RentedEnum": "fleet.models.quotes.RENTED",
        "PurchaseEnum": "fleet.choices.Purchase.choices",
        "KindEnum": "planner.states.Kind.choices",
    },
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "/static/logo.svg",
}
