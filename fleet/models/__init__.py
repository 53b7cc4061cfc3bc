from fleet.models.availability import Outage, Reservation
from fleet.models.hardware import FleetDefaults, GpuType, Node, Platform, Pool, Provider, Purchase, Rack, Site
from fleet.models.quotes import Quote

__all__ = [
    "FleetDefaults",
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
    "Site",
]
