"""Two candidates timed in turns, by one fresh pair of workers after another, until the answer is clear."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from harness.core.records import Pairing, Verdict
from harness.evaluate.faults import CandidateFault, MachineFault, is_out_of_memory
from harness.evaluate.judge.checked_calls import CheckedCalls
from harness.evaluate.judge.context import JudgeContext
from harness.evaluate.judge.timing import CLEARLY_SLOWER, Stopwatch
from harness.evaluate.processes.worker_handle import WorkerSpec
from harness.problems.protocol import Case
from harness.results import significance

MAX_TURNS = 8


def compare(
    context: JudgeContext,
    challenger: WorkerSpec,
    incumbent: WorkerSpec,
    names: tuple[str, ...],
    most_rows: int,
) -> Pairing:
    cases = context.timed(names)
    pairing = Pairing(tuple(case.name for case in cases))
    try:
        while not significance.is_settled(pairing, most_rows):
            step = -1 if len(pairing.challenger_us) % 2 else 1  # who starts first alternates too
            first, second = (challenger, incumbent)[::step]
            with context.start(first) as one, context.start(second) as other:
                for checked in (one, other):
                    checked.session.load()
                    checked.session.fork.pause()
                ours, theirs = _row(context, (one, other), cases)[::step]
                if not pairing.tf32:  # in the first row, where the incumbent comes second
                    other.session.fork.resume()
                    pairing = replace(pairing, tf32=other.session.tf32())
            pairing = replace(
                pairing,
                challenger_us=(*pairing.challenger_us, ours),
                incumbent_us=(*pairing.incumbent_us, theirs),
            )
    except CandidateFault as fault:
        if is_out_of_memory(fault.status, fault.message):  # its rival may be what holds the memory
            raise MachineFault(
                f"The GPU has too little free memory for the two kernels side by side. {fault.message}"
            ) from None
        stage = "build" if fault.status == "build_error" else "timing"
        return replace(
            pairing, failure=Verdict(fault.status, fault.message, stage), failed_source=fault.source
        )
    return pairing


def _row(
    context: JudgeContext, runs: Sequence[CheckedCalls], cases: Sequence[Case]
) -> list[tuple[float, ...]]:
    context.device.require_quiet()
    columns = []
    for case in cases:
        watches = warm_up(context, runs, case)
        column = []
        for watch, us in zip(watches, time_in_turns(watches), strict=True):
            with _awake(watch):
                column.append(watch.earned_us(us))
        columns.append(column)
    context.device.require_quiet()
    return list(zip(*columns, strict=True))


def warm_up(context: JudgeContext, runs: Sequence[CheckedCalls], case: Case) -> list[Stopwatch]:
    """Takes paused workers, and leaves them so."""
    watches = [context.stopwatch(checked, case) for checked in runs]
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
        if (
            turn >= 2
            and min(spent) > watches[0].method.least_seconds / 2
            and not any(map(_is_split, watches))
        ):
            break
        for watch, seconds in list(zip(watches, spent, strict=True))[:: -1 if turn % 2 else 1]:
            if seconds <= watch.method.turn_seconds:
                with _awake(watch):
                    watch.take()
    times = []
    for watch in watches:
        with _awake(watch):
            times.append(statistics.median(watch.audited_us()))
    return times


def _is_split(watch: Stopwatch) -> bool:
    """Two passes far apart need a third. An early call may pay for memory that later ones use again."""
    claims = [reading.claim for reading in watch.readings]
    return len(claims) == 2 and max(claims) > CLEARLY_SLOWER * min(claims)


@contextmanager
def _awake(watch: Stopwatch) -> Iterator[None]:
    """Outside its turn a worker is stopped, so that it cannot slow its rival."""
    watch.checked.session.fork.resume()
    yield
    watch.checked.session.fork.pause()
