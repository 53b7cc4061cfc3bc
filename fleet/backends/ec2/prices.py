"""What an instance with Linux costs now, in USD an hour."""

import json
import string
from datetime import UTC, datetime
from decimal import Decimal

from fleet.backends.ec2.client import Calls
from fleet.backends.ec2.regions import region_of, zone_of
from fleet.backends.errors import NoCapacity

PRICE_LIST_REGION = "us-east-1"  # One of the few that serve it, for all regions.
PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
}


def spot_price(calls: Calls, instance_type: str, location: str) -> Decimal:
    """Return the price in a zone, or in a region's most expensive zone, since EC2 may choose any."""
    rows = calls.listed(
        region_of(location),
        "describe_spot_price_history",
        "SpotPriceHistory",
        InstanceTypes=[instance_type],
        ProductDescriptions=["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
        StartTime=datetime.now(UTC),  # The last change before it is included.
        **({"AvailabilityZone": location} if zone_of(location) else {}),
    )
    latest = {
        row["AvailabilityZone"]: Decimal(row["SpotPrice"])
        for row in sorted(rows, key=lambda row: row["Timestamp"])
    }
    if not latest:
        raise NoCapacity(f"EC2 does not sell {instance_type} as spot in {location}.")
    return max(latest.values())


def on_demand_price(calls: Calls, instance_type: str, location: str) -> Decimal:
    # Without the zone's letter. A local zone has prices of its own.
    terms = {"instanceType": instance_type, "regionCode": location.rstrip(string.ascii_lowercase)}
    rows = calls.listed(
        PRICE_LIST_REGION,
        "get_products",
        "PriceList",
        service="pricing",
        ServiceCode="AmazonEC2",
        Filters=[
            {"Type": "TERM_MATCH", "Field": field, "Value": value}
            for field, value in (terms | PLAIN_LINUX).items()
        ],
    )
    prices = [
        Decimal(dimension["pricePerUnit"].get("USD", 0))
        for offer in map(json.loads, rows)
        # Capacity Blocks are listed under the same terms.
        if offer["product"]["attributes"].get("marketoption", "OnDemand") == "OnDemand"
        for term in offer["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
        if dimension["unit"] in ("Hrs", "Hours")
    ]
    if not any(prices):
        raise NoCapacity(f"AWS lists no on-demand price for {instance_type} in {location}.")
    return max(prices)
