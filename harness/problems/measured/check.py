"""Judges a kernel's results by the reference's own error, doing no more work than the answer needs.

1. A result within the floor of the reference's passes.
2. Otherwise a float64 run is the truth, and each element may also err by a few times what the reference does.
   If the reference rounds more coarsely inside than its result shows, the floor follows its measured error.
3. The reference may have been lucky on this input. So it runs again on inputs that are a rounding away, and
   an element passes if one of these runs errs enough there. It also runs with its ties broken otherwise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.problems.measured import trees
from harness.problems.measured.attention import AttentionJitter
from harness.problems.measured.limits import (
    OWN_ERRORS,
    Floor,
    Precision,
    in_range,
    limits,
    relative_error,
    within_floor,
)
from harness.problems.measured.modes import Jitter
from harness.problems.measured.picks import Pick, Picking, TieBreak, first_miss, first_repeat
from harness.problems.measured.reference import Reference, Results
from harness.problems.protocol import Tree

NEARBY_RUNS = 16
EPS_PER_ERROR = 8  # one rounding errs by about an eighth of its eps, on average
FEW_ELEMENTS = 64  # their error may be small by luck, so it is also measured on other inputs
OTHER_INPUTS = 4
DISCRETE_JITTER = 2  # roundings of the input, within which an index or a quantised value may flip

_INDICES = (torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Tolerance:
    """One that the user gave, as torch.testing.assert_close takes it."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class _Doubts:
    """The elements that have not passed yet."""

    place: Tensor
    got: Tensor
    truth: Tensor
    least: Tensor
    limit: Tensor

    def where(self, kept: Tensor) -> "_Doubts":
        return _Doubts(*(column[kept] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.place)


class ResultCheck:
    """Of any number of results, on one input. Its methods return a message, which is empty for a pass."""

    def __init__(
        self,
        reference: Reference,
        data: Tree,
        allowed: Precision,
        has_truth: bool = True,
        runs: int = NEARBY_RUNS,
    ) -> None:
        self._runs = runs
        self._reference, self._data, self._allowed, self._has_truth = reference, data, allowed, has_truth
        self._behaviour = reference.behaviour(data)
        dtypes = [tensor.dtype for tensor in trees.tensors(data) if trees.is_float(tensor)]
        self._coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        self.own = reference.results(data)
        self.shares: dict[str, float] = {}  # by result: the most of its limit that any element has taken

    def by_tolerance(self, name: str, result: Any, tolerance: Tolerance) -> str:
        if (plain := self._compare_plainly(name, result)) is not None:
            return plain
        got, own = self._numbers(result), self._numbers(self.own[name])
        for start, (ours, theirs) in _in_float64(got, own.to(got.device)):
            far = ~torch.isclose(ours, theirs, tolerance.rtol, tolerance.atol, equal_nan=True)
            if far.any():
                first = int(far.nonzero()[0])
                return (
                    f"{_element(name, got, start + first)} is {float(ours[first]):.9g}, which is not "
                    f"close to {float(theirs[first]):.9g} (rtol {tolerance.rtol:g}, atol {tolerance.atol:g})."
                )
        return ""

    def by_measure(self, name: str, result: Any) -> str:
        if (plain := self._compare_plainly(name, result)) is not None:
            return plain
        got = self._numbers(result)
        own = self._numbers(self.own[name]).to(got.device)
        floor = None
        if self._behaviour.picks and own.dtype in _INDICES and (pick := self._pick_behind(own)):
            return self._by_keys(name, got, own, pick)
        if trees.is_float(own):
            floor = Floor.of(own.dtype, self._behaviour.longest_sum, self._allowed)
            if self._is_within_floor(name, got, own, floor):
                return ""
            if self._behaviour.coarsest_eps > max(torch.finfo(own.dtype).eps, self._allowed.eps):
                allowed = replace(self._allowed, eps=max(self._allowed.eps, self._measured_eps(name, own)))
                floor = Floor.of(own.dtype, self._behaviour.longest_sum, allowed)
        for doubts in self._doubts(name, got, own, self._like(own, name, self._truth), floor):
            doubts = self._after_other_ties(name, own, doubts, floor)
            if doubts := self._after_nearby_runs(name, own, doubts, floor):
                if floor and self._reference.has_lacked_memory():
                    self._require_a_plain_error(name, got, own)
                return _describe(name, got, own, doubts, floor is not None)
        return ""

    @cached_property
    def _truth(self) -> Results | None:
        if not self._has_truth:
            return None
        return self._reference.other_results(self._data, wide=True)

    @cached_property
    def _on_other_inputs(self) -> list[tuple[Results, Results]]:
        """The reference's results and the true ones, on inputs far enough away to round otherwise."""
        pairs = []
        for run in range(OTHER_INPUTS):
            data = trees.map_tensors(Jitter(self._behaviour.coarsest_eps, 0, 2 * run), self._data)
            own, truth = (self._reference.other_results(data, wide) for wide in (False, True))
            if own and truth:
                pairs.append((own, truth))
        return pairs

    def _pick_behind(
        self, own: Tensor, like: Pick | None = None, wide: bool = False, jitter: Jitter | None = None
    ) -> Pick | None:
        picking = Picking(own, like)
        self._reference.other_results(self._data, wide, jitter, picking)
        return picking.found

    def _by_keys(self, name: str, got: Tensor, own: Tensor, pick: Pick) -> str:
        def other_keys() -> Iterator[Tensor]:
            if pick.exact and not self._allowed.eps:
                return
            for wide, jitter in [(True, None), *self._nearby(None)]:
                if other := self._pick_behind(own, pick, wide, jitter):
                    yield other.keys

        if (place := first_miss(pick, got, own, other_keys)) is not None:
            cause = f"and should be {int(own.reshape(-1)[place])}"
        elif (place := first_repeat(pick, got)) is not None:
            cause = "an index that its row already holds"
        else:
            return ""
        return f"{_element(name, got, place)} is {int(got.reshape(-1)[place])}, {cause}."

    def _measured_eps(self, name: str, own: Tensor) -> float:
        """The precision that the reference's error on this result amounts to, and at most its coarsest."""
        most, total, count = self._behaviour.coarsest_eps, 0.0, 0
        others = self._on_other_inputs if self._truth and own.numel() < FEW_ELEMENTS else []
        for pair in [(self.own, self._truth), *others]:
            for _, (theirs, exact) in _in_float64(*(self._like(own, name, each) for each in pair)):
                errors = relative_error(theirs, in_range(exact, theirs, own.dtype), most)
                total, count = total + float(errors.sum()), count + len(errors)
        return min(most, EPS_PER_ERROR * total / max(count, 1))

    def _require_a_plain_error(self, name: str, got: Tensor, own: Tensor) -> None:
        """Short of memory, the float64 run is missing, and cuDNN may have left TF32 for a finer method."""
        coarsest = self._behaviour.coarsest_eps
        if coarsest <= max(torch.finfo(own.dtype).eps, self._allowed.eps):
            return
        floor = Floor.of(own.dtype, self._behaviour.longest_sum, replace(self._allowed, eps=coarsest))
        if self._is_within_floor(name, got, own, floor):
            raise torch.OutOfMemoryError(
                f"{name} differs only as the function's coarser roundings may make it, and there is too "
                "little memory to measure those. Free memory, make the case smaller, or set PRECISION."
            )

    def _compare_plainly(self, name: str, result: Any) -> str | None:
        """None if it takes arithmetic."""
        own = self.own[name]
        if trees.identical(result, own):
            return ""
        if isinstance(own, Tensor):
            return f"{name} differs." if own.is_floating_point() and not trees.can_be_nan(own) else None
        if type(own) is float and type(result) is float:
            return None
        return "" if result == own else f"{name} is {result!r:.80}, and should be {own!r:.80}."

    def _numbers(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor):
            return torch.tensor(result, dtype=self._coarsest)
        return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result

    def _like(self, own: Tensor, name: str, results: Results | None) -> Tensor:
        """That result of another run, or the reference's own if the run gave none of its shape."""
        found = results.get(name) if results else None
        if isinstance(found, float):
            found = torch.tensor(found, dtype=torch.float64)
        if not isinstance(found, Tensor) or (found := self._numbers(found)).shape != own.shape:
            return own
        return found.to(own.device)

    def _is_within_floor(self, name: str, got: Tensor, own: Tensor, floor: Floor) -> bool:
        worst = 0.0
        for _, (ours, theirs) in _in_float64(got, own):
            if (worst := max(worst, float(within_floor(ours, theirs, floor).max()))) > 1:
                return False
        self._note_share(name, worst)
        return True

    def _note_share(self, name: str, share: float) -> None:
        self.shares[name] = max(share, self.shares.get(name, 0.0))

    def _doubts(
        self, name: str, got: Tensor, own: Tensor, truth: Tensor, floor: Floor | None
    ) -> Iterator[_Doubts]:
        """In batches of about a piece."""
        batch: list[_Doubts] = []
        for start, (ours, theirs, exact) in _in_float64(got, own, truth):
            if floor:
                exact = in_range(exact, theirs, own.dtype)
                least, limit, excused = limits(theirs, exact, floor)
                share = ((ours - exact).abs_() / limit).masked_fill_(excused | (ours == theirs), 0)
                passed = share <= 1
                self._note_share(name, float(share.nan_to_num_(1).clamp_(max=1).max()))
            else:
                passed = (ours == theirs) | (ours == exact) | theirs.isnan()
                if got.dtype == torch.int64:  # float64 cannot tell large ones apart
                    whole = [each.reshape(-1)[start : start + len(ours)] for each in (got, own, truth)]
                    passed = (whole[0] == whole[1]) | (whole[0] == whole[2])
                exact, least, limit = theirs, theirs, theirs
            place = (~passed).nonzero()[:, 0]
            batch.append(_Doubts(place + start, ours[place], exact[place], least[place], limit[place]))
            if sum(map(len, batch)) >= trees.PIECE or start + len(ours) == got.numel():
                yield _Doubts(*map(torch.cat, zip(*(vars(each).values() for each in batch), strict=True)))
                batch = []

    def _after_other_ties(self, name: str, own: Tensor, doubts: _Doubts, floor: Floor | None) -> _Doubts:
        for last in (False, True) if self._behaviour.orders else ():
            if doubts:
                results = self._reference.other_results(self._data, False, mode=TieBreak(last))
                other = _pick(self._like(own, name, results), doubts.place)
                limit = doubts.limit + floor.relative * other.abs().nan_to_num_(0, 0, 0) if floor else 0
                doubts = doubts.where(~((doubts.got == other) | ((doubts.got - other).abs_() <= limit)))
        return doubts

    def _nearby(self, floor: Floor | None) -> list[tuple[bool, Jitter]]:
        """Of each run: whether it is in float64, and how it is moved."""
        eps = torch.finfo(self._coarsest).eps
        sizes = floor or Floor.of(self._coarsest, self._behaviour.longest_sum, self._allowed)
        jitter, of_sums = sizes.jitter, sizes.sum_jitter
        if not floor:  # here a run must reach as far as the kernel did, and not a share of the way
            jitter, of_sums = max(DISCRETE_JITTER * max(eps, self._allowed.eps), jitter), OWN_ERRORS * of_sums
        wide = jitter < eps / 2  # the input's dtype could not hold so small a change
        kind = AttentionJitter if self._behaviour.differentiates_attention else Jitter
        return [(wide, kind(jitter, of_sums, run, sizes.function_jitter)) for run in range(self._runs)]

    def _after_nearby_runs(self, name: str, own: Tensor, doubts: _Doubts, floor: Floor | None) -> _Doubts:
        for wide, jitter in self._nearby(floor):
            if not doubts or (floor and not doubts.got.isfinite().all()):
                break
            results = self._reference.other_results(self._data, wide, jitter)
            nearby = _pick(self._like(own, name, results), doubts.place)
            moved = (nearby - doubts.truth).abs_().nan_to_num_(0, 0, 0)
            error = (doubts.got - doubts.truth).abs_()
            if floor:
                passed = error <= doubts.least + OWN_ERRORS * moved
            elif self._behaviour.picks and own.dtype == torch.int64:  # of near ties, any may be picked
                passed = (moved > 0) & (doubts.got >= 0) & (doubts.got < self._largest_input)
            else:
                passed = (moved > 0) & (error <= moved)
            doubts = doubts.where(~passed)
        return doubts

    @property
    def _largest_input(self) -> int:
        return max(tensor.numel() for tensor in trees.tensors(self._data))


def _in_float64(*alike: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    for number, group in enumerate(trees.pieces(*alike) if alike[0].numel() else ()):
        yield number * trees.PIECE, [piece.double() for piece in group]


def _pick(tensor: Tensor, places: Tensor) -> Tensor:
    return trees.bits(tensor).reshape(-1)[places].view(tensor.dtype).double()  # float8 cannot be indexed


def _element(name: str, tensor: Tensor, place: int) -> str:
    index = ", ".join(map(str, np.unravel_index(place, tensor.shape))) if tensor.ndim else ""
    return f"{name}[{index}]" if index else name


def _describe(name: str, got: Tensor, own: Tensor, doubts: _Doubts, is_float: bool) -> str:
    errors = (doubts.got - doubts.truth).abs()
    worst = int((errors / doubts.limit if is_float else errors).nan_to_num(math.inf).argmax())
    element = _element(name, got, int(doubts.place[worst]))
    value, truth = float(doubts.got[worst]), float(doubts.truth[worst])
    others = f" At least {len(doubts):,} of {got.numel():,} elements are off." if len(doubts) > 1 else ""
    if not is_float:
        return f"{element} is {value:.17g}, and should be {truth:.17g}.{others}"
    reference = float(_pick(own, doubts.place[worst : worst + 1]))
    return (
        f"{element} is {value:.9g}, which is not close to the true {truth:.9g}. The reference errs by "
        f"{abs(reference - truth):.2g} there, and a kernel may by {float(doubts.limit[worst]):.2g}.{others}"
    )
