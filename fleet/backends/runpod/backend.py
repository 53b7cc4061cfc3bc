"""Rents one pod for each machine of an order."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from fleet.backends.errors import NeedsAdmin, Refusal, Unreachable
from fleet.backends.interface import Backend, Finding, Order, Product, Worker, WorkerState, not_ours
from fleet.backends.runpod import catalog
from fleet.backends.runpod.client import Client, WrongState, connect
from fleet.backends.runpod.parse import worker_of
from fleet.backends.runpod.pods import as_script, pod_requests


class RunPodBackend(Backend):
    def request(self, order: Order) -> dict[str, Any]:
        """Return the pods' requests. `launch` replaces a product name with the catalog's GPU id."""
        return {"pods": pod_requests(order, self.config)}

    def by_hand(self, order: Order) -> tuple[str, str]:
        return ".sh", as_script(pod_requests(order, self.config))

    def launch(self, order: Order) -> Sequence[Worker]:
        self.require_releasable(order)
        self.request(order)  # This rejects an invalid order before any call.
        with connect() as client:
            # RunPod has no idempotency key: a rank exists if a pod has its name.
            made = [worker for worker in _workers(client) if worker.key == order.key]
            missing = sorted(set(range(order.machines)) - {worker.rank for worker in made})
            try:
                if missing:
                    requests = pod_requests(order, self.config, _gpu(client, order.product)["id"])
                    for rank in missing:
                        made.append(worker_of(client.create(requests[rank])))
            except Refusal as refusal:
                refusal.made = made
                raise
        return sorted(made, key=lambda worker: worker.rank)

    def workers(self) -> Sequence[Worker]:
        with connect() as client:
            return _workers(client)

    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        if not self.owns(worker.key):
            raise not_ours(f"The pod {worker.id}")
        with connect() as client:
            if (pod := client.pod(worker.id)) is None:
                return
            current = worker_of(pod)
            if not self.owns(current.key):
                raise not_ours(f"The pod {current.id}")
            if not keep_disks:
                client.terminate(worker.id)
            elif current.state not in (WorkerState.STOPPED, WorkerState.GONE):
                _stop(client, worker.id)

    def log_of(self, worker: Worker, order: Order) -> Mapping[int, bytes]:
        if worker.state == WorkerState.GONE:
            return {}
        with connect() as client:
            text = "".join(line.removesuffix("\n") + "\n" for line in client.log(worker.id))
        return {worker.rank: text.encode(errors="replace")}

    def price(self, product: Product) -> Decimal | None:
        catalog.require_on_demand(product)
        with connect() as client:
            return catalog.price_of(product, _gpu(client, product), self._data_centre(client, product))

    def _data_centre(self, client: Client, product: Product) -> str:
        """Where the pod must be. A network volume ties it to the volume's data centre."""
        named = catalog.PodLocation.of(product.location).data_centre
        if not (name := self.config.volume):
            return named
        if (volume := client.volume(name)) is None:
            raise NeedsAdmin(f"RunPod has no network volume with the id {name}.")
        if named not in ("", centre := str(volume["dataCenter"])):
            raise NeedsAdmin(f"The network volume {name} is in {centre}, so no pod in {named} can mount it.")
        return centre

    def run_checks(self) -> Iterator[Finding]:
        with connect() as client:
            yield Finding(True, f"RunPod accepts the key. Pods: {len(client.pods())}.")
            yield Finding(True, f"GPU types in its catalog: {len(client.catalog())}.")
            yield from self._volume_findings(client)

    def _volume_findings(self, client: Client) -> list[Finding]:
        name, folder = self.config.volume, self.config.folder
        if not name:
            lost = f"No network volume holds {folder}, so what a pod writes there is lost with the pod."
            return [Finding(False, lost)] if folder else []
        if (volume := client.volume(name)) is None:
            return [Finding(False, f"RunPod has no network volume with the id {name}.")]
        if not folder.startswith("/"):
            return [Finding(False, f"The network volume {name} needs the folder at which to mount it.")]
        return [Finding(True, f"The network volume {name} is in {volume['dataCenter']}, where pods must be.")]


def _workers(client: Client) -> list[Worker]:
    return [worker for worker in map(worker_of, client.pods()) if worker.key or worker.product]


def _gpu(client: Client, product: Product) -> dict[str, Any]:
    return catalog.find(product, client.catalog(catalog.PodLocation.of(product.location).cloud, product.gpus))


def _stop(client: Client, pod_id: str) -> None:
    try:
        client.stop(pod_id)
    except WrongState as error:
        pod = client.pod(pod_id)
        # Its runner may have stopped it just now.
        if pod is None or worker_of(pod).state in (WorkerState.STOPPED, WorkerState.GONE):
            return
        if "stop" in pod["actions"] and not pod.get("locked"):
            raise Unreachable(f"RunPod did not stop the pod {pod_id} {error}.") from None
        if pod["mounts"].get("persistent"):
            raise NeedsAdmin(
                f"RunPod cannot stop the pod {pod_id} {error}, and still bills it. "
                "Terminating it deletes its volume."
            ) from None
        client.terminate(pod_id)  # It has no disk that stopping would have kept.
