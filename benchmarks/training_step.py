"""Times a captured script's step: eager and under torch.compile, each with and without promoted files.

    python -m benchmarks.training_step PROBLEM_FOLDER=PROMOTED_FILE ... [--runs N] [--way NAME ...]

The script must take `--compile`, as examples/train_llama.py does. The runs of the four take turns.
"""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path

from harness.capture.problems import read_capture
from harness.capture.process import Script
from harness.errors import UsageError

COMPILE_TIMEOUT = 3600.0
WAYS = ("eager", "ours", "torch.compile", "ours under torch.compile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="FOLDER=FILE")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--way", dest="ways", action="append", choices=WAYS, help="Only this one. Repeatable."
    )
    options = parser.parse_args()

    promoted = {}
    for folder, _, file in (pair.partition("=") for pair in options.pairs):
        captured = read_capture(Path(folder).absolute())
        if captured is None:
            parser.error(f"{folder} does not come from `harness capture`.")
        if not Path(file).is_file():
            parser.error(f"{folder} needs its promoted file, as in {folder}=submission.py.")
        promoted[str(Path(file).absolute())] = captured.function
    eager = captured.script
    compiled = replace(eager, arguments=[*eager.arguments, "--compile"], timeout=COMPILE_TIMEOUT)
    ways = {
        name: (compiled if "compile" in name else eager, promoted if "ours" in name else {})
        for name in options.ways or WAYS
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    faults: dict[str, str] = {}
    for run in range(options.runs):
        for name in reversed(ways) if run % 2 else ways:
            if name in faults:
                continue
            try:
                milliseconds, remark = timed(*ways[name], options.steps)
            except UsageError as error:  # the other ways still give their figures
                faults[name] = error.message
                print(f"{name}: {error.message}", flush=True)
            else:
                times[name].append(milliseconds)
                print(f"{name}: {milliseconds:,.2f} ms, {remark}", flush=True)
    for name, each in times.items():
        if name in faults:
            print(f"| {name} | failed | |")
        else:
            print(f"| {name} | {statistics.median(each):,.2f} | {min(each):,.2f} to {max(each):,.2f} |")
    if faults:
        raise SystemExit(1)


def timed(script: Script, files: dict[str, str | None], steps: int) -> tuple[float, str]:
    """The median step in milliseconds, and what else is known of the run."""
    started = time.monotonic()
    result = script.run("time", promoted=files, steps=steps)
    if not result["seconds"]:
        raise UsageError("script_failed", "The script made no step. Capture it again.")
    if unused := [file for file, calls in zip(files, result["kernel_calls"], strict=True) if not calls]:
        raise UsageError(
            "script_failed",
            f"The kernel of {unused[0]} never ran: its calls are not those that were verified, or another "
            "file's kernel has taken them over.",
        )
    loss = f"last loss {result['losses'][-1]:.5f}, " if result["losses"] else ""
    remark = f"{loss}kernel calls {result['kernel_calls']}, {time.monotonic() - started:.0f} s in all"
    return statistics.median(result["seconds"]) * 1000, remark


if __name__ == "__main__":
    main()
