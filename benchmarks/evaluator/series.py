"""Backends for a series of problems, one after the other."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import pairwise

from harness.errors import HarnessError
from harness.evaluate.protocol import BackendOptions
from harness.evaluate.supervisor.local import LocalBackend


class Series:
    """The next backend imports torch while one is in use. It touches the device only in its own turn."""

    def __init__(self, problems: Sequence[str], device: str, timeout: float | None = None) -> None:
        self._options = {problem: BackendOptions(problem, device, timeout=timeout) for problem in problems}
        self._after = dict(pairwise(problems))
        self._early: dict[str, LocalBackend] = {}

    @contextmanager
    def backend(self, problem: str) -> Iterator[LocalBackend]:
        with closing(self._early.pop(problem, None) or LocalBackend(self._options[problem])) as backend:
            if coming := self._after.get(problem):
                with suppress(HarnessError):  # it shows again in that problem's turn
                    self._early[coming] = LocalBackend(self._options[coming])
            yield backend

    def close(self) -> None:
        for backend in self._early.values():
            backend.close()
