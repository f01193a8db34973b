"""Judges kernels for a function that `harness init` was given: by its own error, on varied inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.problems.folder import indices, memory, robustness, variations
from harness.problems.folder.code import Raised
from harness.problems.folder.function import PRECISIONS, TOLERANCES
from harness.problems.folder.oracle import FolderOracle
from harness.problems.folder.self_test import DISTINCT_DRAWS, Fault
from harness.problems.folder.task import Task, malformed
from harness.problems.folder.training import GRADIENT_OF
from harness.problems.measured import trees
from harness.problems.measured.check import NEARBY_RUNS, ResultCheck, Tolerance
from harness.problems.measured.limits import OWN_ERRORS, ROUNDINGS, Precision
from harness.problems.protocol import Assurance, Case, Tree

HEADROOM = 8  # below a dtype's largest number, so that partial sums in another order stay finite too
LOOSEST = 0.05  # the relative error that a given tolerance can allow where it is not itself applied
LARGE_INPUT_BYTES = 32 << 20


class FunctionOracle(FolderOracle):
    def __init__(self, task: Task, strict: bool) -> None:
        super().__init__(task, strict)
        assert task.function is not None
        self._function = task.function
        self._dtype = getattr(self.code.module, "DTYPE", torch.float32)
        self._given = self._read_tolerance()
        self._precision = getattr(self.code.module, "PRECISION", None)
        if self._precision not in (None, *PRECISIONS):
            raise malformed(self.code.path, "PRECISION", f"must be None or one of {', '.join(PRECISIONS)}.")
        self._allowed = Precision(*PRECISIONS.get(self._precision or "", ()))
        if self._given:
            eps = min(LOOSEST, max(self._given.rtol, self._given.atol)) / ROUNDINGS
            self._allowed = replace(self._allowed, eps=max(eps, self._allowed.eps))
        self._given_suffices = self._has_truth = True
        self._tests_itself = False

    def self_test(self, tests: Sequence[Case], timed: Sequence[Case], device: torch.device) -> Assurance:
        for case in (*tests, *timed):  # before drawing: on the CPU, a lack of memory ends the process
            elements = sum(map(math.prod, robustness.listed_shapes(case)))
            memory.require_room(case, device, elements * getattr(self._dtype, "itemsize", 1), 0)
        self._tests_itself = True
        try:
            assurance = super().self_test(tests, timed, device)
        finally:
            self._tests_itself = False
        # Whoever writes a generator knows what it fixes. A recording fixes it unasked.
        recorded = timed if self._function.signature else ()
        fixed = dict.fromkeys(name for case in recorded for name in self._fixed_arguments(case, device))
        if not fixed:
            return assurance
        remark = f"The values of {' and '.join(fixed)} never vary, so a kernel may be wrong on any others."
        notice = f"{self.code.path}: {remark} If they vary in your program, make generate_input vary them."
        return replace(
            assurance, verified_by=f"{assurance.verified_by} {remark}", notices=(*assurance.notices, notice)
        )

    def generate(self, case: Case, seed: int, device: torch.device, calls: int = 1) -> list[Tree]:
        """Where the function cannot take a variation, the case gets one more ordinary input."""
        if case.variation in robustness.SHAPES:
            other = replace(
                case, params={**case.params, "shapes": robustness.other_shapes(case, case.variation)}
            )
            try:
                inputs = self.code.draw(other, seed, device, calls)
                if not trees.count(Tensor.isnan, self.reference.results(inputs[0])):
                    return inputs
            except Raised:
                pass
        inputs = self.code.draw(case, seed, device, calls)
        if case.variation in robustness.VALUES + robustness.LAYOUTS:
            return [next(self._legal(data, case.variation, seed >> 1), data) for data in inputs]
        if case.variation == robustness.UNEVEN:
            return [self._uneven(data, seed) for data in inputs]
        return inputs

    def input_like(self, case: Case, device: torch.device) -> Tree:
        if case.variation in robustness.SHAPES + robustness.LAYOUTS:
            return trees.map_tensors(trees.without_data, self.generate(case, 0, device)[0])
        return super().input_like(case, device)

    def other_inputs(self, case: Case) -> Sequence[Case]:
        names = [name for name in robustness.VALUES if name not in self._function.skipped]
        return [replace(case, variation=name) for name in names] if self.strict else ()

    def judge(
        self, data: Tree, output: Tree, left: Tree, variation: str = ""
    ) -> tuple[str, dict[str, float]]:
        if error := self.changed_argument(data, left):
            return error, {}
        allowed = replace(self._allowed, drifts=variation == robustness.FAR_SHIFT)
        # Each wrong answer of the self-test would use up all the runs, which takes minutes on a large input.
        is_hasty = self._tests_itself and trees.size(data) > LARGE_INPUT_BYTES
        check = ResultCheck(self.reference, data, allowed, self._has_truth, 2 if is_hasty else NEARBY_RUNS)
        for name, result in self.reference.behaviour(data).results(output, left).items():
            error = check.by_tolerance(name, result, self._given) if self._given else ""
            # An absolute tolerance was chosen for the usual inputs, and says nothing about far larger ones.
            if (error and variation in robustness.VALUES) or not (
                error or (self._given and self._given_suffices)
            ):
                error = check.by_measure(name, result)
            # The measure excuses a gradient that is all rounding error, but one NaN would end a training run.
            if not error and _is_gradient(name) and _has_more_nans(result, check.own[name]):
                error = f"{name} holds NaN where the reference does not."
            if error:
                updated = "" if name.startswith("output") else f"The reference updates {name} in place. "
                return updated + error, {}
        if self._given:
            return "", {}
        worst = {"error": max(check.shares.values(), default=0.0)}
        return "", worst | check.shares if len(check.own) > 1 else worst

    def mend(self, fault: Fault) -> str:
        if self._given and self._given_suffices:
            self._given_suffices = False
            share = ROUNDINGS * self._allowed.eps
            return f"Kernels must now also be within about {share:.1g} of the outputs' own size."
        if self._has_truth and fault.kind == "zeros" and not all(map(_is_gradient, fault.outputs)):
            self._has_truth = False
            return "A float64 run gives quite another result, so the function's own is now the truth."
        return ""

    def remedy(self, fault: Fault) -> str:
        if all(map(_is_gradient, fault.outputs)) and not self._given:
            return "That gradient is zero but for roundings, as that of a bias before a softmax is."
        if fault.kind == "NaN":
            return (
                "The function itself overflows or loses its digits there, so it can judge nothing. "
                "Make it compute in float32 inside, or draw smaller inputs."
            )
        if self._given:
            return "Lower RTOL and ATOL, or set both to None to have the tolerance measured."
        if fault.kind == "enlarged":
            return (
                "The function magnifies its own roundings, as batch norms over a few values do. "
                "Draw larger batches, use a finer dtype, or choose a part of it."
            )
        return "Its result hardly depends on these inputs. Make generate_input draw data like your real data."

    def verified_by(self) -> str:
        truth = "a float64 run" if self._has_truth else "the function"
        rule = f"within {ROUNDINGS} roundings and {OWN_ERRORS} times the function's own error of {truth}"
        if self._given:
            given = f"within rtol {self._given.rtol:g} and atol {self._given.atol:g} of the function"
            rule = given if self._given_suffices else f"{given}, and {rule}"
        lower = f" Kernels may compute in {self._precision}." if self._precision else ""
        if self.reference.rounds_coarsely_inside():
            lower += " The function rounds more coarsely inside than its results show, and so may kernels."
        tried = self._variations()
        varied = f" Inputs vary as far as the function allows: {', '.join(tried)}." if self.strict else ""
        judged = "Outputs, gradients" if self._function.backward else "Outputs"
        return f"{judged} and updated arguments are {rule}.{lower}{varied}"

    def _variations(self) -> Sequence[str]:
        return [name for name in robustness.VARIATIONS if name not in self._function.skipped]

    def _candidates(self, data: Tree, variation: str, seed: int) -> Iterator[Tree]:
        behaviour, narrow = self.reference.behaviour(data), self._precision == "float16"
        # Keys that autocast rounds to one value have gradients that are all rounding error.
        eps = behaviour.coarsest_eps if behaviour.differentiates_attention else 0.0
        return variations.candidates(data, variation, seed, behaviour.longest_sum, narrow, eps)

    def _legal(self, data: Tree, variation: str, seed: int) -> Iterator[Tree]:
        if variation == "zero rows" and self.reference.behaviour(data).orders:
            return
        if variation == robustness.TINY and self._meets_float16(data):
            return
        usual = None
        for varied in self._candidates(data, variation, seed):
            try:
                results = self.reference.results(varied)
            except Raised:
                continue
            if not self._is_sound(data, results) or (
                variation in robustness.SHRINKING and _underflows(results)
            ):
                continue
            if variation == robustness.TINY and not self._magnifies(data, varied, results):
                continue
            if extreme := self._extremes((varied, results)):  # a mask may hold some on every input
                usual = self._extremes((data, self.reference.results(data))) if usual is None else usual
                if extreme > usual:
                    continue
            yield varied

    def _magnifies(self, data: Tree, tiny: Tree, results: Tree) -> bool:
        """Whether a tiny input moves a result as far as a usual one, as in a norm with a tiny epsilon.

        Elsewhere it would only refuse formulas whose error is absolute, or the long sums of a bare bias.
        """
        unchanged = set(map(id, trees.tensors(data)))
        zeros = trees.map_tensors(lambda each: each if id(each) in unchanged else each * 0, tiny)
        try:
            at_zero = [(each.shape, _start(each)) for each in trees.tensors(self.reference.results(zeros))]
        except Raised:
            return False
        del zeros  # it may be gigabytes, as each result may
        usual = map(_start, trees.tensors(self.reference.results(data)))
        return any(
            _mean_size(_start(ours) - zero.nan_to_num(0, 0, 0)) > _mean_size(theirs) / 100 > 0
            for ours, (shape, zero), theirs in zip(trees.tensors(results), at_zero, usual, strict=True)
            if (trees.can_be_nan(ours) or ours.dtype == torch.int8) and ours.shape == shape
        )

    def _meets_float16(self, data: Tree) -> bool:
        return self._function.autocast == "float16" or any(
            each.dtype == torch.float16 for each in trees.tensors(data)
        )

    def _fixed_arguments(self, case: Case, device: torch.device) -> list[str]:
        """The integers and flags that neither a draw nor a variation changes."""

        def discrete(data: Tree) -> dict[str, Tensor]:
            leaves = trees.named("data", data["data"] if self._function.runs_as_step else data)
            return {
                name: leaf
                for name, leaf in leaves.items()
                if isinstance(leaf, Tensor) and leaf.numel() and not trees.is_float(leaf)
            }

        if not discrete(self.input_like(case, device)):
            return []
        fixed = discrete(self.generate(case, 0, device)[0])
        if self.strict and robustness.UNEVEN in self._variations():
            case = replace(case, variation=robustness.UNEVEN)
        for seed in range(1, DISTINCT_DRAWS):
            other = discrete(self.generate(case, seed, device)[0]) if fixed else {}
            fixed = {name: each for name, each in fixed.items() if trees.identical(each, other[name])}
        return list(fixed)

    def _uneven(self, data: Tree, seed: int) -> Tree:
        if self.reference.behaviour(data).overwrites or trees.identical(
            varied := indices.uneven(data, seed), data
        ):
            return data
        try:
            return varied if self._is_sound(data, self.reference.results(varied)) else data
        except Raised:
            return data

    def _is_sound(self, data: Tree, results: Tree) -> bool:
        """Of a variation of `data`: free of NaN, and in the shapes that a kernel is held to."""
        behaviour = self.reference.behaviour(data)
        due = trees.shapes(behaviour.results(behaviour.output, data))
        return trees.shapes(results) == due and not trees.count(Tensor.isnan, results)

    def _extremes(self, tree: Tree) -> int:
        def is_extreme(piece: Tensor) -> Tensor:
            dtype = torch.float16 if self._precision == "float16" else piece.dtype
            return piece.abs() > torch.finfo(dtype).max / HEADROOM

        return trees.count(is_extreme, tree)

    def _read_tolerance(self) -> Tolerance | None:
        usual = TOLERANCES.get(str(self._dtype).removeprefix("torch."), TOLERANCES["float32"])
        given = {name: getattr(self.code.module, name, None) for name in ("RTOL", "ATOL")}
        for name, value in given.items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise malformed(
                    self.code.path, name, "must be None, or a finite number that is zero or more."
                )
        unset = usual if self._function.checker == "older" else None
        if all(value in (None, unset) for value in given.values()):
            return None
        return Tolerance(*(usual if value is None else value for value in given.values()))


def _is_gradient(name: str) -> bool:
    return name.startswith(f"output['{GRADIENT_OF}")


def _has_more_nans(result: Tree, own: Tree) -> bool:
    return trees.count(Tensor.isnan, result) > trees.count(Tensor.isnan, own)


def _start(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[: 1 << 16].double()


def _mean_size(tensor: Tensor) -> float:
    return float(tensor.abs().mean())


def _underflows(results: Tree) -> bool:
    """Among float16's denormals, each rounding of a partial sum costs a large share of the result."""
    halves = [tensor for tensor in trees.tensors(results) if tensor.dtype == torch.float16]
    small = trees.count(lambda piece: piece.abs() < torch.finfo(torch.float16).tiny, halves)
    return small > 0.9 * sum(map(Tensor.numel, halves))
