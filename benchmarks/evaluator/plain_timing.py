"""How long a verdict on a folder's kernel takes, and its times beside those of a plain loop on the same GPU.

python -m benchmarks.evaluator.plain_timing FOLDER KERNEL.py

The plain loop runs the kernel in this process, with no sandbox: in a row, and with a wait after each call.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch.utils._pytree import tree_map

from harness.core.sources import Source
from harness.evaluate.protocol import BackendOptions, Job
from harness.evaluate.supervisor.local import LocalBackend
from harness.problems import load_problem
from harness.problems.protocol import Tree

CALLS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kernel", type=Path)
    given = parser.parse_args()
    locator, start = str(given.folder.absolute()), time.monotonic()
    with closing(LocalBackend(BackendOptions(locator, "cuda:0"))) as backend:
        print(f"{backend.info().ranking.device}: started after {time.monotonic() - start:.0f} s", flush=True)
        verdict = backend.evaluate(Job(Source.read(given.kernel), verify=True))
    stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in verdict.stage_seconds.items())
    print(f"{verdict.status} after {time.monotonic() - start:.0f} s ({stages}). {verdict.message}")

    problem = load_problem(locator)
    oracle = problem.oracle("strict")  # also makes the folder's modules importable
    sys.path.append(str(given.kernel.parent))
    kernel = importlib.import_module(given.kernel.stem).custom_kernel
    for case, ours in zip(problem.benchmarks("cuda"), verdict.cases, strict=False):
        (data,) = oracle.generate(case, 1, torch.device("cuda"))
        plain = {"in a row": plain_us(kernel, data, False), "one at a time": plain_us(kernel, data, True)}
        cells = (f"{way} {us:,.0f} ({ours.us / us - 1:+.1%})" for way, us in plain.items())
        print(f"{case.name}: {ours.us:,.0f} µs; {'; '.join(cells)}", flush=True)


def plain_us(kernel: Callable[[Tree], Tree], data: Tree, waits: bool) -> float:
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(CALLS)]
    for start, end in marks:
        fresh = tree_map(lambda leaf: leaf, data)  # a kernel might leave its work in the containers
        start.record()
        kernel(fresh)
        end.record()
        if waits:
            end.synchronize()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in marks)


if __name__ == "__main__":
    main()
