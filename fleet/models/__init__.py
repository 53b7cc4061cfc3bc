from fleet.choices import Platform, Purchase
from fleet.models.availability import Outage, Reservation, Window
from fleet.models.backends import Backend, StorageRoot
from fleet.models.clusters import Cluster
from fleet.models.commitments import Commitment
from fleet.models.hardware import FleetDefaults, GpuAlias, GpuType, Node, Pool, Provider, Rack, Site
from fleet.models.quotes import ExchangeRate, Quote, SpotHistory, Unit
from fleet.models.sharing import SharedNodes
from fleet.models.tenancies import Account, TeamMapping, TeamPrefix, Tenancy

__all__ = [
    "Account",
    "Backend",
    "Cluster",
    "Commitment",
    "ExchangeRate",
    "FleetDefaults",
    "GpuAlias",
    "GpuType",
    "Node",
    "Outage",
    "Platform",
    "Pool",
    "Provider",
    "Purchase",
    "Quote",
    "Rack",
    "Reservation",
    "SharedNodes",
    "Site",
    "SpotHistory",
    "StorageRoot",
    "TeamMapping",
    "TeamPrefix",
    "Tenancy",
    "Unit",
    "Window",
]
