"""Times a seed on a whole batch of each family of the gallery, and lists the slowest beside dense input.

python -m benchmarks.qr.cliffs [--kernel searched] [--sizes 512 1024]
"""

import argparse

import torch

from benchmarks.qr.seeds import TIMED_BATCHES, add_kernel_flag, kernel_of
from benchmarks.qr.shapes import microseconds
from harness.problems.qr_v2 import gallery, kinds
from harness.problems.qr_v2.cases import KINDS
from harness.problems.qr_v2.draws import Draws

DISTINCT = 4  # matrices in a batch: some families are slow to draw
CLIFF = 4
SHOWN = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_kernel_flag(parser)
    parser.add_argument("--sizes", type=int, nargs="+", choices=TIMED_BATCHES, default=[512, 1024])
    parser.add_argument("--device", type=torch.device, default="cuda")
    given = parser.parse_args()
    kernel, draws = kernel_of(given.kernel), Draws(0, given.device)
    for n in given.sizes:
        repeats = torch.arange(TIMED_BATCHES[n], device=given.device) % DISTINCT
        dense = microseconds(kernel, kinds.matrices(draws, DISTINCT, n, "dense", KINDS["dense"])[repeats])
        ratios = {
            family: microseconds(kernel, gallery.matrices(draws, DISTINCT, n, family)[repeats].contiguous())
            / dense
            for family in gallery.FAMILIES
        }
        over = sum(ratio > CLIFF for ratio in ratios.values())
        print(f"{len(repeats)}×{n}: dense takes {dense:,.0f} µs. {over} of {len(ratios)} take over {CLIFF}×.")
        for family in sorted(ratios, key=ratios.get, reverse=True)[:SHOWN]:
            print(f"  {ratios[family]:5.1f}×  {family}", flush=True)


if __name__ == "__main__":
    main()
