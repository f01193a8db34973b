"""Full verdicts at real size, for twenty files of KernelBench's levels 1 to 3 that a fixed seed draws.

python -m benchmarks.kernelbench.verdicts CHECKOUT [--device cuda] [--skip N] [--minutes M] [--list]

Each file gets a right solution, which must be verified, and one that is 5% off, which must be wrong.
It needs only torch, numpy and PyYAML.
"""

import argparse
import random
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.evaluator.series import Series
from benchmarks.kernelbench import files
from harness.core.sources import ENTRY_FILE, Source
from harness.errors import HarnessError, UsageError
from harness.evaluate.protocol import Job

SEED = 16  # chosen before any file was run
COUNT = 20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--list", action="store_true", help="only print the paths of the files")
    parser.add_argument("--only", nargs="+", default=[""], help="the files whose names hold one of these")
    parser.add_argument("--skip", type=int, default=0, help="go on after so many files")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="after which no file is begun")
    parser.add_argument("--timeout", type=float, help="on a solution's run, in seconds")
    arguments = parser.parse_args()
    drawn = draw(files.levels_1_to_3(arguments.checkout))
    if arguments.list:
        print(*drawn, sep="\n")
        return 0
    chosen = [
        path for path in drawn[arguments.skip :] if any(text in files.label(path) for text in arguments.only)
    ]
    totals: Counter[str] = Counter()
    start = time.monotonic()
    with closing(Series(list(map(str, chosen)), arguments.device, arguments.timeout)) as series:
        for path in chosen:
            number = drawn.index(path)
            if (began := time.monotonic()) - start > 60 * arguments.minutes:
                print(f"The time is up. Go on with --skip {number}.")
                break
            outcome, detail = judge(series, path)
            totals[outcome] += 1
            seconds = time.monotonic() - began
            print(f"{number + 1}. {files.label(path)}: {outcome}, in {seconds:.0f} s. {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.most_common()))
    return 0 if totals and set(totals) <= {"as due", "refused"} else 1


def draw(paths: list[Path]) -> list[Path]:
    """One that is refused even without data cannot get a verdict, so a further one is drawn."""
    source = random.Random(SEED)
    drawn, kept = source.sample(paths, COUNT), []
    for path in drawn:
        try:
            files.dry_run_of(path).without_data()
            kept.append(path)
        except UsageError as refusal:
            print(f"Left out: {refusal.message}", file=sys.stderr)
            drawn.append(source.choice([each for each in paths if each not in drawn]))
    return kept


def judge(series: Series, path: Path) -> tuple[str, str]:
    right, wrong = (
        Source({ENTRY_FILE: files.solution(path, each)}) for each in ("", files.OFF_BY_A_TWENTIETH)
    )
    try:
        with series.backend(str(path)) as backend:
            start, info = time.monotonic(), backend.info()
            opening = time.monotonic() - start
            verdict = backend.evaluate(Job(right, verify=True))
            if not verdict.verified:
                return "not as due", f"The right solution is {verdict.status}: {verdict.message}"
            other = backend.evaluate(Job(wrong, verify=True))
    except HarnessError as error:
        is_refusal = error.code in ("reference_fails", "weak_check", "bad_problem")
        return "refused" if is_refusal else error.code, error.message
    if other.status != "wrong":
        return "not as due", f"The wrong solution is {other.status}. {other.message}"
    stages = {"start": opening, **verdict.stage_seconds}
    taken = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in stages.items() if seconds >= 1)
    return "as due", " ".join(
        [f"{verdict.cases[0].us:,.0f} µs on {info.ranking.device} ({taken}).", *info.notices]
    )


if __name__ == "__main__":
    sys.exit(main())
