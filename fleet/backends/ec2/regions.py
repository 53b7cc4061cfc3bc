"""What a quote's product and location are called at EC2."""

import re
from collections.abc import Iterable

from fleet.backends.errors import NeedsAdmin, NoCapacity
from fleet.backends.interface import Product
from fleet.choices import Purchase

# us-east-1, us-east-1a, us-gov-west-1 or the local zone us-west-2-lax-1a
LOCATION = re.compile(r"(?P<region>[a-z]{2,4}(?:-[a-z]+){1,2}-[0-9]+)(?P<zone>(?:-[a-z]+-[0-9]+)?[a-z])?")
INSTANCE_TYPE = re.compile(r"[a-z][a-z0-9-]*\.[a-z0-9-]+")


def region_of(location: str) -> str:
    """Return the location's region. Empty if it is neither a region nor a zone."""
    return found["region"] if (found := LOCATION.fullmatch(location)) else ""


def zone_of(location: str) -> str:
    return location if region_of(location) not in ("", location) else ""


def regions_of(locations: Iterable[str]) -> list[str]:
    return sorted({region_of(location) for location in locations} - {""})


def require_rentable(product: Product) -> None:
    if product.purchase not in (Purchase.ON_DEMAND, Purchase.SPOT):
        raise NoCapacity("EC2 rents on demand or as spot.")
    if not INSTANCE_TYPE.fullmatch(product.name):
        raise NeedsAdmin(
            f"The quote's product must be an instance type such as p5.48xlarge, not “{product.name}”."
        )
    if not region_of(product.location):
        raise NeedsAdmin(
            f"The site's location must be a region or zone such as us-east-1a, not “{product.location}”."
        )
