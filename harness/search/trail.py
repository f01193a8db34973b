"""One idea's work, turn by turn, and what it shows about the idea."""

import bisect
import math
from dataclasses import dataclass, field, replace

from harness.events import Assignment, Attempt
from harness.history import History
from harness.records import CaseTime, Record

# Gains are differences of log times. The figures were chosen on the tuning split of benchmarks/sampler.
ALLOWANCE = 3  # turns in which a new idea is compared only with itself
EXTENSION = 2  # turns that it has left at least, after a large gain on a case
LARGE_GAIN = 0.15
FIRST_PACE = 0.015  # the gain per turn that is expected of an idea before any is seen
MEMORY = 0.92  # the share of the evidence on its pace that survives one turn
EMPTY_TURN = 0.25  # what an assignment without an attempt costs: more likely an outage than the idea's fault

AUTOMATIC = ("tuner", "composer", "advisor")
FAILED = ("wrong", "build_error", "crash", "timeout", "rejected")


@dataclass
class Step:
    """An assignment with its attempts on one idea, or one attempt that had no assignment."""

    id: str
    time: float
    attempts: list[Attempt] = field(default_factory=list)


@dataclass(frozen=True)
class Progress:
    """An idea after some of its steps. A turn is a step by a model or a person."""

    best: Record | None = None
    failure: Record | None = None  # the latest
    attempts: int = 0
    first_note: str = ""
    turns: float = 0.0
    measured: int = 0  # turns that gave a score, which alone are evidence on the hypothesis
    allowance: float = ALLOWANCE
    dry: int = 0  # turns since the last gain
    gained_at: float = 0.0
    simplified: int = 0  # the turn at which it last was
    first_us: float = 0.0  # the score that it started from
    weight: float = 0.0  # how many turns the pace rests on
    pace: tuple[float, ...] = ()  # per case, the recent gain per turn


class Trail:
    """Keeps the progress after every step, so that news costs only the steps that follow it."""

    def __init__(self, history: History, ranking: str) -> None:
        self._history, self._ranking = history, ranking
        self._by_id: dict[str, Step] = {}
        self._steps: list[Step] = []
        self._after: list[Progress] = []

    def add(self, step_id: str, event: Attempt | Assignment) -> None:
        step = self._by_id.setdefault(step_id, Step(step_id, math.inf))
        if event.time < step.time:
            if step.time < math.inf:
                del self._steps[self._forget_from(step)]
            step.time = event.time
            bisect.insort(self._steps, step, key=_order)
        if isinstance(event, Attempt):
            bisect.insort(step.attempts, event, key=_order)
        self._forget_from(step)

    def reconsider(self, step_id: str) -> None:
        self._forget_from(self._by_id[step_id])

    def progress(self, before: float = math.inf) -> Progress:
        for step in self._steps[len(self._after) :]:
            self._after.append(self._advance(self._after[-1] if self._after else Progress(), step))
        count = bisect.bisect_left(self._steps, before, key=lambda step: step.time)
        return self._after[count - 1] if count else Progress()

    def _forget_from(self, step: Step) -> int:
        position = bisect.bisect_left(self._steps, _order(step), key=_order)
        del self._after[position:]
        return position

    def _advance(self, past: Progress, step: Step) -> Progress:
        assignment = self._history.event(Assignment, step.id)
        move = assignment.move if assignment else ""
        records = [r for each in step.attempts if (r := self._history.record(self._ranking, each.source))]
        found = min(filter(_has_usable_score, records), key=lambda r: r.score_us or 0.0, default=None)
        # Writing a known idea afresh says nothing on how its best kernel is coming along.
        afresh = bool(past.best and assignment and step.attempts and assignment.idea != step.attempts[0].idea)
        is_turn = not afresh and any(each.origin in ("model", "submitted") for each in step.attempts)
        cost = 1.0 if is_turn else 0.0 if step.attempts else EMPTY_TURN
        now = replace(
            past,
            attempts=past.attempts + len(step.attempts),
            first_note=past.first_note or next((each.note for each in step.attempts if each.note), ""),
            failure=next((r for r in reversed(records) if r.status in FAILED), past.failure),
            turns=past.turns + cost,
            measured=past.measured + (is_turn and found is not None),
            allowance=max(past.allowance - cost, 0.0),
            dry=past.dry + is_turn,
            simplified=int(past.turns + cost) if move == "simplify" else past.simplified,
        )
        if past.best is None:
            return now if found is None else _begin(now, found, step.time)

        gains = [0.0] * len(past.best.cases)
        if found is not None and len(found.cases) == len(gains):
            pairs = zip(past.best.cases, found.cases, strict=True)
            change = [math.log(old.us / new.us) for old, new in pairs]
            if sum(change) > 0:
                gains = change
                now = replace(now, best=found)
                if _is_real(gains, past.best, found):
                    left = max(now.allowance, EXTENSION) if max(gains) >= LARGE_GAIN else now.allowance
                    now = replace(now, dry=0, gained_at=step.time, allowance=left)
            elif move == "simplify" and sum(change) > -0.01 * len(change):
                now = replace(now, best=found)  # as fast and simpler is the better parent
        if not is_turn or move in ("combine", "simplify"):  # their gains would not come again
            return now
        # A failure is no evidence on the hypothesis, but an idea that keeps failing gains less per turn.
        share = 1.0 if found else 0.5
        weight = now.weight * MEMORY**share + share
        pace = (old + (gain - old) * share / weight for old, gain in zip(now.pace, gains, strict=True))
        return replace(now, weight=weight, pace=tuple(pace))


def _order(item: Step | Attempt) -> tuple[float, str]:
    return item.time, item.id


def _has_usable_score(record: Record) -> bool:
    """An imported archive may hold times whose ratios overflow."""
    return bool(record.score_us) and all(1e-9 < case.us < 1e18 for case in record.cases)


def _begin(progress: Progress, first: Record, time: float) -> Progress:
    """A candidate that works only on the last turn of the allowance still gets to move."""
    return replace(
        progress,
        best=first,
        first_us=first.score_us or 0.0,
        weight=1.0,
        dry=0,
        gained_at=time,
        allowance=max(progress.allowance, EXTENSION),
        pace=(FIRST_PACE,) * len(first.cases),
    )


def noise(first: CaseTime, second: CaseTime) -> float:
    """The standard error of the log of their ratio."""
    return math.hypot(first.stderr_us / first.us, second.stderr_us / second.us)


def _is_real(gains: list[float], old: Record, new: Record) -> bool:
    """Clear of the noise, overall or on one case: 5% on one shape of twelve is only 0.4% of the score."""
    errors = [noise(*pair) for pair in zip(old.cases, new.cases, strict=True)]
    return sum(gains) > max(0.01 * len(gains), 2 * math.hypot(*errors)) or any(
        gain > max(0.04, 3 * error) for gain, error in zip(gains, errors, strict=True)
    )
