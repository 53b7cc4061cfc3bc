"""The RunInstances request for an order, with its tags and disks."""

import json
import shlex
from typing import Any

from fleet.backends.ec2.client import Calls
from fleet.backends.ec2.regions import require_rentable, zone_of
from fleet.backends.ec2.user_data import MAX_BYTES, stops_at_shutdown, user_data
from fleet.backends.errors import NeedsAdmin
from fleet.backends.interface import BackendConfig, Order, installation_id_of
from fleet.choices import Purchase

KEY_TAG, INSTALLATION_TAG = "gpuplan-key", "gpuplan-mark"


def run_instances(order: Order, config: BackendConfig) -> dict[str, Any]:
    product = order.product
    require_rentable(product)
    if not config.launch_template:
        raise NeedsAdmin("EC2 needs a launch template, for the image and the network.")
    tags = {"Name": order.key, KEY_TAG: order.key, INSTALLATION_TAG: installation_id_of(order.key)}
    tags |= {"gpuplan-job": str(order.job_id), "gpuplan-team": order.team}  # Bills are matched by these.
    request = {
        "LaunchTemplate": {"LaunchTemplateName": config.launch_template},
        "InstanceType": product.name,
        "MinCount": order.machines,
        "MaxCount": order.machines,
        "ClientToken": order.key,
        "InstanceInitiatedShutdownBehavior": "stop" if stops_at_shutdown(order) else "terminate",
        "MetadataOptions": {
            "HttpEndpoint": "enabled",
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 2,
        },
        "TagSpecifications": tag_specifications(tags),
        "UserData": user_data(order, config),
    }
    if order.identity:
        request["IamInstanceProfile"] = {"Name": order.identity}
    if zone := zone_of(product.location):
        request["Placement"] = {"AvailabilityZone": zone}
    if product.purchase == Purchase.SPOT:
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if order.max_usd_per_hour:
            options["MaxPrice"] = order.max_usd_per_hour
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    return request


def tag_specifications(tags: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {"ResourceType": kind, "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
        for kind in ("instance", "volume")
    ]


def as_script(region: str, request: dict[str, Any]) -> str:
    # The user data goes apart, where the AWS CLI is sure to encode it once.
    rest = {key: value for key, value in request.items() if key != "UserData"}
    packing, data = "", shlex.quote(request["UserData"])
    if len(request["UserData"].encode()) > MAX_BYTES:
        packing = f'data=$(mktemp) && trap \'rm "$data"\' EXIT\nprintf %s {data} | gzip -9 >"$data"\n'
        data = '"fileb://$data"'
    return (
        "#!/bin/sh\n"
        "# Rents instances. Check afterwards that they have been terminated.\n"
        "# The disks are the launch template's.\n"
        f"{packing}aws ec2 run-instances --region {shlex.quote(region)} \\\n"
        f"  --cli-input-json {shlex.quote(json.dumps(rest, indent=2))} \\\n"
        f"  --user-data {data}\n"
    )


def default_template(calls: Calls, region: str, name: str) -> dict[str, Any]:
    versions = calls.call(
        region,
        "describe_launch_template_versions",
        LaunchTemplateName=name,
        Versions=["$Default"],
        ResolveAlias=True,  # The AMI may be given as a parameter of Systems Manager.
    )
    if not versions["LaunchTemplateVersions"]:
        raise NeedsAdmin(f"The launch template {name} in {region} has no default version.")
    return dict(versions["LaunchTemplateVersions"][0].get("LaunchTemplateData", {}))


def enlarged_disks(calls: Calls, region: str, name: str, added_gb: int) -> list[dict[str, Any]]:
    """Return the launch template's volumes with a larger root volume, which holds the container's data."""
    template = default_template(calls, region, name)
    image_id = template.get("ImageId")
    images = calls.call(region, "describe_images", ImageIds=[image_id])["Images"] if image_id else []
    if not images:
        raise NeedsAdmin(f"The launch template {name} in {region} names no AMI that exists.")
    device = images[0].get("RootDeviceName")
    of_image = {each.get("DeviceName"): each for each in images[0].get("BlockDeviceMappings", ())}
    disks = {each.get("DeviceName"): each for each in template.get("BlockDeviceMappings", ())}
    root = disks.get(device, {}).get("Ebs", {})
    if not (size := root.get("VolumeSize") or of_image.get(device, {}).get("Ebs", {}).get("VolumeSize")):
        raise NeedsAdmin(f"The AMI of the launch template {name} in {region} has no EBS root volume.")
    volume = root | {"VolumeSize": size + added_gb, "DeleteOnTermination": True}
    disks[device] = {"DeviceName": device, "Ebs": volume}
    return list(disks.values())
