"""Two candidates timed in turns, by one fresh pair of workers after another, until the answer is clear."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from harness import significance
from harness.evaluate.court import Court
from harness.evaluate.faults import CandidateFault
from harness.evaluate.timing import LONG_PASS_SECONDS, Stopwatch
from harness.evaluate.trial import Trial
from harness.evaluate.worker_handle import Launch
from harness.problems.protocol import Case
from harness.records import Pairing, Verdict

MAX_TURNS = 8


def compare(court: Court, challenger: Launch, incumbent: Launch, cases: Sequence[Case]) -> Pairing:
    pairing = Pairing(tuple(case.name for case in cases))
    try:
        while not significance.is_settled(pairing):
            step = -1 if len(pairing.challenger_us) % 2 else 1  # who starts first alternates too
            first, second = (challenger, incumbent)[::step]
            with court.trial(first) as one, court.trial(second) as other:
                for trial in (one, other):
                    trial.session.load()
                    trial.session.worker.fork.pause()
                ours, theirs = _row(court, (one, other), cases)[::step]
            pairing = replace(
                pairing,
                challenger_us=(*pairing.challenger_us, ours),
                incumbent_us=(*pairing.incumbent_us, theirs),
            )
    except CandidateFault as fault:
        stage = "build" if fault.status == "build_error" else "timing"
        return replace(
            pairing, failure=Verdict(fault.status, fault.message, stage), failed_source=fault.source
        )
    return pairing


def _row(court: Court, trials: Sequence[Trial], cases: Sequence[Case]) -> list[tuple[float, ...]]:
    court.card.require_quiet()
    columns = []
    for case in cases:
        watches = warm_up(court, trials, case)
        column = []
        for watch, us in zip(watches, time_in_turns(watches), strict=True):
            with _awake(watch):
                column.append(watch.earned_us(us))
        columns.append(column)
    court.card.require_quiet()
    return list(zip(*columns, strict=True))


def warm_up(court: Court, trials: Sequence[Trial], case: Case) -> list[Stopwatch]:
    """Takes paused trials, and leaves them so."""
    watches = [court.stopwatch(trial, case) for trial in trials]
    for watch in watches:
        with _awake(watch):
            watch.first_call()
    calls = [watch.calls for watch in watches]
    for watch in watches:
        if max(calls) <= 4 * min(calls):  # like kernels get like passes
            watch.calls = min(calls)
        if watch.calls > 1:
            with _awake(watch):
                watch.warm_up()
    return watches


def time_in_turns(watches: Sequence[Stopwatch], turns: int = MAX_TURNS) -> list[float]:
    for turn in range(turns):
        spent = [sum(reading.claim for reading in watch.readings) for watch in watches]
        if turn >= 2 and min(spent) > watches[0].method.least_seconds / 2:
            break
        for watch, seconds in list(zip(watches, spent, strict=True))[:: -1 if turn % 2 else 1]:
            if seconds <= LONG_PASS_SECONDS:
                with _awake(watch):
                    watch.take()
    times = []
    for watch in watches:
        with _awake(watch):
            times.append(statistics.median(watch.audited_us()))
    return times


@contextmanager
def _awake(watch: Stopwatch) -> Iterator[None]:
    """Outside its turn a worker is stopped, so that it cannot slow its rival."""
    watch.trial.session.worker.fork.resume()
    yield
    watch.trial.session.worker.fork.pause()
