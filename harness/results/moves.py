"""What each kind of move has cost in a ranking, and what it has gained."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from harness.core.events import Assignment, AssignmentEnd, Attempt, Comparison, Measurement, Move, Spend
from harness.results.history import History

_OWN_KINDS = ("tuner", "composer", "advisor")  # proposers whose assignments do not count as their move
KINDS = (*get_args(Move), *_OWN_KINDS, "seed", "submitted")


@dataclass
class MoveTotals:
    """One of `KINDS`. Work without an assignment counts under its origin."""

    kind: str
    assignments: int = 0
    candidates: int = 0  # that it was the first to reach
    usd: float = 0.0
    estimated_usd: float = 0.0  # the part of `usd` that no server has reported
    unpriced_tokens: int = 0  # those that `usd` leaves out
    device_seconds: float = 0.0  # of its candidates' measurements and challenges
    leads: int = 0
    factor: float = 1.0  # how much faster those changes of the lead were together, by their pairings


def move_totals(history: History, ranking: str) -> list[MoveTotals]:
    """Over all the searches in `ranking`, for the kinds that occur, in the order of `KINDS`."""
    totals: dict[str, MoveTotals] = {}

    def of_kind(kind: str) -> MoveTotals:
        return totals.setdefault(kind, MoveTotals(kind))

    by_assignment: dict[str, MoveTotals] = {}
    unanswered = _unanswered(history)
    for assignment in history.events(Assignment):
        if assignment.ranking.name == ranking:
            by_assignment[assignment.id] = of_kind(kind_of(assignment))
            by_assignment[assignment.id].assignments += assignment.id not in unanswered

    by_source: dict[str, MoveTotals] = {}
    for attempt in history.events(Attempt):
        if attempt.ranking.name == ranking and attempt.source not in by_source:
            by_source[attempt.source] = by_assignment.get(attempt.assignment) or of_kind(attempt.origin)
            by_source[attempt.source].candidates += 1

    replaced = {call.replaces for call in history.events(Spend)}
    for call in history.events(Spend):
        if call.id not in replaced and (row := by_assignment.get(call.assignment)):
            row.usd += call.usd or 0.0
            row.estimated_usd += (call.usd or 0.0) if call.in_flight or call.estimated else 0.0
            row.unpriced_tokens += call.tokens if call.usd is None else 0

    for measurement in history.events(Measurement):
        if measurement.ranking.name == ranking and (row := by_source.get(measurement.source)):
            row.device_seconds += measurement.verdict.device_seconds
    for met in history.events(Comparison):
        if met.ranking.name == ranking and (row := by_source.get(met.challenger)):
            row.device_seconds += met.pairing.device_seconds

    for change in lead_changes(history, ranking):
        if row := by_source.get(change.challenger):
            row.leads += 1
            row.factor /= change.ratio
    return [totals[kind] for kind in dict.fromkeys([*KINDS, *totals]) if kind in totals]


def _unanswered(history: History) -> set[str]:
    """Assignments that called a model and show no sign of a reply, as when a stop came first."""
    calls = history.events(Spend)
    return (
        {call.assignment for call in calls}
        - {call.assignment for call in calls if not (call.in_flight or call.estimated)}
        - {attempt.assignment for attempt in history.events(Attempt)}
        - {end.assignment for end in history.events(AssignmentEnd) if end.note}
    )


def kind_of(assignment: Assignment) -> str:
    return assignment.proposer if assignment.proposer in _OWN_KINDS else assignment.move


def lead_changes(history: History, ranking: str) -> Iterator[Comparison]:
    """The pairings that moved the lead, oldest first. A winner that later proved wrong has none.

    A promotion pairs the leader with an older kernel, and that gain must not count twice.
    """
    holder, beaten = "", set[str]()
    for met in history.events(Comparison):
        is_win = met.ranking.name == ranking and met.gain and met.ratio > 0
        is_news = met.challenger != holder and met.incumbent not in beaten
        if is_win and is_news and _held_up(history, ranking, met.challenger):
            holder, beaten = met.challenger, (beaten | {met.incumbent}) - {met.challenger}
            yield met


def _held_up(history: History, ranking: str, source: str) -> bool:
    """Verified by the checks of its day, so that newer checks do not erase what a move once gained."""
    record = history.record(ranking, source)
    was_verified = any(each.verdict.verified for each in history.measurements(ranking, source))
    return record is not None and record.status == "ok" and was_verified
