"""A simulated search in memory. A kernel's own `cost(shape)` says how long it takes; nothing is timed."""

import random
from dataclasses import replace
from types import SimpleNamespace

from harness.core.compositions import route_for, split
from harness.core.events import AssignmentEnd, Attempt, Measurement
from harness.core.records import CaseTime, Environment, Ranking, Verdict
from harness.core.sources import Source
from harness.errors import RunOver
from harness.proposers import Evidence
from harness.results.history import History

RANKING = Ranking("made-up", "cases", "strict", "simulated", "Simulated device", "cpu")
SHAPES = {"small": "2x4", "large dense": "2x64", "large sparse": "2x64"}
PROBLEM = SimpleNamespace(benchmarks=lambda device_type: [SimpleNamespace(name=name) for name in SHAPES])


def kernel(constants="", small="100", large="100"):
    body = f"def cost(shape):\n    return ({small}) if shape == '2x4' else ({large})\n"
    return Source({"kernel.py": f"{constants}\n\n{body}"})


def cost(source, shape):
    if routes := split(source):
        source = route_for(routes, shape).source
    names = {}
    exec(source.files["kernel.py"], names)
    return names["cost"](shape)


class World:
    def __init__(self):
        self.history = History()
        self.sources = {}
        self.submitted = []  # (source, cases)
        self.ideas = []
        self.said = []
        self.verdict_on = lambda source: None  # a status that overrides the simulation
        self.submits_left = float("inf")
        self.seconds_per_verdict = 0.0
        self._noise = random.Random(0)

    def evidence(self):
        source = self.sources.__getitem__
        return Evidence(PROBLEM, RANKING, Environment(), {}, {}, self.history, source, self.ideas)

    @property
    def leader(self):
        return self.history.leader(RANKING.name)

    def add(self, source, *parents, idea="first", origin="model", cases=(), assignment="", verified=True):
        self.sources[source.id] = source
        attempt = Attempt(
            time=len(self.history),
            source=source.id,
            ranking=RANKING,
            origin=origin,
            parents=tuple(self.history.attempts(parent)[0].id for parent in parents),
            idea=idea,
            assignment=assignment,
        )
        self.history.add([attempt])
        return self.measure(source, self._verdict(source, cases, verified))

    def measure(self, source, verdict):
        self.history.add(
            [Measurement(time=len(self.history), source=source.id, ranking=RANKING, verdict=verdict)]
        )
        return self.history.record(RANKING.name, source.id)

    def _verdict(self, source, cases, verified):
        if status := self.verdict_on(source):
            return Verdict(status)
        try:
            costs = {
                name: cost(source, shape) for name, shape in SHAPES.items() if not cases or name in cases
            }
        except ZeroDivisionError:
            return Verdict("crash", "It divided by zero.")
        times = tuple(
            CaseTime(name, us * self._noise.gauss(1, 0.002), us * 0.002, SHAPES[name])
            for name, us in costs.items()
        )
        return Verdict(
            "partial" if cases else "ok",
            cases=times,
            verified=verified and not cases,
            device_seconds=self.seconds_per_verdict,
        )

    def carry_out(self, proposer, assignment):
        def submit(source, *, note="", cases=(), parents=None, idea=None):
            if self.submits_left <= 0:
                raise RunOver("stop")
            self.submits_left -= 1
            self.submitted.append((source, tuple(cases)))
            details = {"origin": proposer.name, "cases": cases, "assignment": assignment.id}
            return self.add(source, *parents, idea=idea or assignment.idea, **details)

        self.history.add([replace(assignment, proposer=proposer.name)])
        note = ""
        try:
            note = proposer.work(
                assignment, SimpleNamespace(evidence=self.evidence, submit=submit, say=self.said.append)
            )
        finally:
            self.history.add([AssignmentEnd(assignment=assignment.id, note=note)])
        return note

    def exhaust(self, *makers):
        """Runs proposers until none has work, each made anew every turn as after a restart."""
        before = len(self.submitted)
        for _ in range(60):
            offers = ((proposer := make(), proposer.next_assignment(self.evidence())) for make in makers)
            if (offer := next((offer for offer in offers if offer[1]), None)) is None:
                return self.submitted[before:]
            try:
                self.carry_out(*offer)
            except RunOver:
                continue
        raise AssertionError("the proposers never ran out of work")
