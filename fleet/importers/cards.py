"""The cards that exist, with their memory, and the words that schedulers and clouds put around a name."""

import re
from dataclasses import dataclass
from functools import lru_cache

from fleet.sharing.mig import is_same_card

# Each model's sizes in GB. A space in a model may be left out.
MODELS = {
    "k80": (12, 24),
    "m60": (8, 16),
    "p4": (8,),
    "p40|a10g?|a30|l4": (24,),
    "p100": (12, 16),
    "v100": (16, 32),
    "v100s|mi100|rtx 5090|rtx pro 4500(?: blackwell)?": (32,),
    "t4|a2|(?:rtx )?a4000|rtx 4080|rtx 5080": (16,),
    "a16": (16, 64),
    "a40|l20|l40s?|(?:rtx )?a6000|rtx 8000|rtx 6000 ada": (48,),
    "a100": (40, 64, 80),
    "a800": (40, 80),
    "h100": (64, 80, 94, 96),
    "h800": (80, 94),
    "h20": (96, 141),
    "h200": (141,),
    "gh200": (96, 144),
    "b200": (180, 192),
    "gb200": (186, 189, 192),
    "b300": (269, 288),
    "gb300": (278, 288),
    "(?:rtx )?a5000|rtx 3090|rtx 4090": (24,),
    "rtx 2080 ti|gtx 1080 ti": (11,),
    "rtx 6000": (24, 48),
    "rtx pro 5000(?: blackwell)?": (48, 72),
    "rtx pro 6000(?: blackwell)?(?: server| workstation| max q| edition){0,3}": (96,),
    "mi210": (64,),
    "mi250x?": (64, 128),  # Each of its two dies shows as a GPU.
    "mi300a": (128,),
    "mi300x": (192,),
    "mi325x": (256,),
    "mi35[05]x": (288,),
}
LARGEST_CARD_GB = max(map(max, MODELS.values()))
# Makers, boards, links, counts, and the parts of instance names such as `gd-8xh100ib-i128`.
BEFORE = r"nvidia|tesla|geforce|amd|instinct|gpu|[hd]gx|gd|bm|vm|\d{1,2} ?x"
AFTER = (
    r"gpu|shared|tensor|core|oam|[hd]gx|mega|sxm ?\d(?!\d)|sxm|pci ?e|nvl ?(?:72|36|4|2)|nvlink|nvswitch|nvl"
    r"|infiniband|ib|roce|hbm\d?e?|i\d{2,3}|x ?\d{1,2}|[1-9]\d{0,3} ?(?:gi?b?|x)|(?<=[ me])[1-9]\d{0,2}\b"
)
NAMES = [
    (re.compile(rf"(?:(?:{BEFORE}) ?){{0,4}}({model.replace(' ', ' ?')})(?: ?(?:{AFTER})){{0,7}}"), sizes)
    for model, sizes in MODELS.items()
]
COUNT = re.compile(r"(?<![a-z\d])(\d{1,2}) ?x|(?<![a-z])x ?(\d{1,2})\b")
SIZE = re.compile(r"(\d+) ?gi?b?(?!pu)")
MIG_PROFILE = re.compile(r"\dg[._]\d+gb", re.IGNORECASE)
# Only these boards are cards of their own, with another speed.
BOARDS = {
    "h100": {"nvl": "NVL", "pci ?e": "PCIe"},
    "h800": {"nvl": "NVL", "pci ?e": "PCIe"},
    "h200": {"nvl|pci ?e": "NVL"},
}
# A Grace Hopper is sold under the size of its CPU's memory.
SOLD_AS = {("gh200", 120): 96, ("gh200", 480): 96}


@dataclass(frozen=True)
class Card:
    """What a name says. `named_gb` may be no size of the card."""

    model: str
    board: str
    sizes: tuple[int, ...]
    named_gb: int | None
    gpus: int | None

    def real_size(self, stated_gb: float | None) -> int | None:
        """Return the card's size that the figure means, or None if no such card exists."""
        if not stated_gb:
            return None
        nearest = min(self.sizes, key=lambda size: abs(size - stated_gb))
        return nearest if is_same_card(nearest, stated_gb) else None

    def is_more_than(self, stated_gb: int | None) -> bool:
        """Whether the figure is too small for any such card, and so is that of a slice."""
        return bool(stated_gb and stated_gb < min(self.sizes) and not self.real_size(stated_gb))


@lru_cache(maxsize=4096)
def card_in(name: str) -> Card | None:
    """None unless every word is understood: another one may mean a slice, or another card."""
    card = _read(name)
    return None if card is None or card.is_more_than(card.named_gb) else card


def is_slice(name: str) -> bool:
    """Sites name MIG instances by their profile, or by their memory: `a100_1g.5gb`, `a100_10gb`."""
    return bool(MIG_PROFILE.search(name) or (_read(name) and not card_in(name)))


def _read(name: str) -> Card | None:
    text = " ".join(re.findall(r"[^\W_]+", name.lower()))
    matches = [(found, sizes) for pattern, sizes in NAMES if (found := pattern.fullmatch(text))]
    if not matches:
        return None
    found, sizes = max(matches, key=lambda match: len(match[0][1]))
    model, before, after = found[1], text[: found.start(1)], text[found.end(1) :]
    boards = (board for word, board in BOARDS.get(model, {}).items() if re.search(f"({word})(?!ink)", after))
    count = COUNT.search(f"{before}| {after}")
    gpus = int(count[1] or count[2]) if count else None
    bare = [int(number) for number in re.findall(r"(?:(?<!x) |sxm|pcie)(\d\d+)\b(?! ?[gx])", after)]
    if size := SIZE.search(after):
        named_gb: int | None = SOLD_AS.get((model, int(size[1])), int(size[1]))
    else:
        named_gb = next((number for number in bare if number not in (36, 72)), None)  # Not NVL 72.
    if gpus is None and (shape := re.fullmatch(r"[bv]m gpu \w+ (\d)", text)):  # Oracle's BM.GPU.H100.8
        gpus = int(shape[1])
    if gpus and named_gb and named_gb not in sizes and named_gb / gpus in sizes:
        named_gb //= gpus
    return Card(model, next(boards, ""), sizes, named_gb, gpus or None)
