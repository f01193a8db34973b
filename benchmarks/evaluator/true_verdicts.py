"""Wrong kernels must never be verified, and right ones always: real verdicts, each several times over.

python -m benchmarks.evaluator.true_verdicts [--device cuda] [--times 10] [--only TEXT]
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.evaluator.series import Series
from harness.errors import UsageError
from harness.evaluate.protocol import Job
from harness.evaluate.supervisor.local import LocalBackend
from tests.support.problems.wrong_and_right import ROWS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--only", default="", help="the problems whose names hold this text")
    arguments = parser.parse_args()
    misjudged = total = 0
    with ExitStack() as stack:
        rows = {
            str(row.write(Path(stack.enter_context(tempfile.TemporaryDirectory())))): row
            for row in ROWS
            if arguments.only in row.name
        }
        series = stack.enter_context(closing(Series(list(rows), arguments.device)))
        for folder, row in rows.items():
            with series.backend(folder) as backend:
                for name, source, is_right in row.kernels():
                    start = time.monotonic()
                    answers = [ask(backend, Job(source, verify=True)) for _ in range(arguments.times)]
                    # A crash or a busy machine also ends unverified, but shows nothing about the check.
                    due = ("verified",) if is_right else ("wrong", "refused")
                    bad = [answer for answer in answers if answer[0] not in due]
                    misjudged, total = misjudged + len(bad), total + len(answers)
                    status, message = (bad or answers)[0]
                    print(
                        f"{row.name}, {name} ({'right' if is_right else 'wrong'}): "
                        f"{len(answers) - len(bad)} of {len(answers)} as due, "
                        f"{(time.monotonic() - start) / len(answers):.1f} s each. {status} {message[:200]}",
                        flush=True,
                    )
    print(f"{misjudged} of {total} verdicts were not as due.")
    return 1 if misjudged or not total else 0


def ask(backend: LocalBackend, job: Job) -> tuple[str, str]:
    try:
        verdict = backend.evaluate(job)
    except UsageError as refusal:
        return "refused" if refusal.code == "weak_check" else refusal.code, refusal.message
    return "verified" if verdict.verified else verdict.status, verdict.message


if __name__ == "__main__":
    sys.exit(main())
