"""What a judge holds for its whole life, and every job uses."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from harness.core.probes import Target
from harness.core.records import Ranking
from harness.core.sources import PROBLEM_ENTRY_FILE
from harness.evaluate.faults import MachineFault
from harness.evaluate.judge.audit import Auditor
from harness.evaluate.judge.checked_calls import CheckedCalls
from harness.evaluate.judge.device import Device
from harness.evaluate.judge.session import Session
from harness.evaluate.judge.timing import METHODS, Stopwatch
from harness.evaluate.layout import plan
from harness.evaluate.processes.worker_handle import WorkerSpec
from harness.evaluate.protocol import BackendInfo, BackendOptions, all_cases
from harness.problems import load_problem
from harness.problems.folder.memory import TooLarge
from harness.problems.protocol import Assurance, Case


class JudgeContext:
    def __init__(
        self, options: BackendOptions, requests: socket.socket, device: str, empty: WorkerSpec
    ) -> None:
        """`empty` starts the auditor's worker, which never holds a candidate."""
        self.problem = load_problem(options.problem)
        self.contract = options.contract
        self.device = Device(torch.device(device))
        self.oracle = self.problem.oracle(self.contract)
        self.cases = all_cases(self.problem, self.device.type)
        self._requests = requests
        self._assurance = self._test_the_check()
        largest = max((case.least_bytes for case in self.timed()), default=0)
        pass_bytes = METHODS[self.device.type].pass_bytes
        self._buffer_bytes = max(largest + (1 << 20), 3 * pass_bytes)
        self.device.reserve(10 * self._buffer_bytes)
        # Its buffer starts small, since it stays beside those of the candidates.
        self._auditor = Auditor(self.device, self._session(empty, pass_bytes))

    def info(self) -> BackendInfo:
        problem, device = self.problem, self.device
        method = METHODS[device.type].name
        return BackendInfo(
            Ranking(
                problem.name, problem.digest(device.type), self.contract, method, device.name, device.type
            ),
            device.environment(),
            problem.checks_version,
            facts=device.facts(),
            floor_us={
                case.name: seconds * 1e6 for case in self.timed() if (seconds := device.roofline(case))
            },
            notices=self._assurance.notices,
            verified_by=self._assurance.verified_by,
            verified_forms=self._assurance.forms,
        )

    def target(self) -> Target:
        inputs = ((case, self.oracle.input_like(case, self.device.torch_device)) for case in self.cases)
        return Target(
            self.device.properties(), {case.name: plan([data], []).inputs[0] for case, data in inputs}
        )

    def timed(self, names: Sequence[str] = ()) -> list[Case]:
        """All timed cases, or those with these names."""
        return [case for case in self.problem.benchmarks(self.device.type) if not names or case.name in names]

    @contextmanager
    def start(self, spec: WorkerSpec, failure_dir: str = "", label: str = "") -> Iterator[CheckedCalls]:
        """Its worker is starting, and has not loaded the candidate yet."""
        with closing(self._session(spec, self._buffer_bytes)) as session:
            yield CheckedCalls(session, self.oracle, self.problem.keeps_input, failure_dir, label)

    def stopwatch(self, checked: CheckedCalls, case: Case) -> Stopwatch:
        has_entry = PROBLEM_ENTRY_FILE in self.problem.support_files()
        return Stopwatch(checked, case, self.device, self._auditor, has_entry)

    def _test_the_check(self) -> Assurance:
        device = self.device
        try:
            return self.oracle.self_test(self.problem.tests(device.type), self.timed(), device.torch_device)
        except TooLarge as refusal:
            if refusal.fits_when_idle:  # a search waits for a machine, but ends at a refusal
                raise MachineFault(refusal.message) from None
            raise

    def _session(self, spec: WorkerSpec, buffer_bytes: int) -> Session:
        return Session(self._requests, spec, self.device.torch_device, buffer_bytes)
