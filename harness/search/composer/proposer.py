"""Joins the verified winners of different shapes into one candidate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from harness.core.background import in_background
from harness.core.compositions import (
    OTHER_SHAPES,
    Part,
    is_routable,
    join,
    part_name,
    parts_of,
    route_for,
)
from harness.core.events import Assignment, Comparison
from harness.core.records import Record
from harness.core.sources import Source
from harness.core.statuses import FINAL
from harness.errors import UsageError
from harness.proposers import AssignmentContext, Evidence
from harness.results.shape_winners import LEAST_GAIN, shape_times, shape_winners
from harness.results.significance import case_log_ratios
from harness.search.sampler.idea_index import COMPOSITION

MOST_OFFERS = 3  # of one composition, if each is interrupted before it is stored
WORTHWHILE_GAIN = (
    0.03  # of the score. Beside agents, a smaller one does not pay for its pairing and verification.
)


@dataclass(frozen=True)
class _Choice:
    part: Part
    parent: Record  # the part's own record, or that of the edited composition in which it was measured


@dataclass(frozen=True)
class _Composition:
    source: Source
    parents: tuple[str, ...]
    note: str
    expected_us: float  # its score, if each part keeps its time


class Composer:
    name = "composer"

    def __init__(self, beside_agents: bool = False) -> None:
        self._beside_agents = beside_agents
        self._expected_us: dict[str, float] = {}  # of the compositions that it did not wait for

    def next_assignment(self, evidence: Evidence) -> Assignment | None:
        if (composition := _compose(evidence)) is None:
            return None
        if self._beside_agents and not _is_worthwhile(composition, evidence, self._expected_us):
            return None
        earlier = evidence.history.events(Assignment)
        if (
            sum(a.reason == composition.note and a.ranking == evidence.ranking for a in earlier)
            >= MOST_OFFERS
        ):
            return None
        return Assignment(
            ranking=evidence.ranking,
            parents=composition.parents,
            idea=COMPOSITION,
            move="combine",
            reason=composition.note,
            proposer=self.name,
        )

    def work(self, assignment: Assignment, context: AssignmentContext) -> str:
        if (composition := _compose(evidence := context.evidence())) is None:
            return "The winners have changed, and nothing is left to join."
        source, note, parents = composition.source, composition.note, composition.parents
        context.say(note)
        if self._beside_agents and evidence.queued:  # better winners may come before its verdict does
            in_background(context.hand_in(source, note=note, parents=parents, idea=COMPOSITION))
            self._expected_us[source.id] = composition.expected_us
            return f"The composition {source.id[:8]} is in the queue."
        record = context.submit(source, note=note, parents=parents, idea=COMPOSITION)
        result = f"takes {record.score_us:,.1f} µs" if record.score_us else f"ends as {record.status}"
        return f"The composition {record.id[:8]} {result}."


def _is_worthwhile(composition: _Composition, evidence: Evidence, expected_us: Mapping[str, float]) -> bool:
    """Against the leader, and against an earlier composition that has yet to be timed or to meet it."""
    history, ranking = evidence.history, evidence.ranking.name
    paired = {met.challenger for met in history.events(Comparison) if met.ranking == evidence.ranking}
    waiting = (r for r in history.records(ranking) if r.origin == "composer" and r.id not in paired)
    scores = [
        expected_us.get(r.id) if r.status == "pending" else r.score_us
        for r in (history.leader(ranking), *waiting)
        if r
    ]
    to_beat = min(filter(None, scores))
    return composition.expected_us <= (1 - WORTHWHILE_GAIN) * to_beat


def _compose(evidence: Evidence) -> _Composition | None:
    """The leader, with each shape on which it is clearly beaten handed to the winner. None if not new."""
    history, ranking = evidence.history, evidence.ranking.name
    if (leader := history.leader(ranking)) is None:
        return None
    times = shape_times(leader.cases)
    winners = shape_winners(history.records(ranking))
    gains = {}
    for shape, time in times.items():
        best = shape_times(winners[shape].cases)[shape]
        if is_routable(shape) and best.clearly_beats(time):
            gains[shape] = len(time.cases) * math.log(time.us / best.us)
    if not gains:
        return None

    shapes = [*filter(is_routable, times), OTHER_SHAPES]
    routes = {record.id: _routes(record, evidence) for record in [leader, *map(winners.__getitem__, gains)]}
    held = {shape: route_for(routes[leader.id], shape) for shape in shapes}
    for shape, choice in held.items():
        if choice.parent.status in FINAL:  # a part can turn out so after its composition has passed
            if (substitute := _substitute(shape, evidence)) is None:
                return None
            held[shape] = substitute
    taken = {}
    for shape in sorted(gains, key=gains.__getitem__):
        choice = route_for(routes[winners[shape].id], shape)
        if choice.parent.status in FINAL or choice.part.source.id == held[shape].part.source.id:
            continue
        if not _pairs_dispute(choice.parent.id, held[shape].parent.id, times[shape].cases, evidence):
            taken[shape] = choice
    if len({choice.part.source.id for shape, choice in (held | taken).items() if shape}) == 1:
        return None  # one kernel wins everywhere, and its own pairing decides the lead
    while taken:
        try:
            gain = sum(gains[shape] for shape in taken) / len(leader.cases)
            composition = _build(held | taken, (leader.score_us or 0.0) / math.exp(gain))
        except UsageError:  # beyond a candidate's limits, so the least gain goes
            del taken[next(iter(taken))]
        else:
            return composition if history.record(ranking, composition.source.id) is None else None
    return None


def _pairs_dispute(faster: str, slower: str, cases: tuple[str, ...], evidence: Evidence) -> bool:
    """A time that launches bound can differ by a third between workers, so a pairing has the last word."""
    gains = [
        -ratio if met.challenger == faster else ratio
        for met in evidence.history.events(Comparison)
        if met.ranking == evidence.ranking and {met.challenger, met.incumbent} == {faster, slower}
        for ratio in case_log_ratios(met.pairing, cases)
    ]
    return bool(gains) and sum(gains) <= len(gains) * math.log1p(LEAST_GAIN)


def _routes(record: Record, evidence: Evidence) -> dict[str, _Choice]:
    """What a candidate runs on each shape, and the record that vouches for it."""
    routes = {}
    for shape, part in parts_of(evidence.source(record.id), record.idea).items():
        parent = evidence.history.record(evidence.ranking.name, part.source.id) or record
        idea = parent.idea if parent.id == part.source.id else part.name.rpartition("_")[0]
        # A contest's rules may ban words in file names, and an idea's name is free text.
        folder = part_name("" if evidence.rules else idea, part.source)
        routes[shape] = _Choice(Part(folder, part.source), parent)
    return routes


def _substitute(shape: str, evidence: Evidence) -> _Choice | None:
    """The best single kernel on a shape, or overall."""
    records = evidence.history.records(evidence.ranking.name)
    single = [record for record in records if record.verified and record.origin != "composer"]
    if not single:
        return None
    routes = _routes(shape_winners(single).get(shape, single[0]), evidence)
    choice = route_for(routes, shape)
    return None if choice.parent.status in FINAL else choice


def _build(routes: Mapping[str, _Choice], expected_us: float) -> _Composition:
    whole = [
        c for shape, c in routes.items() if shape and c.parent.id == c.part.source.id and c.parent.verified
    ]
    fallback = routes[OTHER_SHAPES]
    # A part of an edited composition has no score of its own, but has passed on the other shapes.
    if fallback.parent.id == fallback.part.source.id:
        fallback = min(whole, key=lambda choice: choice.parent.score_us or 0.0, default=fallback)
    routes = {**routes, OTHER_SHAPES: fallback}
    shapes: dict[str, list[str]] = {fallback.parent.id: []}
    for shape, choice in routes.items():
        shapes.setdefault(choice.parent.id, []).append(shape or "other shapes")
    note = "; ".join(f"{parent[:8]} for {', '.join(listed)}" for parent, listed in shapes.items())
    source = join({shape: choice.part for shape, choice in routes.items()})
    return _Composition(source, tuple(shapes), f"Joins {note}.", expected_us)
