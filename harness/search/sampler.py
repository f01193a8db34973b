"""Chooses the next assignment: a seeded function of the archive. docs/method.md explains the rules."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from harness.events import Assignment, IdeaDecision, Move
from harness.history import History
from harness.records import Ranking, Record
from harness.search.beam import (
    LARGEST,
    NEUTRAL,
    SMALLEST,
    Beam,
    Standing,
    behind,
    count,
    is_spent,
    listed,
    rank_ideas,
)
from harness.search.ledger import RECENT, REFERENCE, Ledger, idea_of, open_ledger
from harness.search.trail import FAILED

# What a turn is taken to be worth, as a gain in the log of the score, where no pace says so.
NEW_IDEA_WORTH = 0.015
TRIAL_WORTH = 0.03
PINNED_WORTH = 0.015
LEAST_WORTH = 0.003
SHARPNESS = 2  # a choice that is worth twice as much is drawn four times as often

REPAIRS = 3  # of one failed seed
DRY_TURNS = 2  # without a gain, before the leading idea is combined or simplified
SIMPLIFY_EVERY = 12  # turns
STALL = 12  # assignments without a gain


@dataclass(frozen=True)
class Choice:
    assignment: Assignment
    decisions: tuple[IdeaDecision, ...] = ()


@dataclass(frozen=True)
class _Plan:
    move: Move
    idea: str
    parents: tuple[Record, ...]
    reason: str
    standing: Standing | None = None


@dataclass(frozen=True)
class Sampler:
    seed: int

    def choose(
        self, history: History, ranking: Ranking, floor_us: Mapping[str, float], architecture: str = ""
    ) -> Choice:
        """The caller stores the assignment and the decisions before it chooses again."""
        with open_ledger(history, ranking.name, architecture) as ledger:
            dice = random.Random(f"{self.seed}/{len(ledger.assignments)}")
            beam = rank_ideas(ledger)
            busy = Counter(assignment.idea for assignment in ledger.in_flight())
            ending = _ending(ledger, beam, busy)
            plan = _repair_seed(ledger) or _serve_request(ledger, beam, busy)
            plan = plan or _draw(ledger, beam, busy, ending, dice)
            decisions = tuple(
                IdeaDecision(
                    name=standing.name,
                    action="retire",
                    text=_epitaph(standing, beam),
                    by="sampler",
                    problem=ranking.problem,
                    architecture=ledger.architecture,
                )
                for standing in ending
                if standing.name != plan.idea
            )
        cases, why_these = _aim(plan, floor_us, dice)
        assignment = Assignment(
            ranking=ranking,
            parents=tuple(parent.id for parent in plan.parents),
            idea=plan.idea,
            move=plan.move,
            reason=f"{plan.reason} {why_these}".strip(),
            cases=cases,
        )
        return Choice(assignment, decisions)


def is_stalled(history: History, ranking: str) -> bool:
    """Whether it is time for the advisor. Each piece of advice that leads to no gain doubles the wait."""
    with open_ledger(history, ranking) as ledger:
        beam = rank_ideas(ledger)
        standings = beam.members + beam.waiting
        if any(standing.family.request for standing in standings):
            return False
        ahead = (s for s in standings if s is beam.leading or s.wins)
        gained_at = max((standing.family.progress.gained_at for standing in ahead), default=0.0)
        fruitless = [advice.time for advice in ledger.advice[-4:] if advice.time > gained_at]
        since = max([gained_at, *fruitless])
        done = sum(
            assignment.time > since and bool(ledger.outcomes[assignment.id].attempts)
            for assignment in ledger.assignments[-RECENT:]
        )
        return bool(done >= STALL * 2 ** len(fruitless))


def _repair_seed(ledger: Ledger) -> _Plan | None:
    flying = {assignment.id for assignment in ledger.in_flight()}
    for seed in ledger.seeds:
        record = ledger.history.record(ledger.ranking, seed.source)
        family = ledger.families[idea_of(seed)]
        if record is None or record.status not in FAILED or family.retirement or family.name == REFERENCE:
            continue
        repairs = ledger.repairs.get(seed.source, [])
        results = (
            ledger.history.record(ledger.ranking, attempt.source)
            for repair in repairs
            for attempt in ledger.outcomes[repair.id].attempts
        )
        mended = any(result and result.score_us for result in results)
        if len(repairs) < REPAIRS and not mended and not any(repair.id in flying for repair in repairs):
            reason = (
                f"The seed {record.id[:8]} failed ({_status(record)}). It must work before it is made faster."
            )
            return _Plan("repair", family.name, (record,), reason)
    return None


def _serve_request(ledger: Ledger, beam: Beam, busy: Counter[str]) -> _Plan | None:
    """A person's ideas before the advisor's, and the oldest first."""
    requests = [
        (request, standing)
        for standing in beam.members + beam.waiting
        if (request := standing.family.request) and not busy[standing.name]
    ]
    if not requests:
        return None
    request, standing = min(requests, key=lambda pair: (pair[0].by != "person", pair[0].time, pair[0].name))
    who = "A person" if request.by == "person" else f"The {request.by}"
    plan = _work_on(ledger, beam, standing)
    reason = f"{who} asked for {standing.name}, and it has not been tried since."
    return _Plan(plan.move, plan.idea, plan.parents, reason, standing)


def _draw(
    ledger: Ledger, beam: Beam, busy: Counter[str], ending: list[Standing], dice: random.Random
) -> _Plan:
    members = [standing for standing in beam.members if standing not in ending]
    weights = [(_worth(standing, beam) / (1 + busy[standing.name])) ** SHARPNESS for standing in members]
    trials = sum(standing.on_trial and standing is not beam.leading for standing in members) + busy[""]
    opening = NEW_IDEA_WORTH / (1 + trials) if trials < LARGEST - 1 or not members else 0.0
    (standing,) = dice.choices([*members, None], [*weights, opening**SHARPNESS])
    if standing is not None:
        return _work_on(ledger, beam, standing)
    if beam.leading is None:
        reason = "No idea has a working kernel of its own yet, so a new one is needed."
    elif dry := beam.leading.family.progress.dry:
        reason = (
            f"{beam.leading.name} leads but gained nothing in its last {count(dry, 'assignment')}, "
            "so it is time for a different structure."
        )
    else:
        reason = f"The beam has room for a structure that differs from {beam.leading.name}, which leads."
    return _Plan("structural", "", _base(ledger, beam), f"{reason} It may start out slower.")


def _worth(standing: Standing, beam: Beam) -> float:
    worth = max(standing.promise, LEAST_WORTH if standing is beam.leading else LEAST_WORTH / 3)
    if standing.on_trial:  # beyond 4× behind, even a new idea is unlikely to be worth a full share
        worth = max(worth, TRIAL_WORTH * min(1.0, 4 / math.exp(standing.gap)))
    return max(worth, PINNED_WORTH) if standing.family.pinned else worth


def _base(ledger: Ledger, beam: Beam) -> tuple[Record, ...]:
    """Where a new idea starts: the best real kernel, or else whatever works."""
    best = beam.leading.best if beam.leading else ledger.history.leader(ledger.ranking)
    if best is None and REFERENCE in ledger.families:
        best = ledger.families[REFERENCE].progress.best
    return (best,) if best else ()


def _work_on(ledger: Ledger, beam: Beam, standing: Standing) -> _Plan:
    name, best, progress = standing.name, standing.best, standing.family.progress
    if best is None:
        if failure := progress.failure:
            reason = f"{name} has no working kernel yet ({_status(failure)}), so its hypothesis is untested."
            return _Plan("repair", name, (failure,), reason, standing)
        return _Plan("structural", name, _base(ledger, beam), f"{name} has no kernel yet.", standing)
    if standing is beam.leading:
        return _work_on_leader(ledger, beam, standing, best)
    place = f"{name} is {behind(standing.gap)} the leading idea"
    if standing.wins:
        reason = f"{place}, but it is the fastest on {listed(standing.wins)}."
    elif standing.on_trial:
        left = count(progress.allowance, "assignment")
        reason = f"{place}, but it is young: for {left} it only has to beat its own best."
    elif standing.family.pinned:
        reason = f"{place}, and a person pinned it."
    elif progress.dry < DRY_TURNS:
        reason = f"{place}, and it is still gaining."
    else:
        reason = f"{place}, and gets another try to keep the search broad."
    return _Plan("near-miss", name, (best,), reason, standing)


def _work_on_leader(ledger: Ledger, beam: Beam, leading: Standing, best: Record) -> _Plan:
    name, progress = leading.name, leading.family.progress
    if progress.dry >= DRY_TURNS:
        dry = f"{name} leads but gained nothing in its last {count(progress.dry, 'assignment')}"
        for other in sorted(beam.members + beam.waiting, key=lambda other: (-len(other.wins), other.gap)):
            if other is not leading and other.best and _awaits_combining(ledger, other):
                merit = f"is the fastest on {listed(other.wins)}" if other.wins else "is about as fast"
                reason = f"{dry}. {other.name} {merit} by other means, so the two may add up."
                return _Plan("combine", name, (best, other.best), reason, leading)
        if progress.turns - progress.simplified >= SIMPLIFY_EVERY:
            reason = f"{dry}. Removing what does not pay will make the next change easier."
            return _Plan("simplify", name, (best,), reason, leading)
    return _Plan(
        "exploit", name, (best,), f"{name} is the fastest idea, at {best.score_us:,.1f} µs.", leading
    )


def _awaits_combining(ledger: Ledger, standing: Standing) -> bool:
    """It wins a case or is neutral, and its best kernel has not been tried with the leader."""
    best = standing.best
    if best is None or not (standing.wins or (standing.gap < NEUTRAL and not standing.on_trial)):
        return False
    return not any(a.move == "combine" and best.id in a.parents[1:] for a in ledger.assignments[-RECENT:])


def _ending(ledger: Ledger, beam: Beam, busy: Counter[str]) -> list[Standing]:
    """The slowest of the spent ideas, as many as the beam can spare."""
    standings = beam.members + beam.waiting
    spent = [
        s for s in standings if is_spent(s, beam) and not busy[s.name] and not _awaits_combining(ledger, s)
    ]
    return sorted(spent, key=lambda standing: -standing.gap)[: max(len(standings) - SMALLEST, 0)]


def _epitaph(standing: Standing, beam: Beam) -> str:
    assert standing.best and beam.leading
    progress = standing.family.progress
    trend = f"gained nothing in the last {progress.dry}" if progress.dry else "gained too slowly to catch up"
    return (
        f"After {count(progress.turns, 'assignment')} its best, {standing.best.id[:8]}, was "
        f"{behind(standing.gap)} {beam.leading.name} and won no case. It {trend}."
    )


def _aim(plan: _Plan, floor_us: Mapping[str, float], dice: random.Random) -> tuple[tuple[str, ...], str]:
    """Each case weighs the same in a geometric mean, so what counts is the share of its time that can go."""
    if plan.move in ("repair", "simplify") or not plan.parents:
        return (), ""
    cases, standing = plan.parents[0].cases, plan.standing
    if standing and (named := tuple(case.name for case in cases if case.name in standing.family.cases)):
        return named, f"It aims at {listed(named)}."
    if len(cases) < 2:
        return tuple(case.name for case in cases), ""
    ratios = {case.name: case.us / floor for case in cases if (floor := floor_us.get(case.name, 0.0)) > 0}
    urgency = {}
    for index, case in enumerate(cases):
        weight = math.log(min(max(ratios.get(case.name, 4.0), 1.02), 20.0))
        if standing and standing.best:
            weight *= max(standing.family.progress.payoff[index], 0.0) + 0.01
        urgency[case.name] = weight**SHARPNESS / dice.expovariate(1.0)  # draws without replacement
    chosen = sorted(urgency, key=lambda name: -urgency[name])[: min(3, len(cases) // 2)]
    told = (f"{name} ({ratios[name]:.1f}× its hardware limit)" if name in ratios else name for name in chosen)
    return tuple(chosen), f"Most is to be gained on {listed(tuple(told))}."


def _status(record: Record) -> str:
    return record.status.replace("_", " ")
