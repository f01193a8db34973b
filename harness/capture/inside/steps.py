"""Finds where a script's steps end: with its optimiser's step, or else its backward or its model's call."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from harness.capture.inside.calls import Call

WARM_UP_STEPS = 2


class Stamp(NamedTuple):
    """A point in time. On a GPU the host runs ahead, so the device's own clock counts."""

    host: float
    device: Any

    @staticmethod
    def now() -> "Stamp":
        event = None
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        return Stamp(time.perf_counter(), event)

    def until(self, later: "Stamp") -> float:
        # The backward's thread may have another GPU as its current one, and two GPUs share no clock.
        if self.device and later.device and self.device.device == later.device.device:
            later.device.synchronize()
            return float(self.device.elapsed_time(later.device)) / 1000
        return later.host - self.host


Backward = Callable[[Any, Callable[[], Any]], Any]  # gets the roots, and must run the backward


class Steps:
    def __init__(self, wanted: int, finish: Callable[[], None], around_backward: Backward) -> None:
        """`finish` is called once `wanted` steps have followed the warm-up."""
        self._wanted, self._finish, self._around_backward = wanted, finish, around_backward
        self._ends: dict[str, list[Stamp]] = {"optimiser": [], "backward": [], "call": []}
        self._first: dict[str, Any] = {}
        self._made = Stamp.now()
        self._start: Stamp | None = None  # of the first call
        self._expected = "call"
        self._depth = 0
        register_optimizer_step_post_hook(lambda optimiser, *_: self._end("optimiser", optimiser))
        self._expect_an_optimiser()
        self._count_skipped_steps()
        for name in ("backward", "grad"):
            setattr(torch.autograd, name, self._watched_backward(getattr(torch.autograd, name)))

    @property
    def is_outermost(self) -> bool:
        return not self._depth

    @property
    def kind(self) -> str:
        return next((kind for kind, ends in self._ends.items() if ends), "")

    @property
    def count(self) -> int:
        """With the warm-up."""
        return len(self._ends.get(self.kind, []))

    def around(self, call: Call, run: Callable[[], Any]) -> Any:
        self._start = self._start or Stamp.now()
        output = self._nested(run)
        if self.is_outermost:
            self._end("call", call.callee)
        return output

    def bounds(self) -> list[Stamp]:
        """Around the steps that count. A short script gives up some of its warm-up."""
        ends = self._ends.get(self.kind, [])
        bounds = [self._start or self._made, *ends]
        return bounds[max(0, min(WARM_UP_STEPS, len(bounds) - 2)) :]

    def _nested(self, run: Callable[[], Any]) -> Any:
        self._depth += 1
        try:
            return run()
        finally:
            self._depth -= 1

    def _end(self, kind: str, owner: Any) -> None:
        """Where several optimisers or models take turns, the first one marks the step."""
        if self._first.setdefault(kind, owner) is owner:
            self._ends[kind].append(Stamp.now())
            if kind == self._expected and len(self._ends[kind]) >= WARM_UP_STEPS + self._wanted:
                self._finish()

    def _expect_an_optimiser(self) -> None:
        original = torch.optim.Optimizer.__init__

        @functools.wraps(original)
        def init(*arguments: Any, **keywords: Any) -> None:
            self._expected = "optimiser"
            original(*arguments, **keywords)

        torch.optim.Optimizer.__init__ = init  # type: ignore[method-assign]

    def _count_skipped_steps(self) -> None:
        """A GradScaler leaves out the optimiser's step after an overflow, as is usual at the start."""
        original = torch.amp.GradScaler.step

        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            ended = len(self._ends["optimiser"])
            result = original(scaler, optimizer, *arguments, **keywords)
            if len(self._ends["optimiser"]) == ended:
                self._end("optimiser", optimizer)
            return result

        torch.amp.GradScaler.step = step  # type: ignore[method-assign, assignment]

    def _watched_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def backward(*arguments: Any, **keywords: Any) -> Any:
            roots = arguments[0] if arguments else keywords.get("tensors", keywords.get("outputs"))
            if torch._guards.detect_fake_mode(tree_leaves(roots)):  # the compiler traces a backward so
                return original(*arguments, **keywords)
            if self._expected == "call":
                self._expected = "backward"
            run = functools.partial(self._nested, lambda: original(*arguments, **keywords))
            result = self._around_backward(roots, run)
            if self.is_outermost:
                self._end("backward", None)
            return result

        return backward
