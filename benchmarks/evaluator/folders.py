"""Evaluates the reference of each problem folder under a path, on all of its cases.

python -m benchmarks.evaluator.folders PATH [--device cuda] [--only TEXT ...] [--minutes M]
"""

import argparse
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.evaluator.series import Series
from harness.core.text import one_line
from harness.errors import HarnessError
from harness.evaluate.protocol import Job
from harness.problems import load_problem


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", default=[""], help="the folders whose paths hold one of these")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="after which none is begun")
    given = parser.parse_args()
    names = sorted(str(task.parent.relative_to(given.path)) for task in given.path.rglob("task.yml"))
    chosen = {
        str(given.path.absolute() / name): name for text in given.only for name in names if text in name
    }
    start, outcomes = time.monotonic(), []
    with closing(Series(list(chosen), given.device)) as series:
        for folder, name in chosen.items():
            if (began := time.monotonic()) - start > 60 * given.minutes:
                print(f"The time is up before {name}.")
                break
            outcome, detail = judge(series, folder)
            outcomes.append(outcome)
            print(f"{name}: {outcome}, in {time.monotonic() - began:.0f} s. {one_line(detail)}", flush=True)
    print(f"{outcomes.count('ok')} of {len(outcomes)} passed.")
    return 0 if set(outcomes) == {"ok"} else 1


def judge(series: Series, folder: str) -> tuple[str, str]:
    try:
        with series.backend(folder) as backend:
            info, problem = backend.info(), load_problem(folder)
            # Far behind a leader, a kernel gets the fewest passes. Its times do not matter here.
            leader_us = {case.name: 1e-3 for case in problem.benchmarks(info.ranking.device_type)}
            verdict = backend.evaluate(Job(problem.reference(), leader_us=leader_us))
    except HarnessError as error:
        return error.code, error.message
    return verdict.status, " ".join([verdict.message, *info.notices])


if __name__ == "__main__":
    sys.exit(main())
