"""Times kernels on a whole batch of each family of the gallery, and lists the slowest beside dense input.

python -m benchmarks.qr.cliffs [FOLDER ...] [--sizes 512 1024]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.qr.seeds import HOPPER, TIMED_BATCHES, kernel_of
from benchmarks.qr.shapes import microseconds
from harness.problems.qr_v2 import gallery, kinds
from harness.problems.qr_v2.cases import KINDS
from harness.problems.qr_v2.draws import Draws

DISTINCT = 4  # matrices in a batch: some families are slow to draw
CLIFF = 4
SHOWN = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", default=[HOPPER], metavar="FOLDER")
    parser.add_argument("--sizes", type=int, nargs="+", choices=TIMED_BATCHES, default=[512, 1024])
    parser.add_argument("--device", type=torch.device, default="cuda")
    given = parser.parse_args()
    kernels = {folder.name: kernel_of(folder) for folder in given.folders}
    for n in given.sizes:
        times: dict[str, dict[str, float]] = {name: {} for name in kernels}
        for family, a in batches(n, given.device):
            for name, kernel in kernels.items():
                times[name][family] = microseconds(kernel, a)
        for name, own in times.items():
            dense = own.pop("dense")
            over = sum(us > CLIFF * dense for us in own.values())
            print(f"{name}, n = {n}: dense takes {dense:,.0f} µs. {over} of {len(own)} take over {CLIFF}×.")
            for family in sorted(own, key=own.get, reverse=True)[:SHOWN]:
                print(f"  {own[family] / dense:5.1f}×  {family}", flush=True)


def batches(n: int, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    draws, repeats = Draws(0, device), torch.arange(TIMED_BATCHES[n], device=device) % DISTINCT
    yield "dense", kinds.matrices(draws, DISTINCT, n, "dense", KINDS["dense"])[repeats].contiguous()
    for family in gallery.FAMILIES:
        yield family, gallery.matrices(draws, DISTINCT, n, family)[repeats].contiguous()


if __name__ == "__main__":
    main()
