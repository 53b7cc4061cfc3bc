"""What a quote's product and location are called at RunPod, and what they cost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from fleet.backends.errors import NeedsAdmin, NoCapacity
from fleet.backends.interface import Product
from fleet.choices import Purchase

DATA_CENTRE = re.compile(r"\b[A-Z]{2,3}-[A-Z]{2,3}-[0-9]+\b")
# Words that do not tell one card from another. PCIe, NVL and Ti do.
NOISE = re.compile(
    r"nvidia|tesla|geforce|rtx|amd|instinct|oam|gpu|pod|hbm\d?e?|blackwell|generation|edition|\dx"
)
SPELLINGS = {r"max.q": "maxq", r"\bwk\b": "workstation", r"sxm\d": "sxm", r"(?<=\d) ?gb\b": ""}


@dataclass(frozen=True)
class PodLocation:
    """A location such as `community cloud`, `EU-RO-1`, or both. What it does not name is empty."""

    named_cloud: str
    data_centre: str

    @classmethod
    def of(cls, location: str) -> Self:
        cloud = re.search(r"SECURE|COMMUNITY", location.upper())
        centre = DATA_CENTRE.search(location.upper())
        return cls(cloud[0] if cloud else "", centre[0] if centre else "")

    @property
    def cloud(self) -> str:
        return self.named_cloud or "SECURE"


def require_on_demand(product: Product) -> None:
    if product.purchase != Purchase.ON_DEMAND:
        raise NoCapacity("RunPod's API rents pods on demand only. It has no spot.")


def find(product: Product, catalog: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the only card that the product can mean. A guess could rent the wrong one."""
    if exact := [gpu for gpu in catalog if gpu["id"] == product.name]:
        return exact[0]
    name = product.name
    found = _matches(name, catalog)
    # Fall back to the GPU type only if the product's name, which is more precise, does not name a card.
    if not found and not _words(name) & _words(product.gpu_type):
        name = product.gpu_type
        found = _matches(name, catalog)
    if not found:
        raise NoCapacity(f"RunPod's catalog has no GPU called “{product.name or name}”.")
    if len(found) > 1:
        ids = ", ".join(sorted(gpu["id"] for gpu in found))
        raise NeedsAdmin(f"“{name}” can be several of RunPod's GPUs. Give the quote one as product: {ids}.")
    return found[0]


def price_of(product: Product, gpu: dict[str, Any], data_centre: str) -> Decimal:
    """Raises NoCapacity unless it is in stock in the data centre, or without one anywhere."""
    place = PodLocation.of(product.location)
    cloud = place.cloud.lower()
    # Where its flag is false, a price is a placeholder.
    if not gpu[cloud] or not gpu["price"][cloud] > 0:
        raise NoCapacity(f"RunPod does not sell {gpu['id']} in its {cloud} cloud.")
    if product.gpus > gpu["maxCount"][cloud]:
        raise NoCapacity(f"A pod has at most {gpu['maxCount'][cloud]} × {gpu['id']} in the {cloud} cloud.")
    stock = {centre["id"]: centre["availability"] for centre in gpu.get("dataCenters") or ()}
    # A data centre that lacks the card is not listed.
    if (stock.get(data_centre, "NONE") if data_centre else gpu.get("availability")) == "NONE":
        where = f" in {data_centre}" if data_centre else ""
        raise NoCapacity(f"RunPod has no pod with {product.gpus} × {gpu['id']} in stock{where}.")
    return Decimal(gpu["price"][cloud]) * product.gpus


def _matches(name: str, catalog: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    wanted, found = _words(name), []
    for gpu in catalog:
        words, memory = _words(f"{gpu['id']} {gpu['name']}"), str(gpu["memory"])
        # A name may leave out the memory and SXM, and nothing else. RunPod's own short name always fits.
        if wanted and (words - {"sxm", memory} <= wanted <= words | {memory} or name == gpu["name"]):
            found.append(gpu)
    return found


def _words(name: str) -> set[str]:
    name = name.lower()
    for pattern, spelling in SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return {word for word in re.findall(r"[a-z0-9]+", name) if not NOISE.fullmatch(word)}
