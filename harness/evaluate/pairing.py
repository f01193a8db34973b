"""Two candidates timed in turns, by one fresh pair of workers after another, until the answer is clear."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from harness import significance
from harness.evaluate.court import Court
from harness.evaluate.faults import CandidateFault
from harness.evaluate.timing import LONG_PASS_SECONDS, METHODS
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
                ours, theirs = time_in_turns(court, (one, other), cases)[::step]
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


def time_in_turns(court: Court, trials: Sequence[Trial], cases: Sequence[Case]) -> list[tuple[float, ...]]:
    """A row of times for each of these paused trials."""
    court.card.require_quiet()
    columns = [_time_case(court, trials, case) for case in cases]
    court.card.require_quiet()
    return list(zip(*columns, strict=True))


def _time_case(court: Court, trials: Sequence[Trial], case: Case) -> list[float]:
    pairs = [(trial, court.stopwatch(trial, case)) for trial in trials]
    for trial, watch in pairs:
        with _awake(trial):
            watch.first_call()
    calls = [watch.calls for _, watch in pairs]
    for trial, watch in pairs:
        if max(calls) <= 4 * min(calls):  # like kernels get like passes
            watch.calls = min(calls)
        with _awake(trial):
            watch.warm_up()
    enough = METHODS[court.card.type].least_seconds / 2
    for turn in range(MAX_TURNS):
        spent = [sum(reading.claim for reading in watch.readings) for _, watch in pairs]
        if min(spent) > LONG_PASS_SECONDS or (turn >= 2 and min(spent) > enough):
            break
        for (trial, watch), seconds in list(zip(pairs, spent, strict=True))[:: -1 if turn % 2 else 1]:
            if seconds <= LONG_PASS_SECONDS:
                with _awake(trial):
                    watch.take()
    times = []
    for trial, watch in pairs:
        with _awake(trial):
            times.append(statistics.median(watch.audited_us()))
    return times


@contextmanager
def _awake(trial: Trial) -> Iterator[None]:
    """Outside its turn a worker is stopped, so that it cannot slow its rival."""
    trial.session.worker.fork.resume()
    yield
    trial.session.worker.fork.pause()
