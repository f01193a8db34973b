"""Has measured candidates contend for the lead: verifies them, and pairs them with the leader."""

import threading
from dataclasses import dataclass, field, replace

from harness.core.events import Comparison
from harness.core.records import Record
from harness.core.sources import Source
from harness.lab.measuring import Measurer
from harness.results.contention import may_beat
from harness.results.shape_winners import wins_a_shape
from harness.results.significance import decide

BEYOND_LUCK = 1.5  # a ratio of scores


@dataclass(eq=False)
class Lab(Measurer):
    _contest: threading.Lock = field(default_factory=threading.Lock)  # each meets the leader of the moment
    _verifying: dict[str, threading.Lock] = field(default_factory=dict)  # by source

    def judge(self, source: Source, cases: tuple[str, ...] = (), again: bool = False) -> Record:
        """Measures a stored source unless it has a standing verdict, then lets it contend for the lead."""
        self.measure_if_needed(source, cases, again)
        if not cases:
            self.contend(source)
        return self.stored_record(source.id)

    def is_contender(self, record: Record) -> bool:
        """Whether `contend` has anything to do."""
        if record.status != "ok":
            return False
        leader = self.leader()
        if record.verified:
            is_unpaired = record.id in self.history().unpaired(self.ranking.name)
            return bool(leader and is_unpaired and may_beat(record.cases, leader.cases))
        return leader is None or may_beat(record.cases, leader.cases) or wins_a_shape(record, self.records())

    def contend(self, source: Source, verify_anyway: bool = False) -> None:
        """The fastest on a shape is verified. One that may be the fastest overall also meets the leader."""
        with self._contest:
            record = self.record(source.id)
            if not record or record.status != "ok":
                return
            if not record.verified and (verify_anyway or wins_a_shape(record, self.records())):
                self.verify(source, unpaired=self.leader() is not None)  # first, as a failure ends it soonest
            while self.is_contender(record := self.stored_record(source.id)):
                if leader := self.leader():
                    comparison = self._met(source.id, leader.id)
                    comparison = comparison or self.compare(source, self.archive.source(leader.id))
                    if comparison is None and not self.stored_record(leader.id).verified:
                        continue  # it was the leader that failed, so there is another to meet
                    if not (comparison and comparison.gain):
                        return
                if not record.verified:
                    self.verify(source, unpaired=False)
                return

    def verify(self, source: Source, unpaired: bool) -> None:
        """If `unpaired`, it will not lead until it has met the leader."""
        with self._verifying.setdefault(source.id, threading.Lock()):
            record = self.stored_record(source.id)
            if record.status == "ok" and not record.verified:  # or another thread has just done it
                self.say(f"Verifying {source.id[:8]} from a cold build.")
                self.measure(source, verify=True, unpaired=unpaired)

    def settle_lead(self) -> bool:
        """Pairs the leader with another unbeaten candidate, as an import leaves. True if there was one."""
        with self._contest:
            verified = {record.id: record for record in self.records() if record.verified}
            beaten = self.history().beaten(self.ranking.name)
            rivals = [id for id in verified if id not in beaten and self.measured_here(id, verified=True)][:2]
            scores = [verified[id].score_us or 0.0 for id in rivals]
            if len(rivals) < 2 or scores[1] > BEYOND_LUCK * scores[0]:
                return False
            incumbent, challenger = map(self.archive.source, sorted(rivals, key=self._first_verified_here))
            return self.compare(challenger, incumbent) is not None

    def compare(self, challenger: Source, incumbent: Source) -> Comparison | None:
        """Stores a paired measurement. None if it did not finish."""
        self.say(f"Timing {challenger.id[:8]} against {incumbent.id[:8]}, in pairs.")
        pairing = self.evaluator.compare(challenger, incumbent)
        if pairing.failure:
            failure = replace(pairing.failure, device_seconds=pairing.device_seconds)
            blamed = "" if failure.status == "inconclusive" else pairing.failed_source
            self.store_verdict(blamed or challenger.id, failure)
            return None
        decision = decide(pairing)
        comparison = Comparison(
            run=self.run,
            challenger=challenger.id,
            incumbent=incumbent.id,
            ranking=self.ranking,
            pairing=pairing,
            gain=decision.gain,
            ratio=decision.ratio,
            p_value=decision.p_value,
        )
        self.archive.append(comparison)
        self.archive.mark_best(self.ranking.name)
        return comparison

    def _met(self, challenger: str, incumbent: str) -> Comparison | None:
        """Their earlier comparison here. Asking again until one comes out lucky would void its level."""
        for comparison in reversed(self.history().events(Comparison)):
            same_pair = (comparison.challenger, comparison.incumbent) == (challenger, incumbent)
            if same_pair and comparison.ranking == self.ranking and comparison.site == self.archive.site:
                return comparison
        return None

    def _first_verified_here(self, source: str) -> float:
        measurements = self.history().measurements(self.ranking.name, source)
        return min(
            each.time for each in measurements if each.site == self.archive.site and each.verdict.verified
        )
