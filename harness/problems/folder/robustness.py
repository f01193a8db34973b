"""The cases of a folder's robustness set. variations.py makes their inputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.problems.protocol import Case

DIRTY_BUFFERS = "dirty buffers"
FAR_SHIFT = "shifted far up"
TINY = "scaled far down"
UNEVEN = "uneven indices"
SHRINKING = ("scaled down", TINY, "scaled apart")  # to rule out the first is to rule out all
VALUES = (
    *("scaled up", "scaled far up", *SHRINKING),
    *("shifted up", "shifted down", "shifted apart", FAR_SHIFT),
    *("negated", "zero rows", "heavy tails", "spikes", "large edge columns", "large edge rows"),
)
LAYOUTS = ("transposed", "padded rows")
SHAPES = ("ragged", "small", "halved", "other rows", "other columns")
VARIATIONS = (*VALUES, UNEVEN, *LAYOUTS, *SHAPES)

_SMALL_SIZES = (3, 7, 13, 19, 29, 37)

Shapes = list[list[int]]


def further_draws(cases: Sequence[Case]) -> list[Case]:
    """Only the folder knows which inputs are legal, so these are its own cases, on further seeds."""
    return [
        Case(f"{case.name} (draw {draw})", case.params, variation=variation)
        for draw, variation in enumerate(("", DIRTY_BUFFERS), 1)
        for case in cases
    ]


def varied(cases: Sequence[Case], timed: Sequence[Case], skipped: Sequence[str]) -> list[Case]:
    """A kernel may choose its method by shape, so each case gets every kind of values."""
    found = []
    for case in cases:
        names = (*VALUES, UNEVEN, *(LAYOUTS if case in timed else ()))
        if case in (timed[0], timed[-1]):  # each new shape may cost a compilation
            by_shapes = {other_shapes(case, name): name for name in reversed(SHAPES) if name not in skipped}
            names += tuple(name for shapes, name in reversed(by_shapes.items()) if shapes)
        found += [
            replace(case, name=f"{case.name} ({name})", variation=name)
            for name in names
            if name not in skipped
        ]
    return found


def listed_shapes(case: Case) -> Shapes:
    """From a parameter such as shapes="64x512,512". Empty if the case has none."""
    text = str(case.params.get("shapes"))
    if not re.fullmatch(r"[0-9]{1,12}([x,][0-9]{1,12})*", text):
        return []
    return [[int(size) for size in shape.split("x")] for shape in text.split(",")]


def other_shapes(case: Case, variation: str) -> str:
    """The parameter `shapes` for this variation. Empty if it would be the case's own."""
    shapes = listed_shapes(case)
    if not shapes:
        return ""
    sizes = sorted({size for shape in shapes for size in shape if size > 1})
    # Sizes that are equal stay equal, since the function may need them to be.
    changes: dict[str, Callable[[int], int]] = {
        "ragged": lambda size: size + 3 + size % 2,
        "small": lambda size: min(size, _SMALL_SIZES[min(sizes.index(size), len(_SMALL_SIZES) - 1)]),
        "halved": lambda size: size // 2,
        "other columns": lambda size: size + 5 if size == shapes[0][-1] else size,
    }
    if variation == "other rows":  # but for this one, which makes a square input oblong
        first = shapes[0]
        new = [[first[0] + 1, *shape[1:]] if _shares_rows(shape, first) else shape for shape in shapes]
    else:
        new = [[changes[variation](size) if size > 1 else 1 for size in shape] for shape in shapes]
    return "" if new == shapes else ",".join("x".join(map(str, shape)) for shape in new)


def _shares_rows(shape: list[int], first: list[int]) -> bool:
    return shape[0] == first[0] and (len(shape) == len(first) or first[0] != first[-1])
