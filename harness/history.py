"""Views over a set of events. The same events give the same views, in whatever order they came."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from harness.errors import UsageError
from harness.events import Attempt, Comparison, Event, Measurement
from harness.records import Ranking, Record, Verdict
from harness.scoring import score_us

E = TypeVar("E", bound=Event)

# One wrong output or one broken rule outweighs any number of passes.
_FINAL = ("wrong", "rejected")
_PLACE = {"ok": 0, "partial": 1, "pending": 2, "inconclusive": 3}


def _order(event: Event) -> tuple[float, str]:
    return event.time, event.id


class History:
    """Grows by `add`. Readers in other threads need no lock: what they are handed is never changed."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._by_id: dict[str, Event] = {}
        self._by_kind: dict[type[Event], list[Event]] = defaultdict(list)
        self._attempts: dict[str, list[Attempt]] = defaultdict(list)
        self._measurements: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        self._baselines: dict[str, list[Measurement]] = defaultdict(list)
        self._rankings: dict[str, Ranking] = {}
        self._checks_version: dict[str, int] = defaultdict(int)
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)
        self._arrivals: list[Event] = []
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        changed: set[tuple[str, str]] = set()
        arrived = []
        for event in events:
            if event.id in self._by_id:
                continue
            arrived.append(event)
            self._by_id[event.id] = event
            bisect.insort(self._by_kind[type(event)], event, key=_order)
            if isinstance(event, Attempt | Measurement):
                self._rankings.setdefault(event.ranking.name, event.ranking)
                changed.update(self._index(event))
        for ranking, source in changed:
            if (record := self._build_record(ranking, source)) is not None:
                self._records[ranking][source] = record
        self._arrivals += arrived  # last, so that whoever sees an event also sees its record

    def arrivals(self, start: int) -> Sequence[Event]:
        """The events after the first `start`, in the order of their arrival. For caches that catch up."""
        return self._arrivals[start:]

    def _index(self, event: Attempt | Measurement) -> list[tuple[str, str]]:
        """Files the event, and returns the records that it changes as (ranking, source)."""
        if isinstance(event, Attempt):
            bisect.insort(self._attempts[event.source], event, key=_order)
            return [(ranking, event.source) for ranking in self._rankings]
        ranking = event.ranking.name
        bisect.insort(self._measurements[ranking, event.source], event, key=_order)
        changes_all = event.verdict.checks_version > self._checks_version[ranking]
        if changes_all:
            self._checks_version[ranking] = event.verdict.checks_version
        if event.is_reference and event.verdict.status == "ok":
            bisect.insort(self._baselines[ranking], event, key=_order)
            changes_all = True
        return [
            (ranking, source) for source in [event.source, *(self._records[ranking] if changes_all else ())]
        ]

    def __len__(self) -> int:
        return len(self._by_id)

    def events(self, kind: type[E]) -> Sequence[E]:
        """Oldest first."""
        return tuple(self._by_kind.get(kind, ()))  # type: ignore[arg-type]

    def event(self, kind: type[E], event_id: str) -> E | None:
        event = self._by_id.get(event_id)
        return event if isinstance(event, kind) else None

    def attempts(self, source: str) -> Sequence[Attempt]:
        return tuple(self._attempts.get(source, ()))

    def measurements(self, ranking: str, source: str) -> Sequence[Measurement]:
        return tuple(self._measurements.get((ranking, source), ()))

    def rankings(self) -> list[Ranking]:
        return [self._rankings[name] for name in sorted(self._rankings)]

    def sources(self) -> list[str]:
        """Every candidate's id, in all rankings."""
        return sorted(self._attempts)

    def resolve(self, prefix: str) -> str:
        """The one candidate whose id starts so."""
        matches = [source for source in self.sources() if prefix and source.startswith(prefix.lower())]
        if not matches:
            raise UsageError(
                "unknown_id",
                f"No candidate's id starts with {prefix!r}. `harness leaderboard --all` lists them.",
            )
        if len(matches) > 1:
            raise UsageError(
                "ambiguous_id",
                f"{prefix!r} starts {len(matches)} ids, among them {', '.join(matches[:4])}. Give more digits.",
            )
        return matches[0]

    def baseline(self, ranking: str) -> Measurement | None:
        """The latest full measurement of the problem's reference."""
        baselines = self._baselines.get(ranking)
        return baselines[-1] if baselines else None

    def record(self, ranking: str, source: str) -> Record | None:
        return self._records.get(ranking, {}).get(source)

    def records(self, ranking: str) -> list[Record]:
        """The leader, then the rest by score, with failures last."""
        leader = self.leader(ranking)
        return sorted(
            self._records.get(ranking, {}).copy().values(),
            key=lambda record: (
                record is not leader,
                _PLACE.get(record.status, len(_PLACE)),
                record.score_us or 0.0,
                record.time,
                record.id,
            ),
        )

    def leader(self, ranking: str) -> Record | None:
        """The fastest verified candidate that did not lose its latest paired comparison.

        A lucky timing therefore takes no lead. A comparison with a candidate that has since turned out
        wrong no longer counts.
        """
        verified = {
            record.id: record for record in self._records.get(ranking, {}).copy().values() if record.verified
        }
        lost: dict[str, bool] = {}
        for comparison in self.events(Comparison):
            pair = (comparison.challenger, comparison.incumbent)
            if comparison.ranking.name == ranking and all(source in verified for source in pair):
                lost[comparison.challenger] = not comparison.gain
                if comparison.gain:
                    lost[comparison.incumbent] = True
        standing = (record for record in verified.values() if not lost.get(record.id))
        return min(standing, key=lambda record: (record.score_us or 0.0, record.id), default=None)

    def _build_record(self, ranking: str, source: str) -> Record | None:
        attempts = self._attempts.get(source, [])
        verdicts = [measurement.verdict for measurement in self._measurements.get((ranking, source), ())]
        if not attempts or not (verdicts or any(attempt.ranking.name == ranking for attempt in attempts)):
            return None
        version = self._checks_version[ranking]
        verified = any(verdict.verified and verdict.checks_version == version for verdict in verdicts)
        first = attempts[0]
        parents = (parent.source for id in first.parents if (parent := self.event(Attempt, id)))
        return make_record(
            first,
            tuple(parents),
            self._rankings[ranking],
            _standing(verdicts),
            verified,
            self.baseline(ranking),
        )


def _standing(verdicts: list[Verdict]) -> Verdict:
    """The verdict that speaks for a source: never the luckiest, and never a fault of the machine."""
    for verdict in verdicts:
        if verdict.status in _FINAL:
            return verdict
    conclusive = [verdict for verdict in verdicts if verdict.status != "inconclusive"]
    complete = [verdict for verdict in conclusive if verdict.status != "partial"]
    return (complete or conclusive or verdicts or [Verdict("pending")])[-1]


def make_record(
    attempt: Attempt,
    parents: tuple[str, ...],
    ranking: Ranking,
    verdict: Verdict,
    verified: bool,
    baseline: Measurement | None,
) -> Record:
    score = score_us(verdict)
    reference = score_us(baseline.verdict) if baseline else None
    return Record(
        id=attempt.source,
        parents=parents,
        idea=attempt.idea,
        origin=attempt.origin,
        note=attempt.note,
        problem=ranking.problem,
        device=ranking.device,
        ranking=ranking.name,
        status=verdict.status,
        verified=verified and score is not None,
        message=verdict.message,
        score_us=score,
        speedup=reference / score if reference and score else None,
        cases=verdict.cases,
        stage=verdict.stage,
        limit_shares=verdict.limit_shares,
        confinement=verdict.environment.confinement,
        time=attempt.time,
    )
