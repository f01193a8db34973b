"""Runs a captured script with and without a promoted file, and compares its steps."""

import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.capture.problems import Captured
from harness.errors import UsageError

DEFAULT_RUNS = 3  # of each side: by chance, one side wins all nine meetings once in 20 times
LEAST_GAIN = 1.01
LOSS_TOLERANCE = 0.01
LOSS_NOISES = 3

Verdict = Literal["faster", "slower", "unclear", "unused", "failed"]


@dataclass(frozen=True)
class StepComparison:
    verdict: Verdict
    message: str
    seconds_without: float | None = None  # the median of the runs' median steps
    seconds_with: float | None = None
    speedup: float | None = None
    loss_difference: float | None = None  # the largest relative one of any step; None if it is not finite
    loss_noise: float | None = None  # the same between runs without the kernel
    losses_agree: bool | None = None


def compare_steps(
    captured: Captured, promoted: Path, runs: int, speedup_alone: float | None, say: Callable[[str], None]
) -> StepComparison:
    name = Path(captured.script.path).name
    results: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    seed = os.environ.get("PYTHONHASHSEED", "0")  # a vocabulary may take its order from a set
    for number in range(2 * runs):
        with_kernel = number % 4 in (1, 2)  # in this order, a steady drift favours neither
        side = "with" if with_kernel else "without"
        say(f"Running {name} {side} the kernel ({number + 1} of {2 * runs}).")
        try:
            used = {str(promoted): captured.function} if with_kernel else {}
            result = captured.script.run(
                "time", {"PYTHONHASHSEED": seed}, promoted=used, steps=captured.steps
            )
        except UsageError as error:
            return StepComparison(
                "failed", f"{name} failed {side} the kernel, so its step is untested. {error}"
            )
        if not result["seconds"]:
            return StepComparison("failed", f"{name} made no step {side} the kernel. Capture it again.")
        if not all(result["kernel_calls"]):
            return StepComparison(
                "unused",
                f"The kernel never ran in {name}: every call went to the original. The script's code, "
                "shapes or device are not those that were verified. Capture it again, and search on the "
                "device that it uses.",
            )
        results[with_kernel].append(result)
    return judge_runs(name, results[False], results[True], speedup_alone, captured.share)


def judge_runs(
    name: str,
    without: Sequence[dict[str, Any]],
    with_kernel: Sequence[dict[str, Any]],
    speedup_alone: float | None,
    share: float,
) -> StepComparison:
    theirs, ours = ([statistics.median(run["seconds"]) for run in side] for side in (without, with_kernel))
    before, after = statistics.median(theirs), statistics.median(ours)
    verdict: Verdict = "unclear"
    if len(ours) >= DEFAULT_RUNS and max(ours) < min(theirs) and before / after >= LEAST_GAIN:
        verdict = "faster"
    elif len(ours) >= DEFAULT_RUNS and min(ours) > max(theirs) and after / before >= LEAST_GAIN:
        verdict = "slower"
    sentences = [f"A step of {name} takes {_span(ours)} with the kernel, and {_span(theirs)} without."]
    if verdict == "faster":
        sentences.append(f"That is {before / after:.2f}× as fast.")
    elif len(ours) < DEFAULT_RUNS:
        sentences.append(f"It takes {DEFAULT_RUNS} runs of each to tell a difference from noise.")
    else:
        outcome = "is slower with it" if verdict == "slower" else "is not measurably faster"
        if speedup_alone and speedup_alone > LEAST_GAIN:
            due = 1 / (1 - share + share / speedup_alone)
            sentences.append(
                f"The kernel wins alone ({speedup_alone:.2f}×), but the model {outcome}. The target took "
                f"{share:.1%} of a step, so about {due:.2f}× was to be expected."
            )
        else:
            sentences.append(f"The model {outcome}.")

    first = without[0]["losses"]
    difference = max(_difference(first, run["losses"]) for run in with_kernel)
    noise = max((_difference(first, run["losses"]) for run in without[1:]), default=None)
    agree = math.isfinite(difference) and difference <= max(LOSS_TOLERANCE, LOSS_NOISES * (noise or 0))
    what = "losses" if without[0]["has_loss"] else "outputs' mean sizes"
    beside = "" if noise is None else f", and two runs without the kernel by {noise:.2g}"
    is_comparable = bool(first) and all(math.isfinite(each) for run in without for each in run["losses"])
    if is_comparable:
        sentences.append(
            f"The {what} {'agree' if agree else 'DO NOT AGREE'}: over {without[0]['steps']} steps they "
            f"differ by at most {difference:.2g} of their size{beside}."
            + ("" if agree else " Do not use the file until you know why.")
        )
    elif first:
        sentences.append(f"The {what} are not finite even without the kernel, so they cannot be compared.")
    else:
        sentences.append("The script has no loss or floating-point output to compare.")
    if verdict == "faster" and not without[0]["compiles"]:
        sentences.append(
            f"{name} does not use torch.compile. On the whole model that may gain more, and may be faster "
            "without the kernel, so try both."
        )
    return StepComparison(
        verdict,
        " ".join(sentences),
        before,
        after,
        before / after,
        *((_finite(difference), _finite(noise), agree) if is_comparable else (None, None, None)),
    )


def _difference(first: Sequence[float], second: Sequence[float]) -> float:
    if len(first) != len(second) or not all(map(math.isfinite, (*first, *second))):
        return math.inf
    usual = statistics.fmean(map(abs, first)) if first else 0.0  # a loss may pass through zero
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one != other]
    return max((abs(one - other) / (max(abs(one), usual) or abs(other)) for one, other in pairs), default=0.0)


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _span(seconds: Sequence[float]) -> str:
    middle, low, high = (
        f"{each * 1000:,.{0 if each >= 0.1 else 2}f}"
        for each in (statistics.median(seconds), min(seconds), max(seconds))
    )
    return f"{middle} ms" + f" ({low} to {high})" * (len(seconds) > 1)
