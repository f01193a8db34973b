"""What a run has used, as its events show it."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from harness.events import Attempt, Comparison, DeviceUse, Event, Measurement, RunMark, Spend
from harness.history import History


@dataclass(frozen=True)
class Spending:
    seconds: float = 0.0  # while it ran, up to its last event
    candidates: int = 0  # new sources, seeds apart
    usd: float = 0.0  # a call in flight counts at its upper bound
    tokens: int = 0
    unpriced_tokens: int = 0  # those that `usd` leaves out, because their price is unknown
    device_seconds: float = 0.0


def spending(history: History, run: str) -> Spending:
    marks = [mark for mark in history.events(RunMark) if mark.run == run]
    attempts = [attempt for attempt in history.events(Attempt) if attempt.run == run]
    measurements = [event for event in history.events(Measurement) if event.run == run]
    comparisons = [event for event in history.events(Comparison) if event.run == run]
    booked = [spend for spend in history.events(Spend) if spend.run == run]
    replaced = {spend.replaces for spend in booked}
    calls = [spend for spend in booked if spend.id not in replaced]
    return Spending(
        seconds=_seconds_running(marks, [*marks, *attempts, *measurements, *booked]),
        candidates=len(new_sources(history, attempts)),
        usd=sum(call.usd or 0.0 for call in calls),
        tokens=sum(call.tokens for call in calls),
        unpriced_tokens=sum(call.tokens for call in calls if call.usd is None),
        device_seconds=sum(event.verdict.device_seconds for event in measurements)
        + sum(event.pairing.device_seconds for event in comparisons)
        + sum(use.seconds for use in history.events(DeviceUse) if use.run == run),
    )


def new_sources(history: History, attempts: Sequence[Attempt]) -> set[str]:
    """The sources that these attempts were the first to reach."""
    return {
        attempt.source
        for attempt in attempts
        if attempt.origin != "seed" and history.attempts(attempt.source)[0].id == attempt.id
    }


def latest_run(history: History, site: str = "") -> str:
    """The last search started in the archive `site`, or in any; empty if there is none."""
    runs = [mark.run for mark in history.events(RunMark) if not site or mark.site == site]
    return runs[-1] if runs else ""


def _seconds_running(marks: Sequence[RunMark], events: Sequence[Event]) -> float:
    """A killed run stores no end, so each stretch lasts until its last event."""
    starts = [mark.time for mark in marks if mark.action in ("start", "resume")]
    ends = list(starts)
    for event in events:
        if (stretch := bisect.bisect_right(starts, event.time) - 1) >= 0:
            ends[stretch] = max(ends[stretch], event.time)
    return sum(end - start for start, end in zip(starts, ends, strict=True))
