"""Classifies a line by its text: GPU time, storage, tax and so on."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from billing.parsers.formats import InvoiceFormat
from billing.states import COMMITTED, ON_DEMAND, SPOT, LineKind
from core.imports.formats import plain

CATEGORIES = {
    LineKind.TAX: "vat mwst ust steuer",
    LineKind.CREDIT: "credits refund adjustment roundingadjustment roundingerror gutschrift",
    LineKind.COMMITMENT: "savingsplannegation savingsplanrecurringfee savingsplanupfrontfee rifee "
    "unusedreservation unusedsavingsplan",
    LineKind.OTHER: "splitlineitem",
}
PRICING_MODELS = {
    ON_DEMAND: "standard ondemand payasyougo",
    SPOT: "dynamic spot preemptible interruptible",
    COMMITTED: "committed commitment commitmentbased reserved reservation savingsplan",
}
KINDS: dict[str, str] = {plain(word): kind for kind in LineKind for word in (kind.value, kind.label)}
KINDS |= {word: kind for kind, words in CATEGORIES.items() for word in words.split()}
PURCHASES = {word: purchase for purchase, words in PRICING_MODELS.items() for word in words.split()}
COVERED = {"savingsplancoveredusage", "discountedusage"}
SECONDS = {
    "ms": 0.001,
    "s(ec(ond)?s?)?": 1,
    "min(ute[sn]?)?": 60,
    "h(ours?|rs?)?|std|stunden?": 3600,
    "days?": 86_400,
    "months?": 730 * 3600,
}


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


INSTANCE = _words(
    r"\b(?:(?:p|gr?)\d[a-z0-9]*(?:-[a-z0-9]+)?\.(?:\d*x?large|metal(?:-\d+xl)?)|Standard_N[CDGV]\w+)"
)
ORACLE_SHAPE = _words(r"\b[BV]M\.(GPU\d|GPU\.[\w-]+)\.(\d)\b")
# Oracle names these cards by the generation of their shape or price list entry.
ORACLE_CARDS = {
    _words(r"\bA100\W+v2\b"): "A100 80GB",
    _words(r"\.GPU4\.|\bGPU - E3\b"): "A100 40GB",
    _words(r"\.GPU3\.|\bGPU Standard - V2\b"): "V100 16GB",
    _words(r"\.GPU2\.|\bGPU Standard - X7\b"): "P100",
    _words(r"\bGPU\W+H100T\b"): "H100",
}
AZURE_SIZE = _words(r"\bN[CDGV]\d+[a-z]*(?:[ _][AHMT]I?\d+X?)?(?:[ _]v\d)?\b")
VARIANT = r"(?: ?(?:PCIe|NVL|SXM\d?|Mega|\d\d+ ?GB)\b)*"
CARD = r"(?:G?[ABHV]\d00|GH200|MI\d{3}[AX]?|L40S?|A10G|RTX ?(?:PRO )?A?\d{4}%s)\b" + VARIANT
KNOWN_CARD, ANY_CARD = _words(r"\b" + CARD % ""), _words(r"\b" + CARD % r"|[ALTPKM]\d{1,3}|A\d{4}")
SAYS_GPU = _words(r"\bgpus?\b|nvidia|instinct")
PER_GPU = _words(r"GPU (running|attached)|per GPU|gpu slice|^Vertex AI\b.* on NVIDIA")
# GCP bills a machine's cores and its memory apart from its GPUs.
HOST = _words(r"\b(?:instance|custom|custom extended) (?:core|ram)\b")
COUNT = _words(r"\b(\d{1,4}) ?[x×](?![a-z]{3,}large|large)")
TRAILING_COUNT = _words(r"\b[a-z]{1,3}\d{2,4}[a-z]? [x×] ?(\d{1,2})\b(?![.,]\d| ?h)")
NOT_GPU_TIME = _words(
    r"mbps|ebs.?optimi[sz]ed|software|licen[cs]e|marketplace|management fee|NVIDIA AI Enterprise"
    r"|Virtual Workstation|GPU Surcharge"
)
TRANSFER = _words(r"data.?transfer|\btransfer\b|egress|ingress|bandwidth|(in|out)-bytes|traffic")
STORAGE = _words(r"storage|\bdisks?\b|volume|snapshot|\bebs\b|\bpd capacity|speicher")
COMMITMENT = _words(r"savings.?plan|reserv|commit|capacity.?block|unusedbox")
# What keeps capacity ready, used or not. The machines that use it have lines of their own.
RESERVED_CAPACITY = re.compile(
    r"^Commitment v|CapacityBlockFee|Unused(?:Box|Ded)|\b(?:Reservation|DedicatedRes):\w"
    r"|\d per (?:Unused )?(?:Dedicated )?Reservation\b"
)
TAX = _words(r"\b(tax|vat|mwst|ust|gst)\b")
CREDIT = _words(r"\b(credits?|refund|discount|gutschrift|rabatt)\b")


@dataclass(frozen=True)
class LineType:
    """What the lines of one item share. The fields are columns of `Item`."""

    kind: str
    account: str
    account_name: str
    service: str
    description: str
    location: str
    purchase: str
    gpu: str
    gpus: int | None
    unit: str
    unit_seconds: float | None
    is_per_gpu: bool
    is_pod: bool
    is_host: bool = False
    part: str = ""


def unit_seconds(unit: str) -> float | None:
    """A unit's length in seconds, such as 36,000 for `10 Hours`. None if it is not a time."""
    words = re.sub(r"gpus?|instance|node|machine|vm|pod|\bper\b|\bunits?\b|[-/_()]", " ", unit.lower())
    match = re.fullmatch(r"\s*(\d{1,6})?\s*([a-z]+)\.?\s*", words)
    seconds = match and next((size for names, size in SECONDS.items() if re.fullmatch(names, match[2])), None)
    return seconds * int(match[1] or 1) if match and seconds else None


def classify(
    words: Mapping[str, str],
    details: Mapping[str, Any],
    gpus: int | None,
    instances: Collection[str],
    invoice_format: InvoiceFormat,
) -> LineType:
    """The type of a line with these text fields. `instances` are the known GPU instance types, as `plain`."""
    is_free_text = invoice_format.is_free_text
    is_pod = invoice_format.is_pod
    text = f"{words['description']} {words['sku']} {words['meter']}"
    unit = words["unit"]
    gpu = _gpu(words, details, instances, is_free_text or is_pod)
    kind = _stated_kind(words, text, is_free_text)
    is_host = not (kind or is_free_text or NOT_GPU_TIME.search(text)) and bool(HOST.search(text))
    kind = kind or (LineKind.OTHER if is_host else _kind_of_use(words, text, gpu, is_free_text))
    if kind != LineKind.GPU:
        gpu, gpus = "", None
    elif not gpus:
        gpus = _gpu_count(f"{words['gpu']} {text}".replace("_", " "), details)
    default_unit = "hour" if kind == LineKind.GPU and not is_pod else ""
    return LineType(
        kind=str(kind),
        account=words["account"],
        account_name=words["account_name"],
        service=words["service"],
        description=words["description"] or words["sku"] or words["gpu"] or LineKind(kind).label,
        location=words["zone"] or words["location"],
        purchase=_purchase(words, text),
        gpu=gpu,
        gpus=gpus,
        unit=unit,
        unit_seconds=unit_seconds(unit or default_unit),
        is_per_gpu="gpu" in unit.lower() or bool(PER_GPU.search(text)),
        is_pod=is_pod,
        is_host=is_host,
        part=words["part"],
    )


def _gpu_count(text: str, details: Mapping[str, Any]) -> int | None:
    if shape := ORACLE_SHAPE.search(text):
        return int(shape[2]) or None
    found = TRAILING_COUNT.search(text) or COUNT.search(text)
    stated = str(details.get("GpuCount", "")) or (found[1] if found else "")
    return int(stated) if re.fullmatch(r"[1-9]\d{0,3}", stated) else None


def _stated_kind(words: Mapping[str, str], text: str, is_free_text: bool) -> str:
    category = plain(words["category"])
    is_discount = category.endswith("discount") and category not in KINDS
    if is_discount or plain(words["correction"]) == "correction":
        return LineKind.CREDIT
    statuses = (plain(words["commitment_status"]), plain(words["reservation_status"]))
    if "unused" in statuses or (KINDS.get(category) is None and RESERVED_CAPACITY.search(text)):
        return LineKind.COMMITMENT
    if category in ("purchase", "fee"):
        is_commitment = words["commitment"] or COMMITMENT.search(f"{text} {words['pricing']}")
        return LineKind.COMMITMENT if is_commitment else LineKind.OTHER
    if is_free_text and category not in KINDS:
        if TAX.match(text) or (TAX.search(text) and not words["quantity"]):
            return LineKind.TAX
        return LineKind.CREDIT if CREDIT.search(text) and not words["quantity"] else ""
    return KINDS.get(category, "")


def _kind_of_use(words: Mapping[str, str], text: str, gpu: str, is_free_text: bool) -> str:
    context = f"{text} {words['family']} {words['service']}"
    unit = words["unit"]
    other_kind = ""
    if TRANSFER.search(context):
        other_kind = LineKind.TRANSFER
    elif STORAGE.search(context):
        other_kind = LineKind.STORAGE
    if gpu and not (
        NOT_GPU_TIME.search(text) or HOST.search(text) or STORAGE.match(text) or TRANSFER.match(text)
    ):
        says_time = re.search("(instance|gpu).hour|(Box|Spot)Usage", text, re.IGNORECASE)
        if unit_seconds(unit) or says_time or (not other_kind and (is_free_text or not unit)):
            return LineKind.GPU
    return other_kind or (LineKind.COMMITMENT if is_free_text and COMMITMENT.search(text) else LineKind.OTHER)


def _gpu(
    words: Mapping[str, str], details: Mapping[str, Any], instances: Collection[str], trusts_column: bool
) -> str:
    """The instance type if there is one, else the card."""
    if trusts_column and words["gpu"] and not COUNT.search(words["gpu"].replace("_", " ")):
        return words["gpu"]
    stated = (details.get(key) for key in ("ServiceType", "InstanceType", "GpuModel"))
    texts = [words["gpu"], *stated, words["description"], words["sku"], words["meter"]]
    text = " ".join(map(str, filter(None, texts)))
    for token in re.findall(r"[\w.-]+", text):
        if plain(token) in instances:
            return str(token)
    if found := INSTANCE.search(text):
        return found[0]
    if card := next((card for pattern, card in ORACLE_CARDS.items() if pattern.search(text)), ""):
        return card
    if "Virtual Machines" in f"{words['service']} {text}" and (found := AZURE_SIZE.search(text)):
        return f"Standard_{found[0].replace(' ', '_')}"
    text = re.sub(r"[-_]|(?<=GPU)\.|(?<=\dx)(?=[A-Za-z]{1,2}\d)", " ", text)
    says_gpu = SAYS_GPU.search(f"{text} {words['unit']}") or details.get("GpuCount")
    found = KNOWN_CARD.search(text) or (ANY_CARD.search(text) if says_gpu else None)
    if not found:
        return "GPU" if says_gpu and unit_seconds(words["unit"]) else ""
    # GCP names only the larger card's memory.
    return "A100 40GB" if re.search("tesla a100 gpu", text, re.IGNORECASE) else found[0]


def _purchase(words: Mapping[str, str], text: str) -> str:
    if plain(words["category"]) in COVERED or plain(words["commitment_status"]) == "used":
        return COMMITTED
    if re.search("capacity.?block", f"{text} {words['pricing']}", re.IGNORECASE):
        return COMMITTED
    stated = PURCHASES.get(plain(words["pricing"]), "")
    if stated in ("", ON_DEMAND) and re.search(r"\bspot|preemptible|low priority", text, re.IGNORECASE):
        return SPOT
    is_on_demand = re.search(r"on.?demand|BoxUsage|(GPU|slice\)|Core|Ram) running", text, re.IGNORECASE)
    return stated or (ON_DEMAND if is_on_demand else "")
