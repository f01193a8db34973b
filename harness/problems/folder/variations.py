"""Turns what a generator drew into harder inputs. robustness.py names them."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from harness.problems.folder.robustness import FAR_SHIFT, LAYOUTS, TINY
from harness.problems.measured.trees import is_float, map_tensors
from harness.problems.protocol import Tree
from harness.problems.standalone.forms import with_strides

LARGEST_SHIFT = 1e4
SPIKES = 3

# Each is tried in turn, until the function itself can take the input.
_STRENGTHS = {
    "scaled up": (30, 8, 3),
    "scaled far up": (1000, 100),
    **dict.fromkeys(("scaled down", "scaled apart"), (1e-3, 1 / 30)),
    TINY: (1e-9, 1e-6),
    "zero rows": (1, 0),
    "heavy tails": (1000, 100, 10),
    "spikes": (1e4, 1000, 100, 30),
    **dict.fromkeys(("large edge columns", "large edge rows"), (50, 8)),
    FAR_SHIFT: (0.2,),
    **dict.fromkeys(("shifted up", "shifted down", "shifted apart"), (1, 1 / 16, 1 / 256)),
}


def candidates(
    data: Tree, variation: str, seed: int, longest_sum: int, narrow: bool, eps: float = 0.0
) -> Iterator[Tree]:
    """The variation of `data`, strongest first. With `narrow`, a kernel may compute in float16's range.

    A shift leaves the spread that a rounding by `eps` would keep.
    """
    strengths: tuple[float, ...] = _STRENGTHS.get(variation, (1,))
    if narrow and not variation.startswith(("shifted", "zero")):
        strengths = tuple(strength for strength in strengths if 1 / 30 <= strength <= 30)
    for strength in strengths:
        yield map_tensors(_Change(variation, strength, seed, longest_sum, narrow, eps), data)


class _Change:
    def __init__(
        self, variation: str, strength: float, seed: int, longest_sum: int, narrow: bool, eps: float
    ) -> None:
        self._strength, self._narrow, self._eps = strength, narrow, eps
        self._seed, self._count = seed, 0
        self._keeps_strides = variation not in LAYOUTS
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            "shifted up": partial(self._shifted, (1, 1), longest_sum),
            "shifted down": partial(self._shifted, (-1, -1), longest_sum),
            "shifted apart": partial(self._shifted, (-1, 1), longest_sum),
            FAR_SHIFT: partial(self._shifted, (1, 1), 1),  # its check allows for what long sums then lose
            "scaled apart": self._first_scaled,
            "negated": torch.neg,
            "zero rows": self._zero_rows,
            "heavy tails": self._heavy_tails,
            "spikes": self._spikes,
            "large edge columns": partial(self._large_edges, slice(-1, None)),
            "large edge rows": partial(self._large_edges, slice(None, -1)),
            "transposed": _transposed,
            "padded rows": _padded,
        }
        self._change = changes.get(variation, lambda tensor: tensor * strength)

    def __call__(self, tensor: Tensor) -> Tensor:
        if not (is_float(tensor) and tensor.numel()):  # indices and masks must stay legal
            return tensor
        self._count += 1
        changed = self._change(tensor)
        # A kernel may hand other strides to the reference, and so never meet these values.
        return with_strides(changed, tensor.stride()) if self._keeps_strides else changed

    def _first_scaled(self, tensor: Tensor) -> Tensor:
        """A small update of the first argument would otherwise vanish in its roundings."""
        return tensor * self._strength if self._count == 1 else tensor

    def _shifted(self, signs: tuple[int, int], terms: int, tensor: Tensor) -> Tensor:
        """As far as the spread survives, in the dtype and in a float32 sum taken term by term."""
        eps = torch.finfo(torch.float16 if self._narrow and tensor.itemsize > 2 else tensor.dtype).eps
        far = min(
            LARGEST_SHIFT, 1 / (16 * max(eps, self._eps)), 0.25 / (terms * torch.finfo(torch.float32).eps)
        )
        # A formula that cancels gives round numbers, so the true variance must not be one.
        return 0.6 * tensor + signs[self._count % 2] * max(far, 2) * self._strength * _usual_size(tensor)

    def _zero_rows(self, tensor: Tensor) -> Tensor:
        """The same rows of every argument, so that they meet. At full strength, some of its own too."""
        rows = tensor.clone(memory_format=torch.contiguous_format)
        if rows.ndim > 1:
            rows.view(-1, rows.shape[-1])[::3] = 0
            if self._strength:
                rows.view(-1, rows.shape[-1])[1::3][(self._count - 1) % 4 :: 4] = 0
        elif rows.ndim and self._count == 1:
            rows.zero_()
        return rows

    def _heavy_tails(self, tensor: Tensor) -> Tensor:
        generator = torch.Generator(tensor.device).manual_seed(self._seed + self._count)
        share = torch.rand(tensor.shape, generator=generator, device=tensor.device)
        return share.clamp_(min=1 / self._strength).reciprocal_().mul_(tensor).to(tensor.dtype)

    def _spikes(self, tensor: Tensor) -> Tensor:
        """So few that an estimate from a sample misses them, or counts them too often."""
        spiked = tensor.clone(memory_format=torch.contiguous_format)
        places = random.Random(self._seed + self._count).choices(range(tensor.numel()), k=SPIKES)
        spiked.view(-1)[places] = min(self._strength * _usual_size(tensor), torch.finfo(tensor.dtype).max)
        return spiked

    def _large_edges(self, dimensions: slice, tensor: Tensor) -> Tensor:
        """A term that is dropped at an edge then outweighs the roundings of all the others."""
        at_an_edge = torch.zeros_like(tensor, dtype=torch.bool)
        for dimension in range(tensor.ndim)[dimensions]:
            for place in (0, -1) if tensor.shape[dimension] > 2 else ():
                at_an_edge.select(dimension, place).fill_(True)
        large = (tensor.abs() + _usual_size(tensor)).copysign_(tensor).mul_(self._strength)
        return torch.where(at_an_edge, large, tensor)


def _usual_size(tensor: Tensor) -> float:
    return float(tensor.reshape(-1)[: 1 << 16].double().nan_to_num(0, 0, 0).abs().mean()) or 1.0


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, with no dimension's stride what a contiguous tensor has."""
    if tensor.ndim == 1:
        return tensor.new_full((2 * len(tensor),), torch.nan)[::2].copy_(tensor)
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _padded(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        return tensor
    *rows, width = tensor.shape
    return tensor.new_full((*rows, width + 3), torch.nan)[..., :width].copy_(tensor)
