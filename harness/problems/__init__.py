"""Problems: what a kernel must compute, on which inputs, and how its output is judged."""

from harness.errors import UsageError
from harness.problems.protocol import Problem
from harness.problems.qr_v2 import QrProblem


def load_problem(locator: str) -> Problem:
    """The built-in problem of this name."""
    if locator == QrProblem.name:
        return QrProblem()
    raise UsageError("unknown_problem", f"There is no problem {locator!r:.200}. Use {QrProblem.name}.")
