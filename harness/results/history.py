"""Views over a set of events. The same events give the same views, in whatever order they came."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from harness.core.events import Attempt, BaselinePairing, Comparison, Event, Measurement
from harness.core.garbage import collection_paused
from harness.core.records import Ranking, Record
from harness.errors import UsageError
from harness.results.leaderboard import Leaderboard, event_order, insert_in_order
from harness.results.scoring import score_us

E = TypeVar("E", bound=Event)

_RECORD_KINDS = (Attempt, Measurement, Comparison, BaselinePairing)


class History:
    """Grows by `add`. Readers in other threads need no lock: what they are handed is never changed."""

    def __init__(self, events: Iterable[Event] = (), site: str = "", rules: str = "") -> None:
        """With the `rules` of a contest's server, a kernel that it refuses counts as rejected."""
        self.site = site  # of the archive that is being read
        self._lock = threading.RLock()
        self._by_id: dict[str, Event] = {}
        self._by_kind: dict[type[Event], list[Event]] = defaultdict(list)
        self._arrivals: list[Event] = []
        self._unordered_from: int | None = None
        self._snapshots: dict[type[Event], tuple[Any, ...]] = {}
        self._loaders: dict[type[Event], list[Callable[[], Iterable[Event]]]] = defaultdict(list)
        self._attempts: dict[str, list[Attempt]] = defaultdict(list)
        self._orphans: dict[str, list[str]] = defaultdict(list)  # sources, by a parent that is yet to come
        self._rankings: dict[str, Ranking] = {}
        self._boards: dict[str, Leaderboard] = defaultdict(partial(Leaderboard, site, rules))
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        with self._lock:
            for event in events:
                if event.id not in self._by_id:
                    self._by_id[event.id] = event
                    self._arrivals.append(event)
                    insert_in_order(self._by_kind[type(event)], event)
                    self._snapshots.pop(type(event), None)
                    if isinstance(event, _RECORD_KINDS):
                        self._file(event)

    def follow(self, other: "History") -> None:
        """Catches up with another view of the same events."""
        with self._lock:
            self.add(other.arrivals(len(self._arrivals)))

    def add_later(self, kind: type[Event], load: Callable[[], Iterable[Event]]) -> None:
        """Like `add`, for events of one kind that are not loaded until a view needs them."""
        with self._lock:
            if self._unordered_from is None:
                self._unordered_from = len(self._arrivals)
            if kind in _RECORD_KINDS:
                self.add(load())
            else:
                self._loaders[kind].append(load)

    def arrivals(self, start: int) -> Sequence[Event]:
        """The events after the first `start`, in the order of their arrival. For caches that catch up."""
        with self._lock:
            self._load(Event)
            if (first := self._unordered_from) is not None:  # they were loaded kind by kind
                self._arrivals[first:] = sorted(self._arrivals[first:], key=event_order)
                self._unordered_from = None
            return self._arrivals[start:]

    def _load(self, kind: type[Event]) -> None:
        for waiting in [waiting for waiting in self._loaders if issubclass(waiting, kind)]:
            with collection_paused():
                for load in self._loaders[waiting]:
                    self.add(load())
            del self._loaders[waiting]

    def _file(self, event: Attempt | Measurement | Comparison | BaselinePairing) -> None:
        name = event.ranking.name
        board = self._boards[name]
        if isinstance(event, Comparison):
            insert_in_order(board.comparisons, event)
            board.leader_is_stale = True
            return
        if isinstance(event, BaselinePairing):
            board.add_baseline_pairing(event)
            return
        known = self._rankings.setdefault(name, event.ranking)
        if known != event.ranking and repr(event.ranking) < repr(known):  # the name omits the device type
            self._rankings[name] = event.ranking
            board.stale |= board.members
        board.members.add(event.source)
        board.stale.add(event.source)
        if isinstance(event, Measurement):
            board.add_measurement(event)
            return
        insert_in_order(self._attempts[event.source], event)
        for parent in event.parents:
            if parent not in self._by_id:
                self._orphans[parent].append(event.source)
        for source in (event.source, *self._orphans.pop(event.id, ())):
            for other in self._boards.values():
                if source in other.members:
                    other.stale.add(source)

    def __len__(self) -> int:
        with self._lock:
            self._load(Event)
            return len(self._by_id)

    def events(self, kind: type[E]) -> Sequence[E]:
        """Oldest first."""
        with self._lock:
            self._load(kind)
            if kind not in self._snapshots:
                self._snapshots[kind] = tuple(self._by_kind.get(kind, ()))
            return self._snapshots[kind]

    def event(self, kind: type[E], event_id: str) -> E | None:
        with self._lock:
            if event_id not in self._by_id:
                self._load(kind)
            event = self._by_id.get(event_id)
        return event if isinstance(event, kind) else None

    def attempts(self, source: str) -> Sequence[Attempt]:
        with self._lock:
            return tuple(self._attempts.get(source, ()))

    def measurements(self, ranking: str, source: str) -> Sequence[Measurement]:
        with self._lock:
            board = self._boards.get(ranking)
            return tuple(board.measurements.get(source, ())) if board else ()

    def rankings(self) -> list[Ranking]:
        with self._lock:
            return [self._rankings[name] for name in sorted(self._rankings)]

    def sources(self) -> list[str]:
        """Every candidate's id, in all rankings."""
        with self._lock:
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
                f"{prefix!r} starts {len(matches)} ids, such as {', '.join(matches[:4])}. Give more digits.",
            )
        return matches[0]

    def is_imported(self, result: Record | Measurement) -> bool:
        """Whether it was measured in another workspace."""
        pending = isinstance(result, Record) and result.status == "pending"
        return bool(self.site) and result.site != self.site and not pending

    def baseline(self, ranking: str) -> Measurement | None:
        """The latest full measurement of the problem's reference."""
        with self._lock:
            board = self._boards.get(ranking)
            return board.baseline if board else None

    def record(self, ranking: str, source: str) -> Record | None:
        with self._lock:
            return self._current(ranking).records.get(source)

    def records(self, ranking: str) -> list[Record]:
        """The leader, then the rest by score, with failures last."""
        with self._lock:
            return self._current(ranking).ranked(self.leader(ranking))

    def leader(self, ranking: str) -> Record | None:
        """`Leaderboard.settle` has the rule."""
        with self._lock:
            return self._settled(ranking).leader

    def unpaired(self, ranking: str) -> set[str]:
        """Sources that were verified for a shape, and have yet to meet a leader."""
        with self._lock:
            return self._current(ranking).unpaired()

    def beaten(self, ranking: str) -> frozenset[str]:
        """The sources that cannot lead, however fast they look, because a loss of theirs still stands."""
        with self._lock:
            return self._settled(ranking).beaten

    def checks_version(self, ranking: str) -> int:
        """The version of the checks that a record must have passed to count as verified."""
        with self._lock:
            return self._current(ranking).checks_version

    def _settled(self, ranking: str) -> Leaderboard:
        board = self._current(ranking)
        if board.leader_is_stale:
            board.settle()
        return board

    def _current(self, ranking: str) -> Leaderboard:
        board = self._boards.get(ranking) or Leaderboard()
        if board.stale:
            reference_us = score_us(board.baseline.verdict) if board.baseline else None
            with collection_paused():
                sources = (source for source in board.stale if source in self._attempts)
                board.update([self._build_record(ranking, source, reference_us) for source in sources])
            board.stale = set()
        return board

    def _build_record(self, ranking: str, source: str, reference_us: float | None) -> Record:
        first = self._attempts[source][0]
        parents = tuple(
            each.source for each in map(self._by_id.get, first.parents) if isinstance(each, Attempt)
        )
        return self._boards[ranking].record(first, parents, self._rankings[ranking], reference_us)
