from django.urls import include, path

from planner.advice import urls as advice
from planner.capacity import urls as capacity
from planner.clusters import urls as clusters
from planner.dashboard import urls as dashboard
from planner.dispatch import urls as dispatch
from planner.jobs import urls as jobs
from planner.logs import urls as logs
from planner.plans import urls as plans
from planner.runs import urls as runs
from planner.sharing import urls as sharing
from planner.simulation import urls as simulation
from planner.teams import urls as teams
from planner.usage import urls as usage

FEATURES = (
    *(jobs, plans, runs, dashboard, teams, clusters, advice, dispatch, logs),
    *(usage, sharing, simulation, capacity),
)
VIEWSETS = {prefix: viewset for feature in FEATURES for prefix, viewset in feature.VIEWSETS.items()}
API_ROUTES = [*plans.API_ROUTES, *dispatch.API_ROUTES, *logs.API_ROUTES, *sharing.API_ROUTES]

urlpatterns = [path("", include(feature)) for feature in FEATURES]
