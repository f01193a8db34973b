"""Brings an archive to where a search can rely on it: seeded, finished, and measured on this machine."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from harness.core.events import Assignment, Measurement
from harness.core.records import Record
from harness.core.sources import ENTRY_FILE, Source, is_ignored
from harness.core.statuses import NO_VERDICT, PASSED, is_server_refusal
from harness.lab.lab import Lab
from harness.lab.measuring import Proposal
from harness.lab.rechecks import cases_due, failures_of_parts, recheck
from harness.lab.speedups import pair_with_baselines
from harness.results.shape_winners import fastest_by_shape, shape_winners, wins_a_shape

LEADERS_TO_REMEASURE = 3
CONTENDERS_AT_THE_START = 20  # the first of them may fail verification, and the others then have a chance
IDEAS_TO_REMEASURE = 10
MAX_INCONCLUSIVE = 5
RETRIES_IN_A_RUN = 2
RETRY_SECONDS = 60.0
CLEAR_SPEEDUP = 2.0

OnResult = Callable[[Record], None]


def read_seeds(paths: Sequence[Path]) -> list[Proposal]:
    return [
        Proposal(Source.read(path), "seed", idea=_idea_of(path), note=f"Seed from {path.resolve().name}.")
        for path in paths
    ]


def default_seeds(lab: Lab) -> list[Proposal]:
    """The problem's seeds that suit the device, and whatever else the workspace's seed_kernels/ holds.

    A run that is under way takes none of the former that it did not start with.
    """
    own, packaged = lab.workspace.search_path("seed_kernels")
    seeds = [
        Proposal(seed.read(own, packaged), "seed", idea=seed.idea, note=seed.note)
        for seed in lab.problem.seeds()
        if lab.ranking.device_type in seed.device_types
        and (not seed.architectures or lab.backend_info.environment.architecture in seed.architectures)
    ]
    extra = [
        path
        for path in sorted(own.glob("*"))
        if not is_ignored(path.name)
        and not (packaged / path.name).exists()
        and (path.suffix == ".py" or (path / ENTRY_FILE).exists())
    ]
    reference = Proposal(lab.problem.reference(), "seed", idea="reference", note="The problem's reference.")
    seeds = seeds or [reference]
    assignments = lab.history().events(Assignment)
    if lab.run and any((each.run, each.ranking) == (lab.run, lab.ranking) for each in assignments):
        seeds = [seed for seed in seeds if not lab.is_new(seed.source.id)]
    return seeds + read_seeds(extra)


def prepare(
    lab: Lab, seeds: Sequence[Proposal], report: OnResult, later: Callable[[str], None] | None = None
) -> None:
    """Once there is a leader, `later` takes the other contenders, so that a search need not wait for them."""

    def measure_seed(seed: Proposal) -> None:
        if lab.is_new(seed.source.id):
            lab.store(seed)
        if not lab.measured_here(seed.source.id):
            lab.say(f"Evaluating the seed {seed.idea}.")
            lab.measure(seed.source, verify=lab.stored_record(seed.source.id).verified)

    reference = [seed for seed in seeds if seed.source.id == lab.problem.reference().id]
    others: list[Callable[[], None]] = [
        partial(measure_seed, seed) for seed in seeds if seed not in reference
    ]
    lab.side_by_side([lab.ensure_baseline, *others])
    for seed in reference:  # the baseline is its measurement
        measure_seed(seed)
    refresh(lab, report)
    lab.side_by_side(
        [partial(_finish, lab, record, report) for record in lab.records() if _is_unjudged(lab, record)]
    )
    _seat_reference_if_close(lab)
    # Fastest first, so that no time goes into verifying a seed that the next one beats.
    leaders = _worth_measuring(lab, CONTENDERS_AT_THE_START) + _unconfirmed_shape_winners(lab)
    _contend(lab, [*leaders, *(seed.source.id for seed in seeds)], later)
    for seed in seeds:
        report(lab.stored_record(seed.source.id))
    if (leader := lab.leader()) and all(seed.source.id != leader.id for seed in seeds):
        report(leader)


def _is_unjudged(lab: Lab, record: Record) -> bool:
    unjudged = record.status in NO_VERDICT or (is_server_refusal(record) and not lab.rules)
    return unjudged and len(lab.history().measurements(lab.ranking.name, record.id)) < MAX_INCONCLUSIVE


def _finish(lab: Lab, record: Record, report: OnResult) -> None:
    lab.say(f"Finishing {record.id[:8]}, which has no verdict yet.")
    lab.measure(lab.archive.source(record.id))
    report(lab.stored_record(record.id))


class RetryQueue:
    """What a running search must come back to: work cut short, a vacant lead and new hard cases."""

    def __init__(self, lab: Lab, report: OnResult) -> None:
        self._lab = lab
        self._report = report
        self._seen = len(lab.history().arrivals(0))
        self._due: dict[str, float] = {}
        self._retries: Counter[str] = Counter()
        self._may_need_rechecks = False
        self._verified = {record.id for record in lab.records() if record.verified}

    def next(self, hurry: bool) -> Callable[[], None] | None:
        """The work that is due. Unless in a `hurry`, a busy machine is given a minute first."""
        lab, news = self._lab, self._lab.history().arrivals(self._seen)
        self._seen += len(news)
        fallen = set()
        for event in news:
            if isinstance(event, Measurement) and event.ranking == lab.ranking:
                self._may_need_rechecks |= event.verdict.verified or event.verdict.status == "wrong"
                if event.verdict.verified:
                    self._verified.add(event.source)
                elif event.verdict.status == "inconclusive":
                    if event.run == lab.run and self._retries[event.source] < RETRIES_IN_A_RUN:
                        self._due[event.source] = time.monotonic() + RETRY_SECONDS
                elif event.verdict.status not in PASSED:
                    fallen |= {event.source} & self._verified
        if fallen:
            self._verified -= fallen
            return self._fill_the_lead
        if self._may_need_rechecks:
            self._may_need_rechecks = False
            if cases_due(lab) or failures_of_parts(lab):
                return partial(recheck, lab, self._report)
        for source, due in self._due.items():
            if hurry or due <= time.monotonic():
                del self._due[source]
                self._retries[source] += 1
                return partial(self._retry, source)
        return None

    def _fill_the_lead(self) -> None:
        refresh(self._lab, self._report)
        _contend(self._lab, _worth_measuring(self._lab, LEADERS_TO_REMEASURE))

    def _retry(self, source: str) -> None:
        if self._lab.record(source):  # the baseline alone has none
            self._lab.say(f"Trying {source[:8]} again, since the machine gave no answer.")
            self._report(self._lab.judge(self._lab.archive.source(source)))


def _seat_reference_if_close(lab: Lab) -> None:
    """The first leader meets nobody, so a seed must not pass the reference on a timing that may be noise."""
    speedups = [record.speedup or 0.0 for record in lab.records()]
    if lab.leader() is None and max(speedups, default=0.0) < CLEAR_SPEEDUP:
        lab.contend(lab.problem.reference())


def refresh(lab: Lab, report: OnResult = lambda record: None, shapes: bool = True) -> None:
    """Measures the leaders that were last measured elsewhere, with another toolchain or older checks."""
    stale = [
        source for source in _worth_measuring(lab, LEADERS_TO_REMEASURE) if not lab.measured_here(source)
    ]
    _measure_again(lab, stale, report)
    recheck(lab, report, shapes)


def remeasure(lab: Lab, top: int, report: OnResult) -> list[Record]:
    """Measures the leaders and each idea's best, here and now."""
    sources = _worth_measuring(lab, top)
    if sources:
        lab.ensure_baseline()
        _measure_again(lab, sources, report)
        if leader := lab.leader():
            pair_with_baselines(lab, leader.id, again=True)
    return [record for record in lab.records() if record.id in sources]


def _measure_again(lab: Lab, sources: Sequence[str], report: OnResult) -> None:
    def measure(source: str) -> bool:
        lab.say(f"Measuring {source[:8]} here.")
        known = lab.record(source)
        verdict = lab.measure(lab.archive.source(source), verify=bool(known and known.verified))
        report(lab.stored_record(source))
        return verdict.status != "inconclusive"

    for source in sources:
        measure(source)
    tried: set[str] = set()
    while leader := lab.leader():
        if not lab.measured_here(leader.id, verified=True):
            if leader.id in tried or not measure(leader.id):
                break
            tried.add(leader.id)
        elif not lab.settle_lead():
            break
    _contend(lab, sources)


def _contend(lab: Lab, sources: Sequence[str], later: Callable[[str], None] | None = None) -> None:
    for record in lab.records():
        if record.id in sources and lab.measured_here(record.id):
            if not (later and lab.leader()):
                lab.contend(lab.archive.source(record.id))
            elif lab.is_contender(record):
                later(record.id)


def _worth_measuring(lab: Lab, top: int) -> list[str]:
    """In each ranking of this problem: the first few, the winner of each shape, and each idea's best."""
    history, chosen = lab.history(), []
    for ranking in history.rankings():
        # A GPU kernel has nothing to show on a CPU.
        if ranking.problem != lab.ranking.problem or ranking.device_type != lab.ranking.device_type:
            continue
        passed = [record for record in history.records(ranking.name) if record.status == "ok"]
        best_of_idea: dict[str, Record] = {}
        for record in passed:
            best_of_idea.setdefault(record.idea, record)
        chosen += passed[:top] + list(shape_winners(passed).values())
        chosen += list(best_of_idea.values())[:IDEAS_TO_REMEASURE]
    # Another machine's slow time, or its failed build, must not cost this one its leaders.
    return list(dict.fromkeys([*(record.id for record in chosen), *lab.displaced()[:top]]))


def _unconfirmed_shape_winners(lab: Lab) -> list[str]:
    """As a run leaves them if it ends between their evaluation and their verification."""
    records = [record for record in lab.records() if record.status == "ok"]
    fastest = fastest_by_shape(records).values()
    return [record.id for record in fastest if not record.verified and wins_a_shape(record, records)]


def _idea_of(path: Path) -> str:
    path = path.resolve()
    return (path.parent if path.name == ENTRY_FILE else path).stem.replace("_", "-")
