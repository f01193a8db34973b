"""Argmax, topk, sort and their kin: an index is judged by its key, and a tie may be broken either way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.problems.measured.modes import PICKS, Mode, breaks_ties_freely, named_arguments
from harness.problems.measured.trees import is_float

_EXACT = {"abs", "neg", "clone", "cat", "stack", "flip", "relu", "masked_fill"}


@dataclass(frozen=True)
class Pick:
    number: int  # among the picks of one call
    keys: Tensor
    dim: int
    shape: tuple[int, ...]  # of the indices that were returned, with `dim` kept
    any_tie: bool  # any of equal keys may be picked
    exact: bool  # no rounding went into the keys


class Picking(Mode):
    """Finds the operation that gave `result`, or its first few places. With `like`, that pick again."""

    def __init__(self, result: Tensor, like: Pick | None = None) -> None:
        super().__init__()
        self._result, self._like = result, like
        self._count, self._exact = 0, True
        self.found: Pick | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.strip("_")
        if name in PICKS and (isinstance(result, tuple) or name.startswith("arg")) and args[0].ndim:
            self._count += 1
            arguments = named_arguments(func, args, kwargs)
            dim = arguments.get("dim", None if name.startswith("arg") else -1)
            keys, dim = (args[0].reshape(-1), 0) if dim is None else (args[0], dim % args[0].ndim)
            if shape := self._match(keys, dim, result[1] if isinstance(result, tuple) else result):
                any_tie = breaks_ties_freely(name, arguments)
                self.found = Pick(self._count, keys.detach().clone(), dim, shape, any_tie, self._exact)
        elif not (func.is_view or name in _EXACT):
            self._exact = False
        return result

    def _match(self, keys: Tensor, dim: int, indices: Tensor) -> tuple[int, ...]:
        if like := self._like:
            return like.shape if (self._count, keys.shape) == (like.number, like.keys.shape) else ()
        if not indices.numel():
            return ()
        indices = indices.reshape(*keys.shape[:dim], -1, *keys.shape[dim + 1 :])
        places = self._result.numel() * indices.shape[dim] // indices.numel()
        first = indices.narrow(dim, 0, min(places, indices.shape[dim]))
        is_it = torch.equal(first.reshape(-1), self._result.reshape(-1).to(first))
        return tuple(first.shape) if is_it else ()


class TieBreak(Mode):
    """Where topk and sort may take any of equal keys, they take the first, or the last."""

    def __init__(self, last: bool) -> None:
        super().__init__()
        self._last = last

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = func.overloadpacket.__name__, named_arguments(func, args, kwargs)
        if name not in ("topk", "sort") or func._schema.is_mutable or not breaks_ties_freely(name, given):
            return func(*args, **(kwargs or {}))
        keys, dim = args[0], given.get("dim", -1)
        falling = given.get("largest", True) if name == "topk" else given.get("descending", False)
        values, indices = (keys.flip(dim) if self._last else keys).sort(
            stable=True, dim=dim, descending=falling
        )
        indices = keys.size(dim) - 1 - indices if self._last else indices
        return tuple(
            each.narrow(dim, 0, given.get("k", keys.size(dim))).contiguous() for each in (values, indices)
        )


def first_repeat(pick: Pick, got: Tensor) -> int | None:
    """The flat place of an index that its row has given before."""
    ranked, places = got.reshape(pick.shape).sort(dim=pick.dim, stable=True)
    again = ranked.diff(dim=pick.dim, prepend=ranked.narrow(pick.dim, 0, 1) - 1) == 0
    return _first(torch.zeros_like(again).scatter_(pick.dim, places, again))


def first_miss(
    pick: Pick, got: Tensor, own: Tensor, other_keys: Callable[[], Iterable[Tensor]]
) -> int | None:
    """The flat place of an index whose key is further from the right one than roundings can move them."""
    got, own = (each.reshape(pick.shape).to(pick.keys.device, torch.int64) for each in (got, own))
    if (place := _first((got < 0) | (got >= pick.keys.shape[pick.dim]))) is not None:
        return place

    def both(keys: Tensor) -> Tensor:
        found = torch.stack([keys.gather(pick.dim, each) for each in (got, own)])
        return found.double() if found.is_floating_point() else found

    keys = both(pick.keys)
    missed = (got != own) & ~keys[1].isnan()
    if pick.any_tie:
        missed &= keys[0] != keys[1]
    if is_float(pick.keys) and missed.any():
        gap = (keys[0] - keys[1]).abs_()
        rounding = torch.finfo(pick.keys.dtype).eps * keys[1].abs().nan_to_num_(0, 0, 0)
        for others in other_keys():
            reach = (both(others) - keys).abs_().nan_to_num_(0, 0, 0).sum(0).add_(rounding)
            if not (missed := missed & ~(gap < reach)).any():
                break
    return _first(missed)


def _first(flags: Tensor) -> int | None:
    return int(flags.reshape(-1).byte().argmax()) if flags.any() else None
