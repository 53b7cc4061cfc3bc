"""Rents an order's instances with one call: all of them, or none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from fleet.backends.ec2.client import AlreadyLaunched, Aws, Calls
from fleet.backends.ec2.healthcheck import findings
from fleet.backends.ec2.instances import KEY_TAG, as_script, enlarged_disks, run_instances
from fleet.backends.ec2.parse import find_instances, inventory, is_spot, key_of, state_of, worker_of
from fleet.backends.ec2.prices import on_demand_price, spot_price
from fleet.backends.ec2.regions import region_of, regions_of, require_rentable
from fleet.backends.ec2.user_data import packed
from fleet.backends.errors import NeedsAdmin, Refusal
from fleet.backends.interface import (
    Backend,
    BackendConfig,
    Finding,
    Order,
    Product,
    Worker,
    WorkerState,
    not_ours,
)
from fleet.choices import Purchase


class Ec2Backend(Backend):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.aws = Aws(config.profile)
        self.regions = regions_of(config.locations)

    def request(self, order: Order) -> dict[str, Any]:
        """`launch` also adds the job's disk sizes to the root volume, which it must look up."""
        return {
            "region": region_of(order.product.location),
            "RunInstances": run_instances(order, self.config),
        }

    def by_hand(self, order: Order) -> tuple[str, str]:
        return ".sh", as_script(region_of(order.product.location), run_instances(order, self.config))

    def launch(self, order: Order) -> Sequence[Worker]:
        region, request = region_of(order.product.location), run_instances(order, self.config)
        self.require_releasable(order)
        if region not in self.regions:
            raise NeedsAdmin(f"No pool of this connection is in {region}, so nothing would watch it there.")
        with self.aws.operation() as calls:
            # AWS does not say how long it remembers a token. The tag lasts as long as the instance.
            instances = _launched(calls, region, order) or _run(calls, region, order, request)
            workers = [replace(worker_of(calls, region, each), key=order.key) for each in instances]
        return sorted(workers, key=lambda worker: worker.rank)

    def workers(self) -> Sequence[Worker]:
        with self.aws.operation() as calls:
            # All lists come first, so that slow prices cannot use up their time.
            found = [(region, each) for region in self.regions for each in inventory(calls, region)]
            return [worker_of(calls, region, instance) for region, instance in found]

    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        if not self.owns(worker.key):
            raise not_ours(worker.id)
        known = region_of(worker.product.location) if worker.product else ""
        with self.aws.operation() as calls:
            for region in [known] if known else self.regions:
                for instance in find_instances(calls, region, "instance-id", worker.id):
                    if (state := state_of(instance)) is WorkerState.GONE:
                        return
                    if not self.owns(key_of(instance)):
                        raise not_ours(worker.id)
                    if not keep_disks or is_spot(instance):
                        calls.call(region, "terminate_instances", InstanceIds=[worker.id])
                    elif state not in (WorkerState.STOPPING, WorkerState.STOPPED):
                        calls.call(region, "stop_instances", InstanceIds=[worker.id])
                    return

    def log_of(self, worker: Worker, order: Order) -> Mapping[int, bytes]:
        """Read the console, to which cloud-init copies what the user data prints."""
        # EC2 posts the console's output only when an instance starts or stops, unless asked for the latest.
        is_up, region = worker.state == WorkerState.RUNNING, region_of(order.product.location)
        with self.aws.operation() as calls:
            answer = calls.call(region, "get_console_output", InstanceId=worker.id, Latest=is_up)
        return {worker.rank: answer.get("Output", "").encode()}

    def price(self, product: Product) -> Decimal | None:
        require_rentable(product)
        with self.aws.operation() as calls:
            price = spot_price if product.purchase == Purchase.SPOT else on_demand_price
            return price(calls, product.name, product.location)

    def run_checks(self) -> Iterator[Finding]:
        with self.aws.operation() as calls:
            yield from findings(calls, self.config)


def _launched(calls: Calls, region: str, order: Order) -> list[dict[str, Any]]:
    return find_instances(calls, region, f"tag:{KEY_TAG}", order.key)


def _run(calls: Calls, region: str, order: Order, request: dict[str, Any]) -> list[dict[str, Any]]:
    if not order.identity:  # It would get the template's role, which is every team's.
        raise NeedsAdmin(f"The team {order.team} has no instance profile.")
    request = request | {"UserData": packed(request["UserData"])}
    if added_gb := order.disk_gb + order.volume_gb:
        template = request["LaunchTemplate"]["LaunchTemplateName"]
        request = request | {"BlockDeviceMappings": enlarged_disks(calls, region, template, added_gb)}
    try:
        return list(calls.call(region, "run_instances", **request)["Instances"])
    except AlreadyLaunched:
        with suppress(Refusal):  # A refusal would mean that nothing was started, and something was.
            if instances := _launched(calls, region, order):
                return instances
        raise
