"""Draws fresh tensors that resemble recorded ones. Only a few rounded statistics of those were kept."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Shape = tuple[int, ...]


class Values(Protocol):
    def draw(self, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class Like:
    shape: Shape
    dtype: torch.dtype
    values: Values
    stride: Shape | None = None  # None is contiguous
    requires_grad: bool = False

    def draw(self) -> Tensor:
        if self.stride is None:
            tensor = self.values.draw(self.shape).to(self.dtype)
        else:
            distinct = tuple(size if step else 1 for size, step in zip(self.shape, self.stride, strict=True))
            memory = torch.empty_strided(distinct, self.stride, dtype=self.dtype)
            tensor = memory.copy_(self.values.draw(distinct)).as_strided(self.shape, self.stride)
        return tensor.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Normal:
    """Folded back at its bounds, so that it does not pile up there."""

    mean: float
    deviation: float
    low: float | None = None
    high: float | None = None

    def draw(self, shape: Shape) -> Tensor:
        values = torch.empty(shape).normal_(self.mean, self.deviation)
        if self.high is not None:
            values = self.high - (self.high - values).abs_()
        if self.low is not None:
            values = (self.low + (values - self.low).abs_()).clamp_(max=self.high or math.inf)
        return values


@dataclass(frozen=True)
class Probabilities:
    """They add up to 1 along the last dimension."""

    def draw(self, shape: Shape) -> Tensor:
        return torch.randn(shape).softmax(-1)


@dataclass(frozen=True)
class Integers:
    """From low to high, both included. A share of them is a marker, such as -100 for a label to ignore."""

    low: int
    high: int | tuple[int, ...]  # or one for each place in the last dimension
    marker: int = 0
    marked: float = 0.0

    def draw(self, shape: Shape) -> Tensor:
        values = self.low + torch.randint(2**62, shape) % (torch.tensor(self.high) - self.low + 1)
        marked = torch.rand(shape) < self.marked
        marked.view(-1)[:1] = False  # a mean over no label at all is NaN
        return values.masked_fill_(marked, self.marker)


@dataclass(frozen=True)
class Distinct:
    """Integers that do not repeat along the last dimension."""

    low: int
    high: int

    def draw(self, shape: Shape) -> Tensor:
        # Sorted draws from a narrower range, each moved up by its rank, are all different.
        rising = torch.randint(self.low, self.high - shape[-1] + 2, shape).sort().values + torch.arange(
            shape[-1]
        )
        return rising.gather(-1, torch.rand(shape).argsort())


@dataclass(frozen=True)
class Rising:
    """Integers from first to last along the last dimension, such as offsets and positions."""

    first: int
    last: int
    strictly: bool

    def draw(self, shape: Shape) -> Tensor:
        steps = torch.arange(shape[-1]) * self.strictly
        values = torch.randint(self.first, self.last - int(steps[-1]) + 1, shape).sort().values + steps
        values[..., 0], values[..., -1] = self.first, self.last
        return values


@dataclass(frozen=True)
class Mask:
    """Each row keeps at least one `on`. The pattern is "scattered", "prefix", "suffix" or "causal"."""

    on: float
    off: float
    share: float  # that is on; of a causal mask, in its lower triangle
    pattern: str = "scattered"

    def draw(self, shape: Shape) -> Tensor:
        on = torch.rand(shape) < self.share
        if self.pattern == "causal":
            on = on.tril() | torch.eye(shape[-1], dtype=torch.bool)
        elif self.pattern in ("prefix", "suffix"):
            # Any length can occur, the full and the least one often. Their mean is the share.
            chance, kind = torch.rand(2, *shape[:-1], 1)
            kept = torch.where(kind < 0.25, chance < self.share, chance ** (1 / max(self.share, 1e-6) - 1))
            on = torch.arange(shape[-1]) < (kept * shape[-1]).round_().clamp_(min=1)
            on = on.flip(-1) if self.pattern == "suffix" else on
        elif shape:
            on.scatter_(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)
        return torch.tensor([self.off, self.on], dtype=torch.float64)[on.long()]


@dataclass(frozen=True)
class Masked:
    """Such as logits to which a mask has been added."""

    values: Values
    mask: Mask

    def draw(self, shape: Shape) -> Tensor:
        values, mask = self.values.draw(shape), self.mask.draw(shape)
        return torch.where(mask == 0, values, mask)


def draw(data: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    return tree_map_only(Like, Like.draw, data)
