"""Judges solutions of a KernelBench file by the measured check, with what the file's form adds to it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from harness.problems.folder import memory, variations
from harness.problems.folder.code import Raised
from harness.problems.folder.function_oracle import FunctionOracle
from harness.problems.folder.self_test import OTHER_DRAWS, Fault
from harness.problems.folder.task import Task
from harness.problems.kernelbench import CASE, CENTRED, OTHER_WEIGHTS, VARIATIONS
from harness.problems.kernelbench.dry_run import DryRun
from harness.problems.kernelbench.support.bench import OTHER, USUAL, device_of, split
from harness.problems.kernelbench.support.promoted import form_of
from harness.problems.kernelbench.watching import PlainDraws
from harness.problems.measured import trees
from harness.problems.protocol import Assurance, Case, Finding, Tree

SMALL_BYTES = 32 << 20  # of inputs and weights. A run without data would cost more than it could save.
WEIGHT_COPIES = 4  # the judge has two sets, and a worker builds Model and ModelNew
CENTRED_SPREADS = (3, 1)  # standard deviations

_KEEP_STRUCTURE = ("scaled up", "scaled far up", "scaled down", "negated")
_OWN_WEIGHTS = (
    " These weights differ from the initial ones, as trained ones do. Give ModelNew each of Model's "
    "parameters, under the same name, and compute any fused or folded copy from those."
)


class KernelBenchOracle(FunctionOracle):
    def __init__(self, task: Task, strict: bool) -> None:
        super().__init__(task, strict)
        self._dry_run = DryRun(self.code)
        self._bench = self._dry_run.bench
        self._is_plain: list[bool] = []  # for each tensor of the input

    def self_test(self, tests: Sequence[Case], timed: Sequence[Case], device: torch.device) -> Assurance:
        with suppress(Raised):  # the code needs data, or its fault shows again with data
            sizes = self._dry_run.without_data(SMALL_BYTES)
            held = WEIGHT_COPIES * sizes.weights + sizes.inputs + 2 * sizes.outputs
            memory.require_room(CASE, device, sizes.inputs, sizes.outputs, held)
        with memory.fitting(CASE, device):
            notices = self._try_model(device)
        assurance = super().self_test(tests, timed, device)
        return Assurance(assurance.verified_by, (self._form,), (*notices, *assurance.notices))

    def generate(self, case: Case, seed: int, device: torch.device, calls: int = 1) -> list[Tree]:
        has_other = case.variation == OTHER_WEIGHTS
        with self.code.running("Model(*get_init_inputs())"):  # now, since a mode may watch the reference
            self._bench.drawn(device, OTHER if has_other else USUAL)
        inputs = super().generate(case, seed, device, calls)
        if case.variation == CENTRED:
            return [next(self._legal(data, CENTRED, seed), data) for data in inputs]
        return [(*data, OTHER) for data in inputs] if has_other else inputs

    def other_inputs(self, case: Case) -> Sequence[Case]:
        names = (name for name in self._variations() if name != OTHER_WEIGHTS)
        return [replace(case, variation=name) for name in names]

    def check(
        self,
        inputs: Sequence[Tree],
        outputs: Sequence[Tree],
        left: Sequence[Tree] | None = None,
        variation: str = "",
    ) -> Finding:
        finding = super().check(inputs, outputs, left, variation)
        if finding.error and not finding.reference_fails:
            data, output, after = (each[finding.call] for each in (inputs, outputs, left or inputs))
            return replace(finding, error=finding.error + self._hint(data, output, after, variation))
        return finding

    def remedy(self, fault: Fault) -> str:
        if self._given or fault.kind == "enlarged":
            return super().remedy(fault)
        return (
            "Model's output hardly depends on its input, so it cannot tell a right kernel from a wrong one. "
            "In a copy of the file, drop the last steps of forward, which may average the input away."
        )

    def verified_by(self) -> str:
        weights = self._bench.drawn(self._device, USUAL)[1]
        drawn = " Weights that Model starts as constants are drawn at random." * bool(weights.replaced)
        return super().verified_by() + drawn

    def _variations(self) -> Sequence[str]:
        return [name for name in VARIATIONS if self.strict and name not in self._function.skipped]

    def _candidates(self, data: Tree, variation: str, seed: int) -> Iterator[Tree]:
        """A solution may rely on a structure that get_inputs gives a tensor, so that is kept."""
        if variation in _KEEP_STRUCTURE:
            yield from super()._candidates(data, variation, seed)
            return
        plain = [each for each, is_plain in zip(trees.tensors(data), self._is_plain, strict=True) if is_plain]
        if variation == CENTRED:  # torch.rand has one sign, on which ReLU changes nothing
            changed: Iterator[Tree] = ([_centred(each, size) for each in plain] for size in CENTRED_SPREADS)
        else:
            terms, narrow = self.reference.behaviour(data).longest_sum, self._precision == "float16"
            changed = variations.candidates(plain, variation, seed, terms, narrow)
        for tensors in changed if plain else ():
            yield _with(data, dict(zip(map(id, plain), tensors, strict=True)))

    def _try_model(self, device: torch.device) -> list[str]:
        """Refuses what the test of the check would miss, or name in a folder's terms. Returns notices."""
        dry_run, self._device = self._dry_run, device
        with self.code.running("get_inputs"), PlainDraws() as draws:
            data = self.code.draw(CASE, 0, device)[0]
        dry_run.require_inputs(data)
        self._form = repr(form_of(data))
        self._is_plain = [draws.holds(each) and each.numel() > 1 for each in trees.tensors(data)]

        model = dry_run.model(device)
        output = trees.map_tensors(Tensor.clone, dry_run.forward(model, trees.map_tensors(trees.copy, data)))
        if nans := trees.count(Tensor.isnan, output):
            dry_run.refuse(
                f"Model gives NaN in {nans:,} places on its own inputs. In a copy of the file, make "
                "get_inputs and the weights smaller, or bring them into the domain of its functions."
            )
        other = self.generate(CASE, 1, device)[0]
        if all(trees.identical(data, self.generate(CASE, seed, device)[0]) for seed in range(1, OTHER_DRAWS)):
            cause = "get_inputs returns the same values every time, so a kernel could store the answer."
            return self._weak(f"{cause} In a copy of the file, draw them inside it, without a fixed seed.")
        dry_run.forward(model, other)
        del other
        left = trees.map_tensors(trees.copy, data)
        again = dry_run.forward(model, left)
        if not trees.identical(output, again) and self.judge(data, again, left)[0]:
            dry_run.refuse(
                "Model gives another output when it meets an input again, so it keeps state between calls or "
                "draws random numbers outside torch. In a copy of the file, pass that in as an input. "
                "For a spectral norm, end __init__ with self.eval()."
            )
        del model, data, left, again
        return self._require_dependence(output, device)

    def _require_dependence(self, output: Tree, device: torch.device) -> list[str]:
        def differs(case: Case, seed: int) -> bool:
            (data,) = self.generate(case, seed, device)
            return bool(self.reference.behaviour(data).written) or not trees.identical(
                output, self.reference.call(data)[0]
            )

        few = trees.size(output) < 64  # a flag or an index may repeat by chance
        if any(differs(CASE, 1 + draw) for draw in range(OTHER_DRAWS * (8 if few else 1))):
            return []
        same = "all zeros" if not any(map(Tensor.any, trees.tensors(output))) else "the same"
        if any(differs(case, 1) for case in self.other_inputs(CASE)):
            return [
                f"{self.code.path}: Model's output is {same} for every draw of get_inputs. Only "
                "verification, which varies the inputs, can tell a right kernel from a constant."
            ]
        return self._weak(
            f"Model's output ignores its input. It is {same} whatever the input is, so a kernel could store "
            "it. In a copy of the file, mend the step of forward that loses the input, such as a softmax or "
            "a mean over a dimension of size 1, or a clamp that leaves one value."
        )

    def _weak(self, cause: str) -> list[str]:
        if self.strict:
            self._dry_run.refuse(f"{cause} With --contract contest, it is taken as it is.", "weak_check")
        return [f"{self.code.path}: {cause}"]

    def _hint(self, data: Tree, output: Tree, left: Tree, variation: str) -> str:
        """KernelBench itself passes a solution that leaves out a scale of ones."""
        inputs, which = split(data)
        weights = self._bench.drawn(device_of(inputs), which)[1]
        if which == OTHER and weights.tensors:
            return _OWN_WEIGHTS
        initial = weights.tensors | weights.replaced
        if not weights.replaced or not trees.identical(left, data):
            return ""
        as_built = (*inputs, initial)
        if self.judge(as_built, output, as_built, variation)[0]:
            return ""
        names = [name for name in weights.replaced if ".running_" not in name] or list(weights.replaced)
        listed = ", ".join(names[:6]) + ", ..." * (len(names) > 6)
        return (
            f" It is right only for the initial values of {listed}, which are drawn at random here. "
            "Keep them as parameters of ModelNew, and use them."
        )


def _with(data: Tree, by_id: dict[int, Tensor]) -> Tree:
    return trees.map_tensors(lambda each: by_id.get(id(each), each), data)


def _centred(tensor: Tensor, spread: float) -> Tensor:
    some = tensor.flatten()[: 1 << 16].double()
    return (tensor - float(some.mean())).mul_(spread / (float(some.std()) or 1.0))
