"""A verdict, stage by stage, cheapest first."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness.core.records import CaseTime, Status, Verdict
from harness.core.statuses import PASSED
from harness.errors import UsageError
from harness.evaluate.faults import CandidateFault, MachineFault, is_out_of_memory
from harness.evaluate.judge import replay
from harness.evaluate.judge.checked_calls import TEST_HOLD_SECONDS, CheckedCalls
from harness.evaluate.judge.context import JudgeContext
from harness.evaluate.judge.timing import METHODS
from harness.evaluate.processes.worker_handle import WorkerSpec
from harness.evaluate.protocol import Job
from harness.problems.protocol import Case

INTERPRETED_TESTS = 3
# One draw of a case misses a kernel that fails on one in twenty. So the likeliest cases get many.
NEAR_A_LIMIT = 0.7
NEAREST_CASES = 4
MOST_DRAWS = 512
REDRAW_SECONDS = {"cuda": 0.5, "cpu": 0.1}  # for one case
CLOSE_CALL_FACTOR = 10  # on that time, for a hard case on which this kernel is near a limit too


def evaluate(context: JudgeContext, job: Job, spec: WorkerSpec) -> Verdict:
    stages = _Stages(context, job)
    with context.start(spec, job.failure_dir, job.label or job.source.id) as checked:
        try:
            status, message = stages.replay(checked) if job.replay else stages.run(checked)
        except CandidateFault as fault:
            status, message = fault.status, fault.message
    if is_out_of_memory(status, message) and context.device.is_crowded():
        raise MachineFault("Other processes hold most of the GPU's memory.")
    return Verdict(
        status,
        message,
        stage="" if status in PASSED else stages.latest,
        cases=tuple(stages.times),
        verified=status == "ok" and job.verify,
        limit_shares=checked.limit_shares,
        stage_seconds=stages.seconds,
        redrawn=tuple(stages.redrawn),
    )


class _Stages:
    def __init__(self, context: JudgeContext, job: Job) -> None:
        self._context, self._job = context, job
        problem, device_type = context.problem, context.device.type
        self._tests = sorted(self._chosen(problem.tests(device_type)), key=lambda case: case.least_bytes)
        self._benchmarks = self._chosen(problem.benchmarks(device_type))
        self._robustness = self._chosen(problem.robustness(device_type))
        if not (job.verify and context.contract == "strict"):  # then only those asked for by their own name
            usual = {case.name for case in (*self._tests, *self._benchmarks)} - set(job.hard_cases)
            self._robustness = [case for case in self._robustness if job.cases and case.name not in usual]
        self.latest = "build"
        self.seconds: dict[str, float] = {}
        self.times: list[CaseTime] = []
        self.redrawn: list[str] = []

    def run(self, checked: CheckedCalls) -> tuple[Status, str]:
        with self._stage("build"):
            checked.session.load()
        with self._stage("tests"):
            for done, case in enumerate(self._tests):
                if checked.session.interpreted and done >= INTERPRETED_TESTS and not self._job.cases:
                    return _interpreted(self._tests[:done])
                checked.test(case)
        if checked.session.interpreted:
            return _interpreted(self._tests)
        by_name = {case.name: case for case in self._robustness}
        if hard := [by_name[name] for name in self._job.hard_cases if name in by_name]:
            with self._stage("robustness"):
                for case in hard:
                    self._redraw(checked, case, is_hard=True)
        with self._stage("timing"):
            self._context.device.require_quiet()
            for case in self._benchmarks:
                timed = self._context.stopwatch(checked, case).measure(self._job.leader_us.get(case.name))
                if checked.session.interpreted:
                    return _interpreted([*self._tests, case])
                self.times.append(timed)
            self._context.device.require_quiet()
        if self._robustness:
            with self._stage("robustness"):
                self._run_robustness(checked)
        return "partial" if self._job.cases else "ok", ""

    def _run_robustness(self, checked: CheckedCalls) -> None:
        shares = {}
        for case in self._robustness:
            checked.test(case)
            shares[case.name] = 0.0 if case.name in self.redrawn else checked.latest_share
        for case in sorted(self._robustness, key=lambda case: -shares[case.name])[:NEAREST_CASES]:
            if shares[case.name] > NEAR_A_LIMIT:
                self._redraw(checked, case)

    def _redraw(self, checked: CheckedCalls, case: Case, is_hard: bool = False) -> None:
        device_type = self._context.device.type
        method, seconds, start = METHODS[device_type], REDRAW_SECONDS[device_type], time.monotonic()
        calls = method.most_calls(case.least_bytes) if case.least_bytes else 1
        for _ in range(MOST_DRAWS // calls):
            result = checked.redraw(case, calls)
            if is_hard and checked.latest_share > NEAR_A_LIMIT:
                seconds = CLOSE_CALL_FACTOR * REDRAW_SECONDS[device_type]
            if result.was_building:
                start = time.monotonic()
            elif time.monotonic() - start > seconds:
                break
        self.redrawn.append(case.name)

    def replay(self, checked: CheckedCalls) -> tuple[Status, str]:
        recipe, data = replay.load(self._job.replay, self._context.device.torch_device)
        case = next((case for case in self._context.cases if case.name == recipe.case.name), None)
        if data is None and case is None:
            raise UsageError("bad_replay", f"{self._job.replay} is from another problem or kind of device.")
        with self._stage("build"):
            checked.session.load()
        with self._stage("tests"):
            if data is not None:
                checked.run_on([data], recipe, TEST_HOLD_SECONDS, poison=True)
            if case is not None:  # the fault may need the rest of the batch, or the calls around it
                checked.run(
                    case, min(max(recipe.calls, 1), 50), TEST_HOLD_SECONDS, seed=recipe.seed, poison=True
                )
        return "partial", f"It passes the saved input of {recipe.case.name}."

    def _chosen(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if not self._job.cases or case.name in self._job.cases]

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self.latest, start = name, time.monotonic()
        try:
            yield
        except CandidateFault as fault:
            if fault.status == "build_error":  # kernels compile at their first call
                self.latest = "build"
            raise
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - start


def _interpreted(cases: Sequence[Case]) -> tuple[Status, str]:
    names = ", ".join(case.name for case in cases)
    return "partial", f"It passed {names} in Triton's interpreter. Timing and ranking it takes a GPU."
