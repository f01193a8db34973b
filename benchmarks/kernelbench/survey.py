"""Which files of KernelBench's levels 1 to 3 load, at their real size on tensors that hold no data.

python -m benchmarks.kernelbench.survey CHECKOUT [--shrunken] [--only TEXT]

With --shrunken, each also goes through the whole check on the CPU, with data, at the smallest size that can
be judged. That confirms a refusal, finds those that only data can show, and tries three solutions.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.kernelbench import files
from benchmarks.kernelbench.shrinking import shrunken
from harness.errors import UsageError
from harness.problems.folder.self_test import BLUNT
from tests.support.problems.kernelbench import JudgedFile

SOLUTIONS = (
    ("Model, out of step", "", True),
    ("Model in float64", files.IN_FLOAT64, True),
    ("5% off", files.OFF_BY_A_TWENTIETH, False),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--shrunken", action="store_true")
    parser.add_argument("--most-gflop", type=float, default=2, help="of one call of a shrunken file")
    parser.add_argument("--only", nargs="+", default=[""], help="the files whose names hold one of these")
    arguments = parser.parse_args()
    totals: Counter[str] = Counter()
    for path in files.levels_1_to_3(arguments.checkout):
        if any(text in files.label(path) for text in arguments.only):
            outcome, detail = without_data(path)
            if arguments.shrunken:
                second, detail = with_data(path, arguments.most_gflop * 1e9)
                outcome += f"; shrunken, {second}"
            totals[outcome] += 1
            print(f"{files.label(path)}: {outcome}. {detail}", flush=True)
    for outcome, count in totals.most_common():
        print(f"{count:4} {outcome}")
    return 1 if any("misjudged" in outcome for outcome in totals) or not totals else 0


def without_data(path: Path) -> tuple[str, str]:
    try:
        sizes = files.dry_run_of(path).without_data()
    except UsageError as refusal:
        return "refused", refusal.message.replace(str(path), "The file")
    return "loads", ", ".join(f"{name} {size / 2**20:,.0f} MiB" for name, size in vars(sizes).items())


def with_data(path: Path, most_flops: float) -> tuple[str, str]:
    """Shrinking can itself make an output constant or unstable, so either must hold at every size."""
    found = "not tried", "No size that fits the CPU was found."
    with tempfile.TemporaryDirectory() as folder:
        for cap, copy in shrunken(path, Path(folder), most_flops):
            try:
                judged = JudgedFile(copy)
            except UsageError as refusal:
                found = "refused", f"With sizes up to {cap}: {refusal.message.replace(str(copy), 'The file')}"
                continue
            if BLUNT in judged.assurance.verified_by:
                found = "too blunt to judge", f"With sizes up to {cap}."
                continue
            for name, change, is_right in SOLUTIONS:
                if bool(fault := judged.fault_of(files.solution(copy, change))) == is_right:
                    return "misjudged", f"With sizes up to {cap}, {name}: {fault or 'it passes.'}"
            notices = " ".join(judged.assurance.notices).replace(str(copy), "The file")
            return "judged with a notice" if notices else "judged", f"With sizes up to {cap}. {notices}"
    return found


if __name__ == "__main__":
    sys.exit(main())
