"""Runs a reference without letting it touch the judge's inputs, and remembers what it does with them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.errors import UsageError
from harness.problems.measured import trees
from harness.problems.measured.modes import Constants, InFloat64, Jitter, Mode, RangeChecked, Watching, widen
from harness.problems.protocol import Tree

ALWAYS_COPIED_BYTES = 64 << 20

Results = dict[
    str, Any
]  # all that a call gives its caller, by name: outputs, and the arguments that it writes


@dataclass(frozen=True)
class Behaviour:
    """What the reference does with inputs of one form."""

    output: Tree  # as meta tensors
    written: frozenset[str]  # the names of the arguments that it writes to
    returned: frozenset[str]  # of those whose memory it returns
    longest_sum: int
    picks: bool
    orders: bool
    overwrites: bool
    coarsest_eps: float
    needs_range_check: bool
    constants: Constants
    differentiates_attention: bool

    def results(self, output: Tree, left: Tree) -> Results:
        arguments = trees.named("data", left)
        return trees.named("output", output) | {name: arguments[name] for name in sorted(self.written)}

    def range_checked(self) -> AbstractContextManager[object]:
        return RangeChecked() if self.needs_range_check else nullcontext()


class Reference:
    def __init__(self, function: Callable[[Tree], Tree]) -> None:
        """`function` raises UsageError for whatever goes wrong in it, but for a lack of memory."""
        self._function = function
        self._behaviours: dict[str, Behaviour] = {}
        self._has_run_out = False

    def behaviour(self, data: Tree) -> Behaviour:
        key = repr(trees.map_tensors(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), data))
        if key not in self._behaviours:
            try:
                self._behaviours[key] = self._observe(data, Watching())
            except UsageError:  # compiled code may refuse to be watched
                self._behaviours[key] = self._observe(data, None)
        return self._behaviours[key]

    def rounds_coarsely_inside(self) -> bool:
        """On any input so far."""
        return any(
            trees.is_float(output) and each.coarsest_eps > torch.finfo(output.dtype).eps
            for each in self._behaviours.values()
            for output in trees.tensors(each.output)
        )

    def has_lacked_memory(self) -> bool:
        """In any run so far, even where torch went on with another method, which it then keeps."""
        return self._has_run_out or bool(torch.cuda.memory_stats().get("num_ooms"))

    def spare(self, data: Tree) -> Tree:
        """An input to hand to the problem's code. Large tensors that it only reads are not copied."""
        arguments = trees.named("data", data)
        written = {id(arguments[name]) for name in self.behaviour(data).written}
        return trees.map_tensors(
            lambda each: (
                trees.copy(each) if each.nbytes <= ALWAYS_COPIED_BYTES or id(each) in written else each
            ),
            data,
        )

    def call(self, data: Tree) -> tuple[Tree, Tree]:
        """Its output, and its input as it leaves it."""
        left = self.spare(data)
        with self.behaviour(data).range_checked():
            return self._function(left), left

    def results(self, data: Tree) -> Results:
        return self.behaviour(data).results(*self.call(data))

    def other_results(
        self, data: Tree, wide: bool, jitter: Jitter | None = None, mode: Mode | None = None
    ) -> Results | None:
        """In float64 if `wide`, and a rounding away with `jitter`. None if it cannot run so."""
        behaviour = self.behaviour(data)
        try:
            left = trees.map_tensors(widen, self.spare(data)) if wide else self.spare(data)
            left = trees.map_tensors(jitter, left) if jitter else left
            with (
                behaviour.range_checked(),
                InFloat64(behaviour.constants) if wide else nullcontext(),
                # In single operations, which can be moved.
                sdpa_kernel(SDPBackend.MATH)
                if jitter and behaviour.differentiates_attention
                else nullcontext(),
                jitter or nullcontext(),
                mode or nullcontext(),
            ):
                output = self._function(left)
            return behaviour.results(output, left)
        except (UsageError, torch.OutOfMemoryError) as error:
            self._has_run_out |= isinstance(error, torch.OutOfMemoryError)
            return None

    def _observe(self, data: Tree, seen: Watching | None) -> Behaviour:
        left = trees.map_tensors(trees.copy, data)
        before = {name: each for name, each in trees.named("data", data).items() if isinstance(each, Tensor)}
        after = trees.named("data", left)
        versions = {name: after[name]._version for name in before}
        with seen or nullcontext():
            output = self._function(left)
        memory = {each.untyped_storage().data_ptr() for each in trees.tensors(output)}
        return Behaviour(
            trees.map_tensors(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), output),
            # A write may change nothing on this input, and a kernel of its own does not count its writes.
            frozenset(
                name
                for name in before
                if after[name]._version != versions[name] or not trees.identical(before[name], after[name])
            ),
            frozenset(name for name in before if after[name].untyped_storage().data_ptr() in memory),
            seen.longest_sum
            if seen
            else max((max(each.shape, default=1) for each in before.values()), default=1),
            bool(seen and seen.picks),
            bool(seen and seen.orders),
            not seen or seen.overwrites,
            seen.coarsest_eps if seen else 0.0,
            bool(seen and seen.needs_range_check),
            seen.constants if seen else {},
            bool(seen and seen.differentiates_attention),
        )
