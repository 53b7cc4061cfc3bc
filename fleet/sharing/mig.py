"""NVIDIA's MIG profiles, and the layouts that fit on one GPU."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product

from fleet.sharing.slices import Impossible, Mode, Size, SliceKind, rounded_down

Layout = Mapping[str, int]


@dataclass(frozen=True)
class Shape:
    """An instance takes `width` adjacent memory slices, and may begin only at one of `starts`."""

    compute: int
    width: int
    starts: tuple[int, ...]


SEVEN = (
    Shape(1, 1, (0, 1, 2, 3, 4, 5, 6)),
    Shape(1, 2, (0, 2, 4, 6)),
    Shape(2, 2, (0, 2, 4)),
    Shape(3, 4, (0, 4)),
    Shape(4, 4, (0,)),
    Shape(7, 8, (0,)),
)
FOUR = (Shape(1, 1, (0, 1, 2, 3)), Shape(2, 2, (0, 2)), Shape(4, 4, (0,)))
TWO = (Shape(1, 1, (0, 1)), Shape(2, 2, (0,)))

# The words in a type's name, its shapes, and the GB in each shape's name. The last is the whole card.
CARDS = (
    ("a100|a800", SEVEN, (5, 10, 10, 20, 20, 40)),
    ("a100|a800|h100|h800", SEVEN, (10, 20, 20, 40, 40, 80)),
    ("h100|h800", SEVEN, (12, 24, 24, 47, 47, 94)),
    ("h100|gh200|h20", SEVEN, (12, 24, 24, 48, 48, 96)),
    ("h200", SEVEN, (18, 35, 35, 71, 71, 141)),
    ("gh200", SEVEN, (18, 36, 36, 72, 72, 144)),
    ("b200", SEVEN, (23, 45, 45, 90, 90, 180)),
    ("gb200", SEVEN, (23, 47, 47, 93, 93, 186)),
    ("gb200", SEVEN, (24, 47, 47, 95, 95, 189)),
    ("b300", SEVEN, (34, 67, 67, 135, 135, 269)),
    ("gb300", SEVEN, (35, 70, 70, 139, 139, 278)),
    ("a30", FOUR, (6, 12, 24)),
    ("rtx ?pro ?6000", FOUR, (24, 48, 96)),
    ("rtx ?pro ?5000", TWO, (24, 48)),
    ("rtx ?pro ?4500", TWO, (16, 32)),
)
# NVIDIA has two sets of names for the GB200. Its guide has the other, so this one must be asked for.
ONLY_IF_STATED_GB = 189


def is_same_card(known_gb: float, stated_gb: float) -> bool:
    """Makers and drivers count the same card's memory differently: 141 or 143, 180 or 192."""
    return abs(known_gb - stated_gb) <= 0.1 * stated_gb


@lru_cache(maxsize=1024)
def compute_slices(gpu_name: str, profile: str) -> int:
    """How many the whole GPU has. Of an unknown one, the most that any card with the profile has."""
    named = [shapes for names, shapes, _ in CARDS if _is_named(gpu_name, names)]
    bare = re.search(r"\d+g\.\d+gb", profile)
    having = [shapes for _, shapes, sizes in CARDS if bare and bare[0] in _profiles(shapes, sizes)]
    return max(shapes[-1].compute for shapes in named or having or [SEVEN])


def profiles_for(gpu_name: str, memory_gb: float | None) -> list[SliceKind]:
    """List the type's profiles, smallest first, each as if the GPU held only that one."""
    shapes = _shapes(gpu_name, memory_gb)
    return [_kind(name, shapes, len(shape.starts)) for name, shape in shapes.items()]


def smallest_profile(
    gpu_name: str, gpu_memory_gb: float | None, memory_gb: float, compute: float
) -> SliceKind | None:
    """Return the smallest profile that fits. None without MIG, or if it takes the whole GPU."""
    parts = profiles_for(gpu_name, gpu_memory_gb)[:-1]
    return next((kind for kind in parts if not kind.blocker(Size(memory_gb, compute))), None)


def instances_of(gpu_name: str, memory_gb: float | None, layout: Layout) -> list[SliceKind]:
    """List a layout's instances, smallest first. A profile that the type lacks is left out."""
    shapes = _shapes(gpu_name, memory_gb, frozenset(layout))
    names = [name for name in shapes if layout.get(name)]
    total = sum(_weight(shapes[name], shapes) * layout[name] for name in names)
    return [_kind(name, shapes, layout[name], scale=max(total, 1)) for name in names]


def check_layout(gpu_name: str, memory_gb: float | None, layout: Layout) -> None:
    shapes = _shapes(gpu_name, memory_gb, frozenset(layout))
    if not shapes:
        raise Impossible(no_mig_reason(gpu_name))
    if not layout:
        raise Impossible(f"MIG needs a layout. {gpu_name} has the profiles {', '.join(shapes)}.")
    if unknown := [name for name in layout if name not in shapes]:
        raise Impossible(f"{gpu_name} has no profile {unknown[0][:30]}. It has {', '.join(shapes)}.")
    whole = _whole(shapes)
    if (total := sum(layout.values())) > whole.compute:
        raise Impossible(f"One {gpu_name} holds at most {whole.compute} instances, not {total}.")
    wanted = [shapes[name] for name, number in layout.items() for _ in range(number)]
    if (compute := sum(shape.compute for shape in wanted)) > whole.compute:
        raise Impossible(f"This takes {compute} compute slices, and one {gpu_name} has {whole.compute}.")
    if (width := sum(shape.width for shape in wanted)) > whole.width:
        raise Impossible(f"This takes {width} memory slices, and one {gpu_name} has {whole.width}.")
    if not _can_place(wanted):
        raise Impossible(
            "The totals fit, but MIG cannot place these instances side by side: "
            "each profile may begin only at certain memory slices."
        )


def no_mig_reason(gpu_name: str) -> str:
    return (
        f"{gpu_name} has no MIG. Only some NVIDIA GPUs from Ampere on have it, such as A30, A100, H100, "
        "H200 and B200, and they are known by their name and memory."
    )


@cache
def full_layouts(gpu_name: str, memory_gb: float | None) -> tuple[Layout, ...]:
    """List the layouts that have no room for another instance, except the whole GPU as one."""
    shapes = _shapes(gpu_name, memory_gb)
    names = list(shapes)[:-1]
    fitting = set()
    for numbers in product(*(range(len(shapes[name].starts) + 1) for name in names)):
        wanted = [shapes[name] for name, number in zip(names, numbers, strict=True) for _ in range(number)]
        if wanted and sum(shape.compute for shape in wanted) <= _whole(shapes).compute and _can_place(wanted):
            fitting.add(numbers)
    return tuple(
        {name: number for name, number in zip(names, numbers, strict=True) if number}
        for numbers in sorted(fitting, reverse=True)
        if not any(
            (*numbers[:at], numbers[at] + 1, *numbers[at + 1 :]) in fitting for at in range(len(names))
        )
    )


def layout_text(layout: Layout) -> str:
    return " + ".join(f"{layout[name]} × {name}" for name in sorted(layout, reverse=True))


def layout_from(text: str) -> dict[str, int]:
    """Reads `3g.40gb + 2 x 1g.10gb`."""
    layout: dict[str, int] = {}
    for part in filter(None, map(str.strip, re.split(r"[+,]", text.lower()))):
        if not (found := re.fullmatch(r"(?:([1-9]\d{0,2}) *[x×*] *)?(\d{1,2}g\.\d{1,4}gb)", part)):
            raise Impossible(f"“{part[:30]}” is not a profile. Write it like 3g.40gb + 4 x 1g.10gb.")
        layout[found[2]] = layout.get(found[2], 0) + int(found[1] or 1)
    return layout


@cache
def _shapes(gpu_name: str, memory_gb: float | None, used: frozenset[str] = frozenset()) -> dict[str, Shape]:
    """The profiles of the card that is nearest in memory. If it has two sets, the one that has `used`."""
    if not memory_gb:
        return {}
    cards = [card for card in CARDS if _is_named(gpu_name, card[0]) and is_same_card(card[2][-1], memory_gb)]
    cards.sort(key=lambda card: (card[2][-1] == ONLY_IF_STATED_GB != memory_gb, abs(card[2][-1] - memory_gb)))
    sets = [_profiles(shapes, sizes) for names, shapes, sizes in cards if names == cards[0][0]]
    return next((each for each in sets if used <= each.keys()), sets[0] if sets else {})


def _is_named(gpu_name: str, names: str) -> bool:
    return bool(re.search(rf"\b({names})\b", " ".join(re.findall(r"[a-z0-9]+", gpu_name.lower()))))


def _profiles(shapes: Sequence[Shape], sizes: Sequence[int]) -> dict[str, Shape]:
    return {f"{shape.compute}g.{size}gb": shape for shape, size in zip(shapes, sizes, strict=True)}


def _whole(shapes: Mapping[str, Shape]) -> Shape:
    return list(shapes.values())[-1]


def _weight(shape: Shape, shapes: Mapping[str, Shape]) -> float:
    """Return an instance's share of the GPU: of its compute or its memory, whichever is larger."""
    return max(shape.compute / _whole(shapes).compute, shape.width / _whole(shapes).width)


def _kind(name: str, shapes: Mapping[str, Shape], number: int, scale: float = 1) -> SliceKind:
    return SliceKind(
        name=name,
        mode=Mode.MIG,
        memory_gb=int(name.partition(".")[2].removesuffix("gb")),
        compute=shapes[name].compute / _whole(shapes).compute,
        gpu_fraction=rounded_down(_weight(shapes[name], shapes) / scale),
        per_gpu=number,
        is_isolated=True,
    )


def _can_place(wanted: Sequence[Shape]) -> bool:
    taken = {0}
    for shape in wanted:
        masks = [(2**shape.width - 1) << start for start in shape.starts]
        taken = {used | mask for used in taken for mask in masks if not used & mask}
    return bool(taken)
