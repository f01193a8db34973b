"""Stores sources and measures them. lab.py adds the contest for the lead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from harness.archive import Archive
from harness.core.background import in_background
from harness.core.events import Attempt, DeviceUse, Measurement
from harness.core.probes import COSTLIEST, Findings, Probe
from harness.core.records import Origin, Pairing, Record, Verdict
from harness.core.sources import Source
from harness.core.statuses import INCOMPLETE, RETRYABLE, is_final
from harness.errors import HarnessError, UsageError
from harness.evaluate.protocol import Backend, Job, Rivals, health_check
from harness.lab.retrying import RetryingBackend
from harness.lab.stored_problems import how_to_trust, store_problem
from harness.problems.matching import match_timed, names_holding
from harness.problems.protocol import Problem
from harness.results.hard_cases import hard_cases
from harness.results.history import History
from harness.results.leaderboard import latest_complete, make_record
from harness.results.scoring import score_us
from harness.results.shape_winners import shape_winners
from harness.workspace import Workspace

T = TypeVar("T")

MAX_NOTE_CHARACTERS = 4000
MAX_IDEA_CHARACTERS = 80
ROWS_TO_COMPARE = 6  # at most: for a small difference, sixteen would take as long as a verification


@dataclass(frozen=True)
class Proposal:
    source: Source
    origin: Origin
    parents: Sequence[str] = ()  # sources
    idea: str = ""  # by default the first parent's
    note: str = ""
    assignment: str = ""
    model: str = ""
    usd: float | None = None
    tokens: int = 0


@dataclass(eq=False)
class Measurer:
    """Safe to use from several threads."""

    workspace: Workspace
    archive: Archive
    backend: Backend
    problem: Problem
    rules: str = ""
    takes_any_candidate: bool = False  # also one that was written for another problem
    say: Callable[[str], None] = lambda text: None
    run: str = ""  # the search that new events belong to

    def __post_init__(self) -> None:
        backend, problem = self.backend, self.problem
        self.backend_info = backend.info()
        self.ranking = self.backend_info.ranking
        self._problem_is_stored = False
        self._reference = problem.reference()
        check = health_check(problem, self.ranking.device_type)
        self.evaluator = RetryingBackend(backend, check, lambda text: self.say(text), self._count_device_use)

    def history(self) -> History:
        return self.archive.history()

    def record(self, source: str) -> Record | None:
        return self.history().record(self.ranking.name, source)

    def records(self) -> list[Record]:
        return self.history().records(self.ranking.name)

    def leader(self) -> Record | None:
        return self.history().leader(self.ranking.name)

    def is_new(self, source: str) -> bool:
        """Whether it is yet to be attempted in this ranking."""
        return not any(attempt.ranking == self.ranking for attempt in self.history().attempts(source))

    def require_own(self, source: str) -> None:
        """Refuses a candidate of another problem, whose failure here would say nothing about it."""
        history = self.history()
        rankings = [attempt.ranking for attempt in history.attempts(source)]
        if not rankings or self.takes_any_candidate or source == self._reference.id or self.record(source):
            return
        if not any(
            self.ranking.problem == each.problem or self.ranking.cases == each.cases for each in rankings
        ):
            raise UsageError(
                "other_problem",
                f"{source} was written for the problem {rankings[0].problem}, and this workspace works on "
                f"{self.ranking.problem}. Name the one to run it on with --problem."
                + (f" {how_to_trust(folders)}" if (folders := self.archive.imported_problems()) else ""),
            )

    def timed_cases(self) -> list[str]:
        return [case.name for case in self.problem.benchmarks(self.ranking.device_type)]

    def match_cases(self, texts: Sequence[str]) -> tuple[str, ...]:
        """The tests and timed cases whose names hold any of the texts."""
        timed = self.timed_cases()
        names = dict.fromkeys([*(case.name for case in self.problem.tests(self.ranking.device_type)), *timed])
        matched: list[str] = []
        for text in texts:
            if not (found := names_holding(text, names)):
                raise UsageError(
                    "unknown_case", f"No case matches {text!r}. The timed ones: {'; '.join(timed)}."
                )
            matched += found
        return tuple(dict.fromkeys(matched))

    def hard_cases(self) -> tuple[str, ...]:
        known = {case.name for case in self.problem.robustness(self.ranking.device_type)}
        return tuple(name for name in hard_cases(self.history(), self.ranking.name) if name in known)

    def evaluate(
        self, source: Source, cases: Sequence[str] = (), replay: str = "", label: str = ""
    ) -> Record:
        """Checks and times a source, with the robustness set, and archives nothing. `label` is its path."""
        job = Job(source, self.match_cases(cases), verify=not (cases or replay), replay=replay, label=label)
        verdict = self.ask(job)
        baseline = self.history().baseline(self.ranking.name)
        if verdict.status == "ok" and not (baseline and self._is_current(baseline)):
            reference = verdict if source.id == self._reference.id else self.ask(Job(self._reference))
            baseline = Measurement(source=self._reference.id, ranking=self.ranking, verdict=reference)
        attempts = self.history().attempts(source.id)
        attempt = (
            attempts[0] if attempts else Attempt(source=source.id, ranking=self.ranking, origin="submitted")
        )
        known = self.record(source.id)
        parents = known.parents if known else ()
        reference_us = score_us(baseline.verdict) if baseline else None
        return make_record(attempt, parents, self.ranking, verdict, verdict.verified, baseline, reference_us)

    def store(self, proposal: Proposal) -> Attempt:
        """Comes before evaluation, since a model may have been paid for the source."""
        history = self.history()
        for attempt in history.attempts(proposal.source.id):
            if proposal.assignment and attempt.assignment == proposal.assignment:
                return attempt
        parents = [
            _attempt_to_follow(history, source, proposal) for source in dict.fromkeys(proposal.parents)
        ]
        attempt = Attempt(
            run=self.run,
            source=proposal.source.id,
            ranking=self.ranking,
            origin=proposal.origin,
            parents=tuple(parent.id for parent in parents),
            idea=(proposal.idea.strip() or (parents[0].idea if parents else proposal.origin))[
                :MAX_IDEA_CHARACTERS
            ],
            note=proposal.note[:MAX_NOTE_CHARACTERS],
            assignment=proposal.assignment,
            model=proposal.model,
            usd=proposal.usd,
            tokens=proposal.tokens,
            was_new=self.is_new(proposal.source.id),
        )
        self._store_problem()
        return self.archive.add_attempt(attempt, proposal.source)

    def measure_if_needed(self, source: Source, cases: tuple[str, ...] = (), again: bool = False) -> Record:
        """With `again`, a failure that a later pass can undo does not stand."""
        known = self.record(source.id)
        unsettled = INCOMPLETE | RETRYABLE if again else INCOMPLETE
        if known is None or known.status in unsettled or not self.measured_here(source.id):
            self.measure(source, cases, verify=bool(known and known.verified and not cases))
        return self.stored_record(source.id)

    def measure(
        self, source: Source, cases: tuple[str, ...] = (), verify: bool = False, unpaired: bool = False
    ) -> Verdict:
        self.require_own(source.id)
        leader, known = self.leader(), self.record(source.id)
        contends = self.backend_info.queued and known and (unpaired or not (cases or verify))
        job = Job(
            source,
            cases,
            verify=verify,
            parent=known.parents[0] if known and known.parents else "",
            leader_us={case.name: case.us for case in leader.cases} if leader else {},
            diagnose=bool(known and known.origin in ("model", "submitted")),
            rivals=self._rivals(leader) if contends else None,
        )
        verdict = self.ask(job)
        self.store_verdict(source.id, verdict, unpaired)
        return verdict

    def _rivals(self, leader: Record | None) -> Rivals:
        if leader is None:
            return Rivals()
        best_times = dict.fromkeys(winner.cases for winner in shape_winners(self.records()).values())
        return Rivals(self.archive.source(leader.id), leader.cases, tuple(best_times))

    def profile(self, source: Source, text: str = "", kernel: str = COSTLIEST) -> Findings:
        """Profiles the first timed case that matches, or by default the one that takes longest."""
        name = match_timed([text], self.timed_cases())[0]
        if not text and (known := self.record(source.id)) and known.cases:
            name = max(known.cases, key=lambda case: case.us).name
        return self.probe(Probe("profile", source, cases=(name,), kernel=kernel))

    def probe(self, probe: Probe) -> Findings:
        findings = self.backend.probe(probe)
        self._count_device_use(findings.device_seconds)
        return findings

    def time_against(
        self, first: Source, others: Sequence[Source], cases: Sequence[str] = ()
    ) -> list[Pairing]:
        """A pairing of each with the first. They are not archived, and so do not bear on the lead."""
        names = match_timed(cases or [""], self.timed_cases())
        pairings = self.side_by_side(
            [partial(self.evaluator.compare, other, first, names, ROWS_TO_COMPARE) for other in others]
        )
        self._count_device_use(sum(pairing.device_seconds for pairing in pairings))
        return pairings

    def side_by_side(self, work: Sequence[Callable[[], T]], at_once: bool = False) -> list[T]:
        """Behind a queue all start at once, so that one visit answers them. Elsewhere they may take turns."""
        if not (at_once or self.backend_info.queued):
            return [each() for each in work]
        futures = [in_background(each) for each in work]
        return [future.result() for future in futures]

    def ensure_baseline(self) -> None:
        baseline = self.history().baseline(self.ranking.name)
        if baseline and self._is_current(baseline):
            return
        self.say("Measuring the reference, for the speedups.")
        verdict = self.measure(self._reference)
        if verdict.status != "ok":
            remedy = "Run `harness doctor` to check the machine, or raise --timeout."
            if verdict.status == "wrong":
                remedy = "The problem's own check refuses its reference. Mend the problem's reference.py."
            raise HarnessError(
                "reference_failed",
                f"The problem's reference ends as {verdict.status} here: {verdict.message}\n{remedy}",
            )

    def measured_here(self, source: str, verified: bool = False) -> bool:
        """Whether its latest verdict is from this workspace and toolchain, and not an imported one."""
        own = self._own_measurements(source)
        latest = latest_complete(self.history().measurements(self.ranking.name, source))
        return latest in own and (not verified or any(each.verdict.verified for each in own))

    def displaced(self) -> list[str]:
        """Sources that were verified here, but now show an imported result. The fastest here comes first."""
        history, scores = self.history(), {}
        for record in self.records():
            if history.is_imported(record) and not is_final(record):
                own = self._own_measurements(record.id)
                latest = latest_complete(own)
                if any(each.verdict.verified for each in own) and latest and (us := score_us(latest.verdict)):
                    scores[record.id] = us
        return sorted(scores, key=scores.__getitem__)

    def stored_record(self, source: str) -> Record:
        record = self.record(source)
        assert record is not None, "every stored attempt has a record"
        return record

    def _store_problem(self) -> None:
        """Before the first result, and not sooner, since some commands promise to archive nothing."""
        if not self._problem_is_stored:
            self._problem_is_stored = True
            if notice := store_problem(self.archive, self.problem):
                self.say(notice)

    def _own_measurements(self, source: str) -> list[Measurement]:
        return list(filter(self._is_current, self.history().measurements(self.ranking.name, source)))

    def _is_current(self, measurement: Measurement) -> bool:
        then, now = measurement.verdict.environment, self.backend_info.environment
        return (
            measurement.site == self.archive.site
            and then.versions.items() >= now.versions.items()  # a queue leaves out what may vary
            and measurement.verdict.checks_version == self.backend_info.checks_version
        )

    def _count_device_use(self, seconds: float) -> None:
        if self.run and seconds:  # only a search has a limit, and `evaluate` archives nothing
            self.archive.append(DeviceUse(run=self.run, seconds=seconds))

    def ask(self, job: Job) -> Verdict:
        """Archives nothing."""
        failure_dir = str(self.workspace.logs / "failures")
        return self.evaluator.evaluate(replace(job, failure_dir=failure_dir, hard_cases=self.hard_cases()))

    def fit_for_archive(self, verdict: Verdict) -> Verdict:
        if not verdict.environment.versions:  # it failed before it reached a device
            verdict = replace(verdict, environment=self.backend_info.environment)
        message = verdict.message.replace(f"{self.workspace.logs}/", "logs/")  # archives are shared
        return replace(verdict, message=message, checks_version=self.backend_info.checks_version)

    def store_verdict(self, source: str, verdict: Verdict, unpaired: bool = False) -> None:
        verdict = self.fit_for_archive(verdict)
        measurement = Measurement(
            run=self.run,
            source=source,
            ranking=self.ranking,
            verdict=verdict,
            is_reference=source == self._reference.id,
            unpaired=unpaired and verdict.verified,
        )
        earlier = self.history().measurements(self.ranking.name, source)
        postdated = tuple(
            each.id for each in earlier if each.time >= measurement.time
        )  # by a clock that is ahead
        self._store_problem()
        self.archive.append(replace(measurement, replaces=postdated))
        if verdict.verified or len(self.history().measurements(self.ranking.name, source)) > 1:
            self.archive.mark_best(self.ranking.name)


def _attempt_to_follow(history: History, parent: str, proposal: Proposal) -> Attempt:
    """Of a parent's attempts, the latest under the same idea, or else the one that first reached it."""
    attempts = history.attempts(history.resolve(parent) if not history.attempts(parent) else parent)
    return next((attempt for attempt in reversed(attempts) if attempt.idea == proposal.idea), attempts[0])
