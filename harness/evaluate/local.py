"""The backend that runs candidates on this machine. Its own process never imports torch."""

import difflib
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from harness.codec import from_json, to_json
from harness.errors import HarnessError, UsageError
from harness.evaluate import sandbox, static
from harness.evaluate.faults import CandidateFault, MachineFault
from harness.evaluate.folders import Bench, Folders
from harness.evaluate.pool import Pool
from harness.evaluate.prebuild import Prebuilder
from harness.evaluate.protocol import BackendOptions, Job, Rig
from harness.evaluate.station import JudgeLost, Station
from harness.evaluate.wire import Message
from harness.evaluate.worker_handle import Launch, WorkerHandle
from harness.problems import load_problem
from harness.problems.protocol import Case
from harness.records import Environment, Pairing, Verdict
from harness.significance import LOOKS
from harness.sources import Source

MAX_SCRIPT_OUTPUT = 12_000
LEAST_FREE_BYTES = 32 << 20
_JUDGE_SECONDS = 1800  # for its own part of a job; a worker's part has its own limits


class LocalBackend:
    def __init__(self, options: BackendOptions) -> None:
        self._problem = load_problem(options.problem)
        self._options = replace(options, problem=self._problem.locator)
        try:
            self._folders = Folders()
            self._pool = Pool(self._options, self._folders)
        except OSError as error:
            raise HarnessError(
                "no_evaluator", f"Cannot start the evaluator: {error}. Check that TMPDIR has room."
            ) from None
        self._lock = threading.Lock()
        self._closing = threading.Lock()
        self._rig: Rig | None = None
        self._prebuilder: Prebuilder | None = None
        self._judges_lost: Counter[str] = Counter()

    def rig(self) -> Rig:
        try:
            return self._open()
        except (MachineFault, OSError) as fault:
            raise HarnessError(
                "no_evaluator", f"Cannot start the evaluator. {fault} Try harness doctor."
            ) from None

    def evaluate(self, job: Job) -> Verdict:
        held = _Holding()
        try:
            self._open()
            verdict = self._evaluate(job, held)
            self._judges_lost.pop(job.source.id, None)
        except CandidateFault as fault:
            verdict = Verdict(fault.status, fault.message, "static")
        except (MachineFault, OSError) as fault:
            verdict = self._after(fault, job.source)
        return self._stamped(replace(verdict, device_seconds=held.seconds), held)

    def compare(self, challenger: Source, incumbent: Source, cases: tuple[str, ...] = ()) -> Pairing:
        held = _Holding()
        try:
            self._open()
            pairing = self._compare(challenger, incumbent, cases, held)
        except CandidateFault as fault:
            failure = Verdict(fault.status, fault.message, "static")
            pairing = Pairing(failure=failure, failed_source=fault.source)
        except (MachineFault, OSError) as fault:
            pairing = Pairing(failure=self._after(fault))
        stamped = pairing.failure and self._stamped(pairing.failure, held)
        return replace(pairing, failure=stamped, device_seconds=held.seconds)

    def run_script(self, source: Source, script: str) -> str:
        try:
            self._open()
            self._check(source)
            support = self._problem.support_files()
            with self._folders.bench(source, support, source.id) as bench, self._pool.station() as station:
                launch = self._launch(source, bench, station)
                launch = replace(launch, compilers=static.compilers(*source.files.values(), script))
                with closing(WorkerHandle(self._pool.requests(), launch)) as worker:
                    ending = ""
                    try:
                        worker.ask({"op": "load"}, building=True)
                        worker.ask({"op": "script", "text": script})
                    except CandidateFault as fault:
                        ending = fault.message
                    return f"{worker.printed(MAX_SCRIPT_OUTPUT)}\n{ending}".strip()
        except CandidateFault as fault:
            return fault.message
        except (MachineFault, OSError) as fault:
            return f"The script did not run, through no fault of its own. {self._after(fault).message}"

    def profile(self, source: Source, case: str) -> str:
        try:
            self._open()
            _require_known([case], self._problem.benchmarks(self._pool.device_type), "timed case")
            with self._bench(Job(source, (case,))) as bench, self._pool.station() as station:
                launch = self._launch(source, bench, station)
                reply = _ask(station, {"op": "profile", "launch": to_json(launch), "case": case}, launch)
            return str(reply["text"])
        except CandidateFault as fault:
            return fault.message
        except (MachineFault, OSError) as fault:
            return f"There is no profile, through no fault of the kernel. {self._after(fault).message}"

    def close(self) -> None:
        with self._closing:
            if not self._pool.closed.is_set():
                self._pool.close()
                self._folders.close()

    def _open(self) -> Rig:
        with self._lock:
            if self._rig is None:
                self._layers = sandbox.require() if self._options.sandbox else ()
                self._pool.survey()
                with self._pool.station() as station:
                    rig = from_json(Rig, station.opening["rig"])
                    if station.identity:
                        self._prebuilder = Prebuilder(self._pool, self._problem, station)
                notices = tuple(self._problem.notices(self._pool.device_type))
                if self._options.device == "auto" and self._pool.device_type == "cpu":
                    notices = ("No GPU was found, so this runs on the CPU.", *notices)
                self._rig = replace(
                    rig,
                    environment=self._environment(station),
                    slots=len(self._pool.stations),
                    notices=notices,
                )
            return self._rig

    def _evaluate(self, job: Job, held: "_Holding") -> Verdict:
        problem, device_type = self._problem, self._pool.device_type
        if job.cases:
            lists = (problem.tests, problem.benchmarks, problem.robustness)
            _require_known(job.cases, [case for cases in lists for case in cases(device_type)], "case")
        paths = {
            key: str(Path(path).absolute())
            for key in ("failure_dir", "replay")
            if (path := getattr(job, key))
        }
        seconds: dict[str, float] = {}
        with self._bench(job, seconds) as bench:
            with self._hold(held) as station:
                launch = self._launch(job.source, bench, station)
                request = {"op": "evaluate", "job": to_json(job) | paths, "launch": to_json(launch)}
                verdict = from_json(Verdict, _ask(station, request, launch)["verdict"])
            if verdict.status not in ("ok", "partial"):
                self._require_room()
            if verdict.status in ("ok", "partial", "wrong", "build_error"):
                self._folders.keep_cache(job.source, bench)
        return replace(verdict, stage_seconds={**seconds, **verdict.stage_seconds})

    def _compare(
        self, challenger: Source, incumbent: Source, cases: tuple[str, ...], held: "_Holding"
    ) -> Pairing:
        _require_known(cases, self._problem.benchmarks(self._pool.device_type), "timed case")
        with self._bench(Job(challenger, cases)) as ours, self._bench(Job(incumbent, cases)) as theirs:
            with self._hold(held) as station:
                first = self._launch(challenger, ours, station)
                second = self._launch(incumbent, theirs, station)
                request = {"challenger": to_json(first), "incumbent": to_json(second), "cases": cases}
                reply = _ask(station, {"op": "compare", **request}, first, 2 * LOOKS[-1])
            pairing = from_json(Pairing, reply["pairing"])
            if pairing.failure:
                self._require_room()
            else:
                self._folders.keep_cache(challenger, ours)
                self._folders.keep_cache(incumbent, theirs)
        return pairing

    def _check(self, source: Source) -> None:
        try:
            static.check(source, self._options.rules)
        except CandidateFault as fault:
            fault.source = source.id
            raise

    @contextmanager
    def _bench(self, job: Job, seconds: dict[str, float] | None = None) -> Iterator[Bench]:
        """The stages that need no device. Their times go into `seconds`."""
        start = time.monotonic()
        self._check(job.source)
        caches = () if job.verify else (job.source.id, job.parent)
        with self._folders.bench(job.source, self._problem.support_files(), *caches) as bench:
            taken = {"static": time.monotonic() - start}
            if self._prebuilder:
                taken |= self._prebuilder.run(job, bench)
            if seconds is not None:
                seconds |= taken
            yield bench

    def _launch(self, source: Source, bench: Bench, station: Station | None) -> Launch:
        return self._pool.launch(bench, station, source.id, static.compilers(*source.files.values()))

    @contextmanager
    def _hold(self, held: "_Holding") -> Iterator[Station]:
        with self._pool.station() as held.station:
            start = time.monotonic()
            try:
                yield held.station
            finally:
                held.seconds += time.monotonic() - start

    def _stamped(self, verdict: Verdict, held: "_Holding") -> Verdict:
        if self._rig is None:
            return verdict
        environment = self._environment(held.station) if held.station else self._rig.environment
        return replace(verdict, checks_version=self._rig.checks_version, environment=environment)

    def _environment(self, station: Station) -> Environment:
        return replace(from_json(Rig, station.opening["rig"]).environment, confinement=self._layers)

    def _require_room(self) -> None:
        """A full disk breaks builds in ways that look like the candidate's fault."""
        if shutil.disk_usage(self._folders.root).free < LEAST_FREE_BYTES:
            raise MachineFault(f"The disk that holds {self._folders.root.parent} is full. Free some space.")

    def _after(self, fault: Exception, suspect: Source | None = None) -> Verdict:
        if self._pool.closed.is_set():
            return Verdict("inconclusive", "The evaluator was closed.")
        if suspect and isinstance(fault, JudgeLost):
            self._judges_lost[suspect.id] += 1
            if self._judges_lost[suspect.id] >= 2:
                return Verdict("crash", f"Two judges in a row were lost while they ran it. {fault}", "tests")
        return Verdict("inconclusive", str(fault))


class _Holding:
    """Which device a job had, and for how long."""

    station: Station | None = None
    seconds = 0.0


def _ask(station: Station, request: Message, launch: Launch, workers: int = 1) -> Message:
    assert station.judge is not None
    return station.judge.ask(request, _JUDGE_SECONDS + workers * (launch.run_seconds + launch.build_seconds))


def _require_known(names: Sequence[str], cases: Sequence[Case], kind: str) -> None:
    known = [case.name for case in cases]
    for name in names:
        if name not in known:
            nearest = "".join(difflib.get_close_matches(name, known, n=1, cutoff=0))
            raise UsageError("unknown_case", f"There is no {kind} {name!r:.100}. Did you mean {nearest!r}?")
