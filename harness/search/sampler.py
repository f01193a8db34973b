"""Chooses the next assignment: a seeded function of the archive. docs/method.md explains the rules."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from harness.events import Assignment, IdeaDecision
from harness.history import History
from harness.records import Ranking
from harness.search import moves
from harness.search.beam import (
    LARGEST,
    LEAST_EVIDENCE,
    SMALLEST,
    Beam,
    Standing,
    behind,
    count,
    is_spent,
    rank_ideas,
)
from harness.search.ledger import COMPOSITION, RECENT, Ledger, open_ledger
from harness.search.moves import Plan

# What a turn is taken to be worth, as a gain in the log of the score, where no pace says so.
NEW_IDEA_WORTH = 0.018
TRIAL_WORTH = 0.035
NEUTRAL_WORTH = 0.015  # of trying a neutral idea together with the leading one
LEAST_WORTH = 0.001
REDO = 3  # a new idea is worth less by this power of the polishing that it would have to repeat
COMBINE_SHARE = 0.17  # of the gain that is there to take; low, since the other idea may go on rising
SHARPNESS = 8  # a choice that is worth 9% more is drawn twice as often
PINNED_SHARE = 0.25  # of all assignments

MOST_WAITING = 10  # ideas outside the beam that are past their allowance
STALL = 12  # assignments without a gain


@dataclass(frozen=True)
class Choice:
    assignment: Assignment
    decisions: tuple[IdeaDecision, ...] = ()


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
            busy = ledger.busy()
            ending = _ending(ledger, beam, busy)
            plan = moves.repair_seed(ledger) or _serve_request(ledger, beam, busy)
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
        cases, why_these = moves.aim(plan, floor_us, dice)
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


def _serve_request(ledger: Ledger, beam: Beam, busy: Counter[str]) -> Plan | None:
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
    reason = f"{who} asked for {standing.name}, and it has not been tried since."
    return replace(moves.work_on(ledger, beam, standing), reason=reason)


def _draw(
    ledger: Ledger, beam: Beam, busy: Counter[str], ending: list[Standing], dice: random.Random
) -> Plan:
    members = [standing for standing in beam.members if standing not in ending]
    pinned = [standing for standing in members if standing.family.pinned]
    if pinned and dice.random() < PINNED_SHARE:
        return moves.work_on(ledger, beam, dice.choice(pinned))

    options = [(moves.work_on(ledger, beam, s), _worth(s, beam, busy[s.name])) for s in members]
    options.append((moves.open_idea(ledger, beam), _new_idea_worth(beam, busy)))
    if leading := beam.leading:
        options += [
            (moves.combine(leading, other), _combining_worth(ledger, leading, other))
            for other in beam.members + beam.waiting
            if other is not leading and moves.awaits_combining(ledger, other)
        ]
    plans, worths = zip(*options, strict=True)
    best = max(worths)
    chosen: list[Plan] = dice.choices(plans, [(worth / best) ** SHARPNESS for worth in worths])
    return chosen[0]


def _worth(standing: Standing, beam: Beam, busy: int) -> float:
    worth = max(standing.promise, LEAST_WORTH if standing is beam.leading else LEAST_WORTH / 3)
    # A trial's turns build on each other, so they run one at a time. Beyond 4× behind it is a long shot.
    if standing.on_trial and not busy:
        worth = max(worth, TRIAL_WORTH * min(1.0, 4 / math.exp(standing.gap)))
    return worth / (1 + busy)


def _new_idea_worth(beam: Beam, busy: Counter[str]) -> float:
    trials = busy[""] + sum(s.on_trial and s is not beam.leading for s in beam.members)
    if beam.leading is None or beam.leading.best is None:
        return NEW_IDEA_WORTH / (1 + trials)
    if trials >= LARGEST - 1:
        return 0.0
    if len(beam.members) < SMALLEST:
        trials = busy[""]
    polished = (beam.leading.best.score_us or 0.0) / beam.leading.family.progress.first_us
    return max(NEW_IDEA_WORTH * math.pow(min(polished, 1.0), REDO), 1.5 * LEAST_WORTH) / (1 + trials)


def _combining_worth(ledger: Ledger, leading: Standing, other: Standing) -> float:
    """What the composer has already taken from `other` is not there for a model to gain again."""
    assert leading.best and other.best
    if not other.wins:
        return NEUTRAL_WORTH
    composition = ledger.families.get(COMPOSITION)
    joined = composition.progress.best if composition else None
    held = {case.name: case.us for case in (joined.cases if joined else ())}
    gains = [
        max(math.log(min(ours.us, held.get(ours.name, ours.us)) / theirs.us), 0.0)
        for ours, theirs in zip(leading.best.cases, other.best.cases, strict=True)
    ]
    return COMBINE_SHARE * sum(gains) / len(gains)


def _ending(ledger: Ledger, beam: Beam, busy: Counter[str]) -> list[Standing]:
    """The slowest spent ideas that the beam can spare, and those for which even the queue has no room."""
    standings = beam.members + beam.waiting
    idle = [standing for standing in standings if not busy[standing.name]]
    spent = [s for s in idle if is_spent(s, beam) and not moves.awaits_combining(ledger, s)]
    ending = sorted(spent, key=lambda standing: -standing.gap)[: max(len(standings) - SMALLEST, 0)]
    queue = [s for s in beam.waiting if s.best and not (s.on_trial or s.wins or busy[s.name] or s in ending)]
    return ending + queue[MOST_WAITING:]


def _epitaph(standing: Standing, beam: Beam) -> str:
    assert standing.best and beam.leading
    progress = standing.family.progress
    if progress.measured < LEAST_EVIDENCE:
        why = "Too few of its kernels worked to judge its hypothesis: it only makes room for others."
    elif progress.dry > 1:
        why = f"It gained nothing in the last {progress.dry}."
    else:
        why = "It gained too slowly to catch up."
    return (
        f"After {count(progress.turns, 'assignment')} its best, {standing.best.id[:8]}, was "
        f"{behind(standing.gap)} {beam.leading.name} and won no case. {why}"
    )
