"""What a judge holds for its whole life, and every job uses."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from harness.evaluate.audit import Auditor
from harness.evaluate.card import Card
from harness.evaluate.session import Session
from harness.evaluate.timing import METHODS, Stopwatch
from harness.evaluate.trial import Trial
from harness.evaluate.worker_handle import Launch
from harness.problems.protocol import Case, Problem


class Court:
    def __init__(self, problem: Problem, device: torch.device, requests: socket.socket) -> None:
        self.problem = problem
        self.card = Card(device)
        self.oracle = problem.oracle()
        self._requests = requests
        largest = max((case.least_bytes for case in problem.benchmarks(self.card.type)), default=0)
        self._arena_bytes = max(largest + (1 << 20), 3 * METHODS[self.card.type].pass_bytes)
        self.card.reserve(10 * self._arena_bytes)

    def open(self, empty: Launch) -> None:
        self._auditor = Auditor(self.card, lambda: self._session(empty))
        self._auditor.wait_until_ready()

    @contextmanager
    def trial(self, launch: Launch, failure_dir: str = "", label: str = "") -> Iterator[Trial]:
        """Its worker is starting, and has not loaded the candidate yet."""
        session = self._session(launch)
        try:
            yield Trial(session, self.oracle, self.card.device, self.problem.keeps_input, failure_dir, label)
        finally:
            session.close()

    def stopwatch(self, trial: Trial, case: Case) -> Stopwatch:
        return Stopwatch(trial, case, self.card, self._auditor)

    def _session(self, launch: Launch) -> Session:
        return Session(self._requests, launch, self.card.device, self._arena_bytes)
