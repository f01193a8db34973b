"""How far each element of one piece of a result may lie from the truth."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDINGS = 3  # of the result's dtype, or of the lower precision that the user allows
ARITHMETIC_ROUNDINGS = 16  # of float32 or float64: a GPU's fast exp and division are a few off
FUNCTION_ROUNDINGS = 2  # by which two right ways to take a power differ, such as pow and exp of a log
TERM_BY_TERM = 0.15  # roundings times √terms: the usual error of a sum that is taken in one chain
SUM_ROUNDINGS = 2  # times √terms, which holds that error's worst
LARGEST_DRIFT = 0.02
OWN_ERRORS = 4
BLOCK = 1024  # neighbouring elements, which share a scale
MASK = 1e3  # a block's largest elements get a scale of their own if they are this large, nearly equal,
GAP = 64  # and this many times the rest
INACCURATE = 0.25  # an error of this share of the scale excuses the element


@dataclass(frozen=True)
class Precision:
    """What a kernel may compute in, where that is coarser than its result's dtype."""

    eps: float = 0.0
    step: float = 0.0  # its smallest number
    drifts: bool = False  # the terms of a sum are so alike that its roundings may all point one way


@dataclass(frozen=True)
class Floor:
    """What any kernel may err by, however exact the reference is."""

    relative: float
    absolute: float
    jitter: float  # the relative change of the input that stands for another way to round and to sum
    sum_jitter: float  # the same of a sum's result, for each root of its terms
    function_jitter: float  # and of the result of exp or pow

    @staticmethod
    def of(dtype: torch.dtype, longest_sum: int, allowed: Precision) -> "Floor":
        info = torch.finfo(dtype)
        eps, arithmetic = max(info.eps, allowed.eps), min(info.eps, torch.finfo(torch.float32).eps)
        # Kernels may flush float32's denormals to zero, but float16's are ordinary values.
        step = info.tiny * info.eps if dtype == torch.float16 else info.tiny
        summing = math.sqrt(longest_sum) * arithmetic
        drift = min(LARGEST_DRIFT, longest_sum * arithmetic / 4) if allowed.drifts else 0
        return Floor(
            ROUNDINGS * eps + ARITHMETIC_ROUNDINGS * arithmetic + SUM_ROUNDINGS * summing + drift,
            ROUNDINGS * max(step, allowed.step),
            max(eps / 2, 2 * TERM_BY_TERM * summing),
            TERM_BY_TERM * arithmetic,
            FUNCTION_ROUNDINGS * arithmetic,
        )


class Scales:
    """Means over each element's neighbours, in which a mask's -1e9 does not hide the rest."""

    def __init__(self, values: Tensor) -> None:
        self._length = len(values)
        self._magnitudes = values.abs().nan_to_num_(0, 0, 0)
        blocks = self._blocks(self._magnitudes)
        largest = blocks.amax(1, keepdim=True)
        top = blocks >= 0.99 * largest
        rest = blocks.masked_fill(top, 0).amax(1, keepdim=True)
        self._apart = top & (largest >= MASK) & (largest > GAP * rest)
        self._counts = [
            part.sum(1, keepdim=True).clamp_(min=1) for part in (self._apart, (blocks > 0) & ~self._apart)
        ]
        self.size = self.at_least_usual(self._magnitudes)

    def at_least_usual(self, amounts: Tensor) -> Tensor:
        """Each amount, or the usual one among its neighbours if that is more."""
        blocks = self._blocks(amounts)
        top = blocks.masked_fill(~self._apart, 0).sum(1, keepdim=True) / self._counts[0]
        rest = blocks.masked_fill(self._apart, 0).sum(1, keepdim=True) / self._counts[1]
        return torch.maximum(blocks, torch.where(self._apart, top, rest)).view(-1)[: self._length]

    def _blocks(self, values: Tensor) -> Tensor:
        spare = -self._length % BLOCK
        return (torch.nn.functional.pad(values, (0, spare)) if spare else values).view(-1, BLOCK)


def in_range(truth: Tensor, own: Tensor, dtype: torch.dtype) -> Tensor:
    """The truth, without what `dtype` is far from holding, which would swamp the scale of its neighbours.

    There a finite result of the reference stands for it, such as a mask's value. An overflow stays excused.
    """
    beyond = ~(truth.abs() / 2 <= torch.finfo(dtype).max) & (truth != own)
    return torch.where(beyond, own.where(own.isfinite(), math.nan), truth)


def relative_error(own: Tensor, truth: Tensor, most: float) -> Tensor:
    """Of each element that is not a true zero. `most` keeps a few wild ones from ruling a mean."""
    errors = (own - truth).abs_().div_(Scales(truth).size).nan_to_num_(0).clamp_(max=most)
    return errors[truth != 0]


def within_floor(got: Tensor, own: Tensor, floor: Floor) -> Tensor:
    """The share of the floor that each element's distance from the reference takes."""
    share = (got - own).abs_().div_(Scales(own).size.mul_(floor.relative).add_(floor.absolute))
    return share.masked_fill_(got == own, 0).nan_to_num_(math.inf)


def limits(own: Tensor, truth: Tensor, floor: Floor) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's floor and whole limit, and whether the reference is too far off to judge it by."""
    scales = Scales(truth)
    least = scales.size * floor.relative + floor.absolute
    own_error = (own - truth).abs_().nan_to_num_(0, 0, 0)
    unsound = ~own.isfinite() & (own != truth)
    excused = unsound | (own_error > torch.maximum(INACCURATE * scales.size, least))
    return least, least + OWN_ERRORS * scales.at_least_usual(own_error.masked_fill_(excused, 0)), excused
