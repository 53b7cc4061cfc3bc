"""The GPUs that DRA's drivers offer, and those that pods claim."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from fleet.backends.kubernetes.lists import CLAIM_TEMPLATES, CLAIMS, DEVICE_CLASSES, RESOURCE_SLICES, Lists
from fleet.backends.kubernetes.objects import DRIVERS, Object, dig

WHOLE_TYPES, SLICE_TYPES = ("gpu", "amdgpu"), ("mig", "amdgpu-partition")
FOR_SLICES = re.compile(r"""==\s*['"](mig|vfio|amdgpu-partition)['"]|\.profile\s*==""")
PRODUCT = re.compile(r"""\.productName\s*==\s*['"]([^'"]*)['"]""")
BYTES = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "G": 10**9}
USUAL_NODE_GPUS = 8  # for a claim on all of a node's devices, if no node has any


@dataclass(frozen=True)
class Device:
    host: str
    driver: str
    product: str
    is_whole: bool
    profile: str
    uuid: str  # A MIG instance has that of its GPU.
    memory_gb: int | None
    is_tainted: bool


@dataclass(frozen=True)
class Wanted:
    """Whole GPUs that a claim asks for. An empty `product` is any."""

    driver: str
    gpus: int
    product: str


class Devices:
    def __init__(self, lists: Lists) -> None:
        self.are_listed = RESOURCE_SLICES in lists.read
        self.claims, self.templates = lists.by_name(CLAIMS), lists.by_name(CLAIM_TEMPLATES)
        self.by_id = dict(_devices(lists))
        self.by_host = defaultdict[str, list[Device]](list)
        for device in self.by_id.values():
            self.by_host[device.host].append(device)
        # The driver and product of each class of whole GPUs. Each driver installs one of its own name.
        self.classes = {driver: (driver, "") for driver in DRIVERS}
        # By driver, the device plugin's resources that it serves too.
        self.resources = defaultdict[str, set[str]](set)
        for (_, name), each in lists.by_name(DEVICE_CLASSES).items():
            text = _expressions(each["spec"])
            driver = next((driver for driver in DRIVERS if driver in text or driver == name), "")
            if driver and not FOR_SLICES.search(text):
                self.classes[name] = driver, _product(text)
                self.resources[driver] |= {each["spec"].get("extendedResourceName", driver)}

    def allocated(self, namespace: str, pod: Object) -> dict[tuple[str, ...], Device]:
        """The devices that the pod's claims hold, by an id that is the same for pods that share one."""
        held: dict[tuple[str, ...], Device] = {}
        for claim, _ in self._claims(namespace, pod):
            for result in dig(claim, "status", "allocation", "devices", "results") or ():
                key = result["driver"], result["pool"], result["device"]
                if key in self.by_id and not result.get("adminAccess"):  # That is for monitoring.
                    held[key] = self.by_id[key]
        return held

    def wanted(self, namespace: str, pod: Object) -> Iterator[Wanted]:
        """Of a pod or its template."""
        for claim, template in self._claims(namespace, pod):
            spec = dig(claim, "spec") or dig(template, "spec", "spec")
            for request in dig(spec, "devices", "requests") or ():
                # v1beta1 has these fields in the request itself.
                asked = request.get("exactly") or next(iter(request.get("firstAvailable") or ()), request)
                driver, product = self.classes.get(asked.get("deviceClassName", ""), ("", ""))
                text = _expressions(asked)
                if driver and not (asked.get("adminAccess") or FOR_SLICES.search(text)):
                    is_all = asked.get("allocationMode") == "All"
                    gpus = self._most_in_a_node() if is_all else asked.get("count", 1)
                    yield Wanted(driver, gpus, _product(text) or product)

    def replaceable_claim(self, namespace: str, pod: Object) -> int | None:
        """The index of its only claim for GPUs, if that comes from a template which asks for nothing else."""
        entries = dig(pod, "spec", "resourceClaims") or ()
        for_gpus = [
            at
            for at, each in enumerate(entries)
            if any(self.wanted(namespace, {"spec": {"resourceClaims": [each]}}))
        ]
        if len(for_gpus) != 1:
            return None
        template = self.templates.get((namespace, entries[for_gpus[0]].get("resourceClaimTemplateName", "")))
        return for_gpus[0] if len(dig(template, "spec", "spec", "devices", "requests") or ()) == 1 else None

    def _most_in_a_node(self) -> int:
        sizes = (sum(each.is_whole for each in devices) for devices in self.by_host.values())
        return max(sizes, default=0) or USUAL_NODE_GPUS

    def _claims(self, namespace: str, pod: Object) -> Iterator[tuple[Object | None, Object | None]]:
        """Each claim, if it exists, and its template."""
        statuses = dig(pod, "status", "resourceClaimStatuses") or ()
        made = {each["name"]: each.get("resourceClaimName") for each in statuses}
        for each in dig(pod, "spec", "resourceClaims") or ():
            name = each.get("resourceClaimName") or made.get(each["name"]) or ""
            template = each.get("resourceClaimTemplateName", "")
            yield self.claims.get((namespace, name)), self.templates.get((namespace, template))


def _devices(lists: Lists) -> Iterator[tuple[tuple[str, ...], Device]]:
    specs = [each["spec"] for each in lists[RESOURCE_SLICES] if each["spec"]["driver"] in DRIVERS]
    specs.sort(key=lambda spec: spec["pool"].get("generation", 0))
    newest = {(spec["driver"], spec["pool"]["name"]): spec["pool"].get("generation") for spec in specs}
    for spec in specs:
        pool = spec["driver"], spec["pool"]["name"]
        for listed in spec.get("devices") or () if spec["pool"].get("generation") == newest[pool] else ():
            device = listed.get("basic") or listed  # v1beta1 has it there.
            attributes = (device.get("attributes") or {}).items()
            told = {name.rpartition("/")[2]: str(value.get("string", "")) for name, value in attributes}
            kind = told.get("type") or ("mig" if "profile" in told else "gpu")
            host = spec.get("nodeName") or device.get("nodeName")
            if host and kind in (*WHOLE_TYPES, *SLICE_TYPES):
                found = Device(
                    host=host,
                    driver=spec["driver"],
                    product=told.get("productName", ""),
                    is_whole=kind in WHOLE_TYPES,
                    profile=told.get("profile", ""),
                    uuid=told.get("parentUUID") or told.get("uuid", ""),
                    memory_gb=_gigabytes(str(dig(device, "capacity", "memory", "value"))),
                    is_tainted=any(each.get("effect") != "None" for each in device.get("taints") or ()),
                )
                yield (*pool, listed["name"]), found


def _gigabytes(quantity: str) -> int | None:
    size = re.fullmatch(r"([0-9]{1,15})(Ki|Mi|Gi|G|)", quantity)
    return round(int(size[1]) * BYTES[size[2]] / 2**30) or None if size else None


def _expressions(subject: Object) -> str:
    return " ".join(dig(each, "cel", "expression") or "" for each in subject.get("selectors") or ())


def _product(expressions: str) -> str:
    """The one product that they ask for, if any."""
    products = set(PRODUCT.findall(expressions))
    return products.pop() if len(products) == 1 else ""
