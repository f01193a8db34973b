"""The jobs that a search will ask for once it has read an answer, so that one visit can do them too.

This only foresees. The search decides from its own archive, and finds that the answers are already there.
"""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from harness.core.codec import from_json
from harness.core.records import CaseTime, Pairing
from harness.core.sources import Source
from harness.evaluate.backends.link import verdict_in
from harness.evaluate.channel import Message
from harness.evaluate.protocol import Job, Rivals
from harness.results.contention import may_beat, score_of
from harness.results.shape_winners import beats_on_a_shape
from harness.results.significance import decide

# Takes a method and its arguments. The answer is empty if this visit gives none.
Ask = Callable[[str, Message], Future[Message]]


@dataclass(frozen=True)
class Contender:
    source: Source
    times: tuple[CaseTime, ...]
    rivals: Rivals


class FollowUps:
    """Mirrors Lab.contend, with what this visit has changed since the jobs were written."""

    def __init__(self, ask: Ask) -> None:
        self.hard_cases: tuple[str, ...] = ()  # as the latest job gave them
        self._ask = ask
        self._beaten_by: dict[str, tuple[Source, Sequence[CaseTime]]] = {}
        self._verified: list[Sequence[CaseTime]] = []

    def contend(self, contenders: Sequence[Contender]) -> None:
        contenders = sorted(contenders, key=lambda each: score_of(each.times))
        for number, each in enumerate(contenders):  # all at once, so that their cold builds overlap
            if self._wins_a_shape(each, [better.times for better in contenders[:number]]):
                self.verify(each.source)
        for each in contenders:
            self._contend(each)

    def after_a_gain(self, challenger: Source, incumbent: Source, pairing: Pairing) -> None:
        columns = zip(pairing.cases, zip(*pairing.challenger_us, strict=True), strict=True)
        times = tuple(CaseTime(name, statistics.median(column), 0.0) for name, column in columns)
        self._beaten_by.setdefault(incumbent.id, (challenger, times))
        self.verify(challenger)

    def verify(self, source: Source) -> "Future[Message]":
        job = Job(source, verify=True, failure_dir="failures", hard_cases=self.hard_cases)
        return self._ask("evaluate", {"job": job, "replay": ""})

    def _contend(self, contender: Contender) -> None:
        source, rivals = contender.source, contender.rivals
        leader: tuple[Source | None, Sequence[CaseTime]] = rivals.leader, rivals.leader_times
        while (id := leader[0].id if leader[0] else "") in self._beaten_by and id != source.id:
            leader = self._beaten_by[id]
        times = self._verified_times(source) if self._wins_a_shape(contender, []) else contender.times
        if not times or id == source.id or any(source.id == new.id for new, _ in self._beaten_by.values()):
            return
        if leader[0]:
            if not may_beat(times, leader[1]):
                return
            answer = self._ask(
                "compare", {"challenger": source, "incumbent": leader[0], "cases": ()}
            ).result()
            if not shows_gain(answer):
                return
        if times := self._verified_times(source):
            self._beaten_by[id] = source, times
        else:
            self._beaten_by.pop(id, None)

    def _wins_a_shape(self, contender: Contender, others: Sequence[Sequence[CaseTime]]) -> bool:
        return beats_on_a_shape(contender.times, [*contender.rivals.best_times, *self._verified, *others])

    def _verified_times(self, source: Source) -> tuple[CaseTime, ...]:
        """Empty if it fails."""
        verdict = verdict_in(self.verify(source).result())
        if not (verdict and verdict.verified):
            return ()
        self._verified.append(verdict.cases)
        return verdict.cases


def shows_gain(answer: Message) -> bool:
    return "result" in answer and decide(from_json(Pairing, answer["result"])).gain
