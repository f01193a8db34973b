"""Reduces a recorded tensor to the few rounded statistics that standalone/drawing.py draws from."""

import math

import torch
from torch import Tensor

from harness.problems.standalone import drawing
from harness.problems.standalone.drawing import Values

SAMPLE = 1 << 20
SPREAD = 0.1  # given to a constant, such as a new weight of ones, or a kernel could ignore it
MOST_ON = 0.9  # a mask that hid nothing in these steps may hide something in a later one
LEAST_IGNORED = 0.02
MASKED = -1e4  # at or below this, a number in an additive mask
SURELY_MASKED = -1e7  # and one among other real numbers
FEW_COLUMNS, MANY_ROWS = 32, 64
SURELY_NO_CHANCE = 8  # so many values in order are not so by chance


def resembling(tensor: Tensor, needs_gradient: bool, ignored: int | None) -> drawing.Like:
    """`ignored` is the label that the call says it ignores, which these steps may not have had."""
    shape, tensor = tuple(tensor.shape), tensor.detach()
    usual = torch.empty(shape, device="meta").stride()
    values: Values = drawing.Normal(0, 1)
    if tensor.numel():
        values = _reals(tensor, needs_gradient) if tensor.is_floating_point() else _integers(tensor, ignored)
    stride = None if tensor.stride() == usual else tensor.stride()
    return drawing.Like(shape, tensor.dtype, values, stride, needs_gradient)


def _reals(tensor: Tensor, needs_gradient: bool) -> Values:
    wide = tensor if tensor.itemsize > 1 else tensor.float()
    low, high = map(float, wide.aminmax())
    is_mask = (low, high) == (0, 1) or (low <= MASKED and high == 0)
    if is_mask and not needs_gradient and bool(((wide == low) | (wide == high)).all()):
        return _mask(wide == high, high, low)
    values = _unmasked(wide, low, high, needs_gradient)
    if low <= SURELY_MASKED < high and bool(((wide == low) | (wide > SURELY_MASKED)).all()):
        return drawing.Masked(values, _mask(wide > low, 0.0, low))
    return values


def _unmasked(wide: Tensor, low: float, high: float, needs_gradient: bool) -> Values:
    sample = wide.reshape(-1)[:: max(1, wide.numel() // SAMPLE) | 1].double()
    sample = sample[sample.isfinite() & (sample > SURELY_MASKED)]
    mean = _rounded(float(sample.mean())) if len(sample) else 0.0
    deviation = _rounded(float(sample.std(correction=0))) if len(sample) else 0.0
    if low == high or not deviation:
        return drawing.Normal(mean, _rounded(SPREAD * (abs(mean) or 1)))
    if low >= 0 and wide.ndim and bool(((wide.double().sum(-1) - 1).abs() < 0.01).all()):
        return drawing.Probabilities()
    if needs_gradient:  # a weight that has hardly moved from its start is nearly a constant
        deviation = max(deviation, _rounded(SPREAD * abs(mean)))
    is_fraction = low >= 0 and high <= 1 and not (needs_gradient and mean > 0.9)
    return drawing.Normal(mean, deviation, 0 if low >= 0 else None, 1 if is_fraction else None)


def _integers(tensor: Tensor, ignored: int | None) -> Values:
    tensor, is_bool = tensor.long(), tensor.dtype == torch.bool
    low, high = map(int, tensor.aminmax())
    if is_bool or (tensor.ndim and low >= 0 and high == 1 and ignored is None):
        return _mask(tensor == high, high, 1 - high)
    if not tensor.ndim or low == high:
        return drawing.Integers(low, high)
    is_marker = low < 0 and bool((tensor[tensor != low] >= 0).all())
    if is_marker or ignored is not None:
        marker = low if ignored is None else ignored
        share = max(LEAST_IGNORED, _rounded(float((tensor == marker).double().mean())))
        return drawing.Integers(int(tensor[tensor != marker].min()), high, marker, share)
    width, steps = tensor.shape[-1], tensor.diff()
    is_offsets = tensor.ndim == 1 and low == 0 and width > 2
    if bool((steps >= 0).all()) and width > 1 and (is_offsets or steps.numel() >= SURELY_NO_CHANCE):
        return drawing.Rising(low, high, bool((steps > 0).all()))
    if tensor.ndim > 1 and width <= FEW_COLUMNS and tensor.numel() >= MANY_ROWS * width:
        highs = tensor.reshape(-1, width).amax(0)
        if int(highs.max() - low) > 2 * int(highs.min() - low):  # columns that index different tables
            return drawing.Integers(low, tuple(highs.tolist()))
    # Few draws from a wide range are distinct by chance, and a kernel must not rely on that.
    repeats_due = tensor.numel() * (width - 1) / (2 * (high - low + 1))
    if repeats_due > 3 and bool((tensor.sort().values.diff() > 0).all()):
        return drawing.Distinct(low, high)
    return drawing.Integers(low, high)


def _mask(high: Tensor, on: float, off: float) -> drawing.Mask:
    if high.ndim > 1 and high.shape[-1] == high.shape[-2] > 2 and not bool(high.all()):
        for kept, values in ((high, (on, off)), (~high, (off, on))):
            if not bool(kept.triu(1).any()):
                lower = float(kept.sum() / torch.ones_like(kept).tril().sum())
                return drawing.Mask(*values, _share(lower), "causal")
    if high.ndim:
        # Each row keeps the value that no row lacked, as a softmax needs one key.
        if not bool(high.any(-1).all()) or (bool((~high).any(-1).all()) and bool((~high[..., 0]).all())):
            high, on, off = ~high, off, on
        steps = high.char().diff()
        for pattern, fits in (("prefix", steps <= 0), ("suffix", steps >= 0)):
            if bool(fits.all()) and not bool(high.all()):
                return drawing.Mask(on, off, _share(float(high.double().mean())), pattern)
    return drawing.Mask(on, off, _share(float(high.double().mean())))


def _share(share: float) -> float:
    return min(MOST_ON, _rounded(share))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}") if math.isfinite(number) else 0.0
