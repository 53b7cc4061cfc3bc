from django.urls import path
from rest_framework.viewsets import ViewSetMixin

from planner.simulation import api
from planner.simulation.views import replays, waiting_prices, what_ifs

VIEWSETS: dict[str, type[ViewSetMixin]] = {
    "what-ifs": api.WhatIfViewSet,
    "replays": api.ReplayViewSet,
    "waiting-prices": api.WaitingPricesViewSet,
}

urlpatterns = [
    path("replays/", replays.replay_list, name="replay-list"),
    path("replays/<id:pk>/", replays.replay_page, name="replay"),
    path("replays/<id:pk>/delete/", replays.replay_delete, name="replay-delete"),
    path("settings/rules/waiting/", waiting_prices.waiting_prices_page, name="waiting-prices"),
    path("settings/rules/waiting/replay/", waiting_prices.waiting_prices_ask, name="waiting-prices-ask"),
    path("what-if/", what_ifs.what_if_list, name="what-if-list"),
    path("what-if/<id:pk>/", what_ifs.what_if_page, name="what-if"),
    path("what-if/<id:pk>/delete/", what_ifs.what_if_delete, name="what-if-delete"),
]
