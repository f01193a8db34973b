"""Calls kernels once on each of their paths, for compute-sanitizer to watch.

compute-sanitizer --tool racecheck --report-api-errors no \\
    python -m benchmarks.qr.exercise hopper hopper_explicit
"""

import argparse
import time

import torch

from benchmarks.qr.seeds import HOPPER, Kernel, kernel_of
from harness.problems.qr_v2.draws import Draws
from tests.support import explicit_seed

# One matrix of each: a panel in one round, in several, and in plain steps.
FAMILIES = ("gaussian", "hidden-dependence", "band", "kac-murdock-szego")
SQUARES = [(n, n) for n in (5, 32, 100, 176, 260, 640, 1100)]
OBLONGS = [(8, 8), (32, 32), (100, 200), (176, 176), (600, 260), (1500, 64)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", choices=("hopper", "hopper_explicit"))
    for seed in parser.parse_args().seeds:
        if seed == "hopper":
            call_on(seed, kernel_of(HOPPER), SQUARES)
        else:
            call_on(seed, explicit_seed.load().custom_kernel, OBLONGS)


def call_on(name: str, kernel: Kernel, shapes: list[tuple[int, int]]) -> None:
    draws = Draws(0, torch.device("cpu"))  # so that the tool has little else to watch
    for m, n in shapes:
        a = torch.cat([explicit_seed.matrix(draws, family, m, n) for family in FAMILIES]).cuda()
        started = time.monotonic()
        finite = all(output.cpu().isfinite().all() for output in kernel(a))
        print(f"{name}, {m}×{n}: {time.monotonic() - started:.1f} s, finite: {finite}", flush=True)


if __name__ == "__main__":
    main()
