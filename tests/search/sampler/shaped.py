"""A simulated search on qr_v2's shapes, with the real sampler and composer. A kernel is a table of times."""

import itertools
import json
import math
import random
from dataclasses import replace
from types import SimpleNamespace

from harness.core.compositions import OTHER_SHAPES, route_for, split
from harness.core.events import AssignmentEnd, Attempt, Comparison, Measurement
from harness.core.records import CaseTime, Environment, Pairing, Verdict
from harness.core.sources import Source
from harness.problems import load_problem
from harness.proposers import Evidence
from harness.results.shape_winners import wins_a_shape
from harness.results.significance import decide
from harness.search.composer.proposer import Composer
from harness.search.sampler.choice import Sampler
from tests.search.sampler.story import RANKING, Story

PROBLEM = load_problem("qr_v2")
SIZES = {case.name: case.params["n"] for case in PROBLEM.benchmarks("cuda")}
SHAPES = {name: f"{name.split()[0]}x{n}" for name, n in SIZES.items()}


def cases_of(*sizes):
    return tuple(name for name, n in SIZES.items() if n in sizes)


def sizes_of(assignment):
    return {SIZES[name] for name in assignment.cases}


class ShapedStory(Story):
    def __init__(self, seed=0, noise=0.0):
        super().__init__()
        self.dice, self.noise, self.sources = random.Random(seed), noise, {}
        self.sampler = Sampler(seed)
        self.seed = self.write("blocked", None, {}, origin="seed")
        self.contend(self.seed)

    def choose(self, seed=None, floor_us=None):
        sampler = self.sampler if seed is None else replace(self.sampler, seed=seed)
        return sampler.choose(self.history, RANKING, {}, self.architecture)

    def record(self, source):
        return self.history.record(RANKING.name, source)

    def truth(self, source):
        """By case."""
        parts = split(self.sources[source]) or {OTHER_SHAPES: SimpleNamespace(source=self.sources[source])}
        tables = {name: route_for(parts, shape).source for name, shape in SHAPES.items()}
        return {name: json.loads(table.files["kernel.py"])[name] for name, table in tables.items()}

    def timed(self, source):
        return {
            name: us * math.exp(self.dice.gauss(0, self.noise)) for name, us in self.truth(source).items()
        }

    def write(self, idea, parent, factors, assignment="", origin="model", only=(), status=""):
        """A kernel that takes `factors` of its parent's time, by n. It is measured, and not yet verified."""
        before = self.truth(parent) if parent else dict.fromkeys(SIZES, 1000.0)
        table = {name: us * factors.get(SIZES[name], 1.0) for name, us in before.items()}
        source = Source({"kernel.py": json.dumps({**table, "serial": len(self.sources)})})
        return self.store(source, idea, [parent] if parent else [], assignment, origin, only, status)

    def store(self, source, idea, parents, assignment, origin, only=(), status=""):
        self.sources[source.id] = source
        parents = tuple(self.history.attempts(parent)[0].id for parent in parents)
        fields = {"origin": origin, "idea": idea, "parents": parents, "assignment": assignment}
        self.add(Attempt(source=source.id, ranking=RANKING, **fields))
        self.time(source.id, only, status)
        return source.id

    def time(self, source, only=(), status="", verified=False, times=None):
        times = self.timed(source) | (times or {})
        cases = tuple(
            CaseTime(n, us, us / 500, SHAPES[n]) for n, us in times.items() if not only or n in only
        )
        verdict = Verdict(status) if status else Verdict("partial" if only else "ok", "", "", cases, verified)
        self.add(Measurement(source=source, ranking=RANKING, verdict=verdict))

    def pair(self, challenger, incumbent):
        rows = (tuple(tuple(self.timed(s).values()) for _ in range(6)) for s in (challenger, incumbent))
        pairing = Pairing(tuple(SIZES), *rows)
        verdict = vars(decide(pairing))
        return self.add(
            Comparison(
                challenger=challenger, incumbent=incumbent, ranking=RANKING, pairing=pairing, **verdict
            )
        )

    def contend(self, source):
        """As the lab does, for a kernel that would lead overall or on a shape."""
        leader, record = self.history.leader(RANKING.name), self.record(source)
        wanted = leader is None or wins_a_shape(record, self.history.records(RANKING.name))
        if leader and record.score_us and (wanted or record.score_us < leader.score_us):
            wanted |= self.pair(source, leader.id).gain
        if wanted:
            self.time(source, verified=True)
        return source

    def turn(self, idea, parent, factors, move="near-miss", **fields):
        """A whole assignment, aimed at the sizes that it changes."""
        named = "" if move == "structural" else idea
        assignment = self.assign(named, move=move, parents=(parent,), cases=cases_of(*factors))
        source = self.write(idea, parent, factors, assignment.id, **fields)
        self.add(AssignmentEnd(assignment=assignment.id))
        return source

    def design(self, idea, factors, parent=None, **fields):
        return self.contend(self.turn(idea, parent or self.seed, factors, "structural", **fields))

    def compose(self, beside_agents=True):
        evidence = Evidence(PROBLEM, RANKING, Environment(), {}, {}, self.history, self.sources.__getitem__)
        composer, made = Composer(beside_agents), []
        if (assignment := composer.next_assignment(evidence)) is None:
            return None

        def submit(source, note, parents, idea):
            made.append(self.store(source, idea, parents, assignment.id, "composer"))
            return self.record(made[0])

        self.add(assignment)
        composer.work(
            assignment, SimpleNamespace(evidence=lambda: evidence, submit=submit, say=lambda _: None)
        )
        return made[0]

    def run(self, agents, assignments):
        """Yields each assignment with those in flight beside it. Pairings lag two assignments behind."""
        flying, unverified, names = [], [], (f"design-{number}" for number in itertools.count())
        for _ in range(assignments):
            if len(flying) == agents:
                unverified.append(self._finish(flying.pop(self.dice.randrange(min(3, agents))), names))
                while len(unverified) > 2:
                    self.contend(unverified.pop(0))
                unverified += filter(None, [self.compose()])
            assignment = self.take()
            yield assignment, list(flying)
            flying.append(assignment)

    def _finish(self, assignment, names):
        """One turn in five fails, and one in four ends on its own cases alone."""
        luck, is_new = self.dice.random(), assignment.move in ("structural", "repair")
        factor = math.exp(self.dice.gauss(-0.25, 0.45) if is_new else self.dice.gauss(-0.08, 0.1))
        source = self.write(
            assignment.idea or next(names),
            assignment.parents[0],
            dict.fromkeys(sizes_of(assignment), factor),
            assignment.id,
            only=assignment.cases if luck > 0.75 else (),
            status="wrong" if luck < 0.2 else "",
        )
        self.add(AssignmentEnd(assignment=assignment.id))
        return source
