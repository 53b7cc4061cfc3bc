"""Tests an account's set-up, and starts nothing."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from fleet.backends.ec2.client import Calls
from fleet.backends.ec2.instances import INSTALLATION_TAG, default_template, tag_specifications
from fleet.backends.ec2.parse import inventory
from fleet.backends.ec2.prices import on_demand_price, spot_price
from fleet.backends.ec2.regions import region_of, regions_of
from fleet.backends.errors import BackendError, NoCapacity
from fleet.backends.interface import BackendConfig, Finding

SAMPLE_TYPE = "g4dn.xlarge"  # the GPU instance that most regions have


def findings(calls: Calls, config: BackendConfig) -> Iterator[Finding]:
    def attempt(check: Callable[[Calls, str, BackendConfig], Finding], region: str) -> Finding:
        try:
            return check(calls, region, config)
        except BackendError as error:
            return Finding(False, str(error))

    for location in config.locations:
        if not region_of(location):
            yield Finding(False, f"The location “{location}” is neither a region nor a zone of AWS.")
    if not config.locations:
        yield Finding(False, "This connection has no pool yet, so there is no region to test.")
    regions = regions_of(config.locations)
    for region in regions:
        yield (access := attempt(_check_access, region))
        if access.is_fine:
            yield from (attempt(check, region) for check in (_check_launch, _check_prices, _check_volumes))
    if config.identities and regions:
        yield attempt(_check_roles, regions[0])


def _check_access(calls: Calls, region: str, config: BackendConfig) -> Finding:
    return Finding(True, f"EC2 answers in {region}. GPU instances: {len(inventory(calls, region))}.")


def _check_launch(calls: Calls, region: str, config: BackendConfig) -> Finding:
    if not (name := config.launch_template):
        return Finding(False, "EC2 needs a launch template, for the image and the network.")
    template = default_template(calls, region, name)
    if not template.get("ImageId"):
        return Finding(False, f"The launch template {name} in {region} names no AMI.")
    disks = [each.get("Ebs", {}) for each in template.get("BlockDeviceMappings", ())]
    if template.get("DisableApiTermination") or template.get("DisableApiStop"):
        return Finding(False, f"The launch template {name} in {region} protects instances from release.")
    if any(disk.get("DeleteOnTermination") is False for disk in disks):
        return Finding(False, f"The launch template {name} in {region} leaves volumes behind.")
    calls.call(
        region,
        "run_instances",
        DryRun=True,
        LaunchTemplate={"LaunchTemplateName": name},
        InstanceType=template.get("InstanceType", SAMPLE_TYPE),
        MinCount=1,
        MaxCount=1,
        TagSpecifications=tag_specifications({INSTALLATION_TAG: config.installation_id}),
    )
    return Finding(True, f"A dry run with the launch template {name} succeeds in {region}.")


def _check_roles(calls: Calls, region: str, config: BackendConfig) -> Finding:
    """Check that no two teams' instance profiles hold the same role."""
    teams: dict[str, str] = {}
    for team, name in config.identities.items():
        answer = calls.call(region, "get_instance_profile", service="iam", InstanceProfileName=name)
        if not (roles := answer["InstanceProfile"]["Roles"]):
            return Finding(False, f"The instance profile {name} has no role.")
        role = roles[0]["RoleName"]
        if teams.setdefault(role, team) != team:
            return Finding(
                False, f"The teams {teams[role]} and {team} share the role {role}, and its secrets."
            )
    return Finding(True, "Each team's instance profile has a role of its own.")


def _check_prices(calls: Calls, region: str, config: BackendConfig) -> Finding:
    for price in (spot_price, on_demand_price):
        with suppress(NoCapacity):  # That is an answer too.
            price(calls, SAMPLE_TYPE, region)
    return Finding(True, f"Spot and on-demand prices can be read for {region}.")


def _check_volumes(calls: Calls, region: str, config: BackendConfig) -> Finding:
    filters = [
        {"Name": f"tag:{INSTALLATION_TAG}", "Values": [config.installation_id]},
        {"Name": "status", "Values": ["available"]},
    ]
    if left := calls.listed(region, "describe_volumes", "Volumes", Filters=filters):
        ids = ", ".join(volume["VolumeId"] for volume in left)
        return Finding(False, f"Volumes in {region} have outlived their instances, and are billed: {ids}.")
    return Finding(True, f"No volume is left behind in {region}.")
