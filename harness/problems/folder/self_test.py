"""Tests a folder's check before any kernel meets it. Its seeds are fixed, so every judge finds the same."""

import itertools
import json
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.errors import UsageError
from harness.problems.folder import memory
from harness.problems.measured import trees
from harness.problems.protocol import Assurance, Case, Tree

if TYPE_CHECKING:
    from harness.problems.folder.oracle import FolderOracle

OTHER_DRAWS = 4
DISTINCT_DRAWS = 8
FEW_BYTES = 64  # smaller inputs may repeat by chance
PLAIN_ERROR = 0.05  # a measured check that passes so large an error says little
REPEATABLE = 0.05  # of its size: the most that a result may differ by from one run to the next

BLUNT = f"The check passes an output that is {PLAIN_ERROR:.0%} too large"

Kind = Literal["zeros", "NaN", "stale", "enlarged"]

_PASSES = {
    "zeros": "passes zeros in place of {outputs}",
    "NaN": "passes NaN in place of {outputs}",
    "stale": "passes the output of another input",
}


@dataclass(frozen=True)
class Fault:
    """A wrong answer that the check passed."""

    kind: Kind
    outputs: tuple[str, ...]  # the names of those that were wrong
    is_whole: bool  # no output was right


class SelfTest:
    def __init__(self, oracle: "FolderOracle", device: torch.device) -> None:
        self._oracle, self._device = oracle, device
        self._notices: dict[str, str] = {}  # one for each kind of fault
        self._caveat = ""  # for the promoted file's header

    def run(self, tests: Sequence[Case], timed: Sequence[Case]) -> Assurance:
        oracle, forms = self._oracle, list[str]()
        for number, case in enumerate({case.name: case for case in (*tests, *timed)}.values()):
            with memory.fitting(case, self._device):
                data = self._draw(case, 0)
                oracle.note_input(case, data)
                memory.require_room(
                    case, self._device, trees.size(data), trees.size(oracle.output_like(data))
                )
                output, left = self._right_answer(case, data, repeat=number == 0 or case == timed[0])
                if oracle.task.function:
                    forms.append(json.dumps(oracle.code.form(data, output, left, self._writes(data))))
                sizes = trees.size(data), trees.size(output)
                memory.require_room(case, self._device, *sizes, memory.peak(self._device))
                if case in timed:
                    self._try_wrong_answers(case, data, output, left)
                if case in timed[:1] and oracle.task.function and oracle.task.function.is_measured:
                    self._try_a_plain_error(case, data, output, left)
                del data, output, left
        return Assurance(
            oracle.verified_by() + self._caveat,
            tuple(dict.fromkeys(forms)),
            tuple(self._notices.values()),
        )

    def _draw(self, case: Case, seed: int) -> Tree:
        return self._oracle.generate(case, seed, self._device)[0]

    def _writes(self, data: Tree) -> tuple[int, ...]:
        written = self._oracle.reference.behaviour(data).written
        names = [name for name, each in trees.named("data", data).items() if isinstance(each, Tensor)]
        return tuple(place for place, name in enumerate(names) if name in written)

    def _right_answer(self, case: Case, data: Tree, repeat: bool) -> tuple[Tree, Tree]:
        """The reference must pass. With `repeat` it runs twice, and once more from a fresh import."""
        oracle = self._oracle
        before = self._random_state()
        output, left = oracle.reference.call(data)
        draws = self._random_state() != before
        is_measured = bool(oracle.task.function and oracle.task.function.is_measured)
        complaint = oracle.judge(data, _spare(output), left)[0]
        # The measured check excuses whatever the reference does, so it cannot be asked about these.
        nans = trees.count(Tensor.isnan, output)
        if nans and (complaint or is_measured):
            self._refuse(
                case,
                f"gives NaN in {nans:,} places, so these inputs are outside its domain. Make generate_input "
                "draw data like your real data, such as positive numbers for a logarithm.",
            )
        if not (repeat or complaint):
            return output, left

        def disagrees(other: Tree, exactly: bool) -> bool:
            if is_measured or complaint:
                return _differs(output, other, 0 if exactly else REPEATABLE)
            return bool(oracle.judge(data, other, left)[0])

        again = oracle.reference.call(data)[0]
        is_exact = trees.identical(output, again)
        if not is_exact and disagrees(again, exactly=draws):
            cause = (
                "draws random numbers, as dropout does. Turn that off, or pass the noise in as an argument."
                if draws
                else "keeps state between calls, or reads unwritten memory. Pass state in as an argument."
            )
            self._refuse(case, f"gives two results for one input: it {cause}")
        del again
        if complaint:
            self._refuse(case, f"fails the problem's own check: {complaint[:500]}")
        if (afresh := self._after_a_fresh_import(data)) and disagrees(
            afresh[0], exactly=is_exact and self._device.type == "cpu"
        ):
            self._refuse(
                case,
                "gives another result each time that it is imported, as with the random weights of a "
                "module-level nn.Linear. Pass the weights in as arguments, or seed or load them.",
            )
        return output, left

    def _after_a_fresh_import(self, data: Tree) -> list[Tree]:
        """Empty if the folder cannot be imported twice, as one that registers an operator cannot."""
        torch.seed()
        np.random.seed()
        with suppress(UsageError):
            code = type(self._oracle.code)(self._oracle.task)
            return [code.ref_kernel(self._oracle.reference.spare(data))]
        return []

    def _try_wrong_answers(self, case: Case, data: Tree, output: Tree, left: Tree) -> None:
        outputs = trees.named("output", output)
        for kind, spoil in _SPOILERS.items():
            spoilable = tuple(
                name for name, leaf in outputs.items() if not trees.identical(spoil(leaf), leaf)
            )
            for names in dict.fromkeys([*((name,) for name in spoilable), spoilable] if spoilable else []):
                wrong, fault = partial(_replaced, names, spoil), Fault(kind, names, names == spoilable)
                while self._passes(data, wrong(output), left) and self._often_passes(case, wrong):
                    if not self._mend(case, fault):
                        break
        if self._has_distinct_inputs(case, data) and output is not None:
            while self._passes_elsewhere(case, output):
                if not self._mend(case, Fault("stale", tuple(outputs), True)):
                    break

    def _try_a_plain_error(self, case: Case, data: Tree, output: Tree, left: Tree) -> None:
        """The tolerance follows the function's own error, however large that is."""
        wrong = _enlarged(output)
        if (
            not trees.identical(wrong, output)
            and self._passes(data, wrong, left)
            and self._often_passes(case, _enlarged)
            and all(  # a varied input must catch it more than by luck
                any(self._passes_on(other, seed, _enlarged) for seed in (1, 2))
                for other in self._oracle.other_inputs(case)
            )
        ):
            self._caveat = f" {BLUNT} ({case.name})."
            remedy = self._oracle.remedy(Fault("enlarged", tuple(trees.named("output", output)), True))
            self._notices["enlarged"] = f"{self._oracle.code.path}:{self._caveat} {remedy}"

    def _has_distinct_inputs(self, case: Case, data: Tree) -> bool:
        size = trees.size(data)
        draws = (self._draw(case, seed) for seed in range(1, DISTINCT_DRAWS if size < 1 << 20 else 2))
        if size >= FEW_BYTES:
            distinct = not any(itertools.starmap(trees.identical, itertools.combinations([data, *draws], 2)))
        else:
            distinct = not all(trees.identical(data, other) for other in draws)
        if not distinct:
            text = (
                f"{self._oracle.code.path}: generate_input gives the same input for two seeds "
                f"({case.name}), so a kernel could store the answer. Draw from `seed`, not a fixed one."
            )
            if self._oracle.strict:
                raise UsageError("weak_check", text)
            self._notices.setdefault("same", text)
        return distinct

    def _passes_elsewhere(self, case: Case, output: Tree) -> bool:
        """Whether this output would do for other inputs too."""

        def stale(right: Tree) -> Tree:
            return _spare(output)

        return (
            self._passes_on(case, 1, stale)
            and self._often_passes(case, stale)
            and all(self._passes_on(other, 1, stale) for other in self._oracle.other_inputs(case))
        )

    def _often_passes(self, case: Case, wrong: Callable[[Tree], Tree]) -> bool:
        """One pass may be chance: a mean may happen to be near zero, and two flags to agree."""
        return sum(self._passes_on(case, 2 + draw, wrong) for draw in range(OTHER_DRAWS)) >= OTHER_DRAWS / 2

    def _passes_on(self, case: Case, seed: int, wrong: Callable[[Tree], Tree]) -> bool:
        data = self._draw(case, seed)
        right, left = self._oracle.reference.call(data)
        if trees.shapes(right) != trees.shapes(self._oracle.output_like(data)):
            self._refuse(
                case,
                "gives a result whose shape depends on the input's values, as x[mask] and unique do. "
                "Return a fixed shape, such as a padded result and its length.",
            )
        output = wrong(right)
        fits = trees.shapes(output) == trees.shapes(right)
        return fits and self._passes(data, output, left, case.variation)

    def _passes(self, data: Tree, output: Tree, left: Tree, variation: str = "") -> bool:
        return not self._oracle.judge(data, output, left, variation)[0]

    def _mend(self, case: Case, fault: Fault) -> bool:
        """True if the check has changed, and is worth another try."""
        oracle = self._oracle
        passes = _PASSES[fault.kind].format(outputs=" and ".join(fault.outputs))
        text = f"{oracle.code.path}: the check {passes} ({case.name})."
        mended = oracle.mend(fault) if oracle.strict else ""
        if oracle.strict and not mended and fault.is_whole:
            raise UsageError(
                "weak_check",
                f"{text} {oracle.remedy(fault)} With --contract contest, the check is taken as it is.",
            )
        self._notices.setdefault(fault.kind, " ".join(filter(None, [text, mended, oracle.remedy(fault)])))
        return bool(mended)

    def _refuse(self, case: Case, cause: str) -> None:
        raise UsageError(
            "reference_fails", f"{self._oracle.code.path}: on {case.name}, the reference {cause}"
        )

    def _random_state(self) -> object:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        return [state.tolist() for state in states], random.getstate(), repr(np.random.get_state())


def _spare(output: Tree) -> Tree:
    """A checker may work in the output that it is given. Large ones are not worth a copy."""
    return trees.map_tensors(lambda each: each.clone() if each.nbytes < 1 << 26 else each, output)


def _nan(leaf: object) -> object:
    if isinstance(leaf, Tensor) and trees.can_be_nan(leaf):
        return torch.full_like(leaf, torch.nan)
    return torch.nan if isinstance(leaf, float) else leaf


def _zeros(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return (
            torch.zeros_like(leaf) if trees.count(Tensor.bool, leaf) or not trees.can_be_nan(leaf) else leaf
        )
    return 0.0 if isinstance(leaf, float) else leaf


def _enlarged(output: Tree) -> Tree:
    return trees.map_tensors(lambda each: each * (1 + PLAIN_ERROR) if trees.is_float(each) else each, output)


_SPOILERS: dict[Kind, Callable[[object], object]] = {"NaN": _nan, "zeros": _zeros}


def _replaced(names: Sequence[str], spoil: Callable[[object], object], output: Tree) -> Tree:
    leaves = [
        spoil(leaf) if name in names else _spare(leaf) for name, leaf in trees.named("output", output).items()
    ]
    return tree_unflatten(leaves, tree_flatten(output)[1])


def _differs(first: Tree, second: Tree, share: float) -> bool:
    """By more than this share of its size, as the order of atomic additions cannot make it."""
    if trees.identical(first, second):
        return False
    if not share or trees.shapes(first) != trees.shapes(second):
        return True
    for ours, theirs in zip(trees.tensors(first), trees.tensors(second), strict=True):
        error = size = 0.0
        for one, other in trees.pieces(
            *(each.abs() if each.is_complex() else each for each in (ours, theirs))
        ):
            error += float((one.double() - other.double()).nan_to_num(0, 0, 0).abs().sum())
            size += float(one.double().nan_to_num(0, 0, 0).abs().sum())
        if error > share * size:
            return True
    return False
