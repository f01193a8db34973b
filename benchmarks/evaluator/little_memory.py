"""Verifies and pairs a kernel of qr_v2 while this process holds most of the GPU's memory.

python -m benchmarks.evaluator.little_memory [--kernel PATH] [--free GIB ...]

It stops at the first amount of free memory that is enough.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import torch

from harness.core.sources import ENTRY_FILE, Source
from harness.errors import HarnessError
from harness.evaluate.protocol import BackendOptions, Job
from harness.evaluate.supervisor.local import LocalBackend
from harness.workspace import packaged

ROWS = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", type=Path, default=packaged("seed_kernels") / "blocked_triton.py")
    parser.add_argument("--free", type=float, nargs="+", default=[7.5, 11])
    given = parser.parse_args()
    for gib in sorted(given.free):
        held = torch.empty(torch.cuda.mem_get_info()[0] - int(gib * 2**30), dtype=torch.uint8, device="cuda")
        print(f"With {torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB free:", end=" ", flush=True)
        failure = try_it(Source.read(given.kernel))
        print(failure or "verified and paired.")
        if not failure:
            return 0
        del held
        torch.cuda.empty_cache()
    return 1


def try_it(source: Source) -> str:
    """What went wrong, if anything."""
    copy = source.with_file(ENTRY_FILE, f"{source.files[ENTRY_FILE]}\n# a copy\n")
    try:
        with closing(LocalBackend(BackendOptions(device="cuda:0"))) as backend:
            verdict = backend.evaluate(Job(source, verify=True))
            print(f"its verdict held the device for {verdict.device_seconds:.1f} s;", end=" ", flush=True)
            failure = backend.compare(copy, source, most_rows=ROWS).failure if verdict.verified else verdict
    except HarnessError as error:
        return error.message
    return f"{failure.status}: {failure.message}" if failure else ""


if __name__ == "__main__":
    sys.exit(main())
