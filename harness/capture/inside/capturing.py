"""Runs a script for a few steps, ranks what it calls, and records a target."""

import difflib
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from harness.capture.inside.calls import Call, Interceptor
from harness.capture.inside.recording import Group, Recorded, Recorder
from harness.capture.inside.steps import Steps
from harness.capture.inside.timeline import Timeline, Totals
from harness.capture.inside.writing import problem_texts
from harness.errors import UsageError

MOST_CASES = 8


class Capture:
    def __init__(
        self, target: str | None, functions: list[str], steps: int, finish: Callable[[], None]
    ) -> None:
        self._target, self._functions = target, functions
        self._timeline = Timeline()
        self._recorder = Recorder(self._timeline)
        self._steps = Steps(steps, finish, self._timeline.around_backward)
        self._interceptor = Interceptor(self._handle, dict.fromkeys([*functions, *filter(None, [target])]))

    def result(self) -> dict[str, Any]:
        bounds = self._steps.bounds()
        totals = self._timeline.totals(bounds) if len(bounds) > 1 else Totals()
        steps = len(bounds) - 1
        names = sorted(
            (each for each in totals.calls if isinstance(each, str)), key=lambda n: -totals.within[n]
        )
        for name in self._functions:
            self._require_called(name, [name] if name in names else [], names)
        if not names and not self._target:
            raise UsageError(
                "no_module",
                "The script called no torch.nn.Module. Name its functions with --function, and check that it "
                "reaches its loop in this process, not in one that it starts.",
            )
        targets = [
            {
                "name": name,
                "share": totals.within[name] / totals.seconds,
                "own_share": totals.own[name] / totals.seconds,
                "calls": _per_step(totals.calls[name], steps),
            }
            for name in names
        ]
        result = {
            "targets": targets,
            "steps": steps,
            "step": self._steps.kind,
            "step_seconds": totals.seconds,
        }
        if self._target:
            matching = (
                [self._target] if self._target in names else [n for n in names if n.endswith(self._target)]
            )
            self._require_called(self._target, matching, names)
            result["problem"] = self._problem(matching[0], totals, steps)
        return result

    def _handle(self, call: Call) -> Any:
        if self._recorder.is_busy:
            return call()

        def run(owners: tuple[Hashable, ...]) -> Any:
            with self._timeline.owned_by(*owners, call.name):
                return call()

        if not (self._target and call.name.endswith(self._target)):
            return self._steps.around(call, lambda: run(()))
        if isinstance(call.callee, nn.Module):
            self._interceptor.stop_looking_for(self._target)
        return self._steps.around(call, lambda: self._recorder.record(call, run))

    def _require_called(self, name: str, matching: list[str], names: list[str]) -> None:
        if len(matching) > 1:
            raise UsageError("bad_target", f"{name} could be {' or '.join(matching)}. Give the whole name.")
        if matching:
            return
        if name in self._interceptor.found or any(
            r.group.name == name for r in self._recorder.recorded.values()
        ):
            cause = "was called only while the script warmed up. Call it in every step, or raise --steps."
        else:
            likely = difflib.get_close_matches(name, names, 20, 0)
            seen = f"It called {', '.join(likely)}." if names else "It called no module either."
            cause = f"was never called in these steps. {seen} Check the name, or raise --steps."
            short = name.rpartition(".")[2]
            if inspect.isbuiltin(getattr(nn.functional, short, getattr(torch, short, None))):
                cause = (
                    "is built into torch, and only Python functions can be watched. Choose the module that "
                    f"calls it, or wrap it in a function of your own. {seen}"
                )
        raise UsageError("never_called", f"{name} {cause}")

    def _problem(self, name: str, totals: Totals, steps: int) -> dict[str, Any]:
        """Of the calls that fit into one problem, those that take the most time."""
        groups: dict[Group, list[Recorded]] = {}
        for each in sorted(self._recorder.recorded.values(), key=lambda each: -totals.within[each]):
            if each.group.name == name and totals.calls[each]:
                groups.setdefault(each.group, []).append(each)
        if not groups:
            raise UsageError(
                "unrecordable",
                f"{name} gets new shapes or plain values in every call. Pad or bucket its inputs.",
            )
        group = max(groups, key=lambda group: sum(totals.within[each] for each in groups[group]))
        if refusal := next((each.refusal for each in groups[group] if each.refusal), ""):
            raise UsageError("unrecordable", f"{name} {refusal}")
        kept = groups[group][:MOST_CASES]
        return {
            **problem_texts(group, kept),
            "calls_left_out": _per_step(totals.calls[name] - sum(totals.calls[each] for each in kept), steps),
            "shapes_vary": any(totals.calls[each] < steps for each in groups[group]),
            "calls": [_per_step(totals.calls[each], steps) for each in kept],
            "share": min(sum(totals.within[each] for each in kept), totals.within[name]) / totals.seconds,
        }


def _per_step(calls: int, steps: int) -> float:
    return calls // steps if calls % steps == 0 else round(calls / steps, 2)
