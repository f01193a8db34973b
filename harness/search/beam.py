"""Ideas set against each other: what each may still gain, which are in the beam, and which should end."""

import math
from dataclasses import dataclass

from harness.records import Record
from harness.search.ledger import Family, Ledger, idea_of
from harness.search.trail import noise

SMALLEST, LARGEST = 3, 5  # ideas in the beam; pins may add to it
OPTIMISM = 1.0  # a pace that rests on one turn counts double, on four turns half as much again
HORIZON = 12  # turns over which an idea's pace is projected
NEUTRAL = 0.05  # as all gaps, the log of a ratio of times
WIN_MARGIN = 0.03
LEAST_EVIDENCE = 3  # measured turns
HOPELESS = 0.001  # expected gain per turn


@dataclass(frozen=True, eq=False)
class Standing:
    family: Family
    best: Record | None  # the parent for further work
    gap: float  # the log of its score over that of the leading idea
    wins: tuple[str, ...]  # cases on which it is the fastest, and clearly ahead of the leading idea
    is_neutral: bool  # close to the leading idea overall, and far behind it on no case
    promise: float  # the gain per turn that it may bring to a composition of all ideas

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def on_trial(self) -> bool:
        return self.family.progress.allowance > 0


@dataclass(frozen=True)
class Beam:
    """Compositions and the reference stand outside it, so it sees the ideas that they would hide."""

    leading: Standing | None
    members: list[Standing]
    waiting: list[Standing]


def rank_ideas(ledger: Ledger) -> Beam:
    families = dict(sorted(ledger.workable.items()))
    bests = {name: family.progress.best for name, family in families.items() if family.progress.best}
    for name, best in bests.items():
        if best.id in ledger.lucky and (leader := ledger.history.leader(ledger.ranking)):
            is_own = name in map(idea_of, ledger.history.attempts(leader.id))
            bests[name] = leader if is_own else best
    first = min(bests, key=lambda name: bests[name].score_us or 0.0, default=None)
    top = bests[first] if first is not None else None
    bests = {name: best for name, best in bests.items() if top and len(best.cases) == len(top.cases)}
    fastest = [
        min(case.us for case in cases) for cases in zip(*(b.cases for b in bests.values()), strict=True)
    ]
    standings = [_stand(family, bests.get(name), top, fastest) for name, family in families.items()]
    standings.sort(
        key=lambda s: (s.name != first, not s.family.pinned, not s.family.request, not s.on_trial, -s.promise)
    )
    size = max(LARGEST, 1 + sum(standing.family.pinned for standing in standings))
    return Beam(standings[0] if top else None, standings[:size], standings[size:])


def _log_ratio(first: Record, second: Record) -> float:
    return math.log((first.score_us or 1.0) / (second.score_us or 1.0))


def _stand(family: Family, best: Record | None, top: Record | None, fastest: list[float]) -> Standing:
    if best is None or top is None:
        return Standing(family, None, 0.0, (), False, 0.0)
    gaps = tuple(math.log(case.us / us) for case, us in zip(best.cases, fastest, strict=True))
    wins = tuple(
        case.name
        for case, other, gap in zip(best.cases, top.cases, gaps, strict=True)
        if gap == 0
        and (best is top or math.log(other.us / case.us) > max(WIN_MARGIN, 3 * noise(case, other)))
    )
    hope = 1 + OPTIMISM / math.sqrt(family.progress.weight)
    paces = [pace * hope for pace in family.progress.pace]
    mean = sum(paces) / len(paces)
    promise = sum(_gain_beyond((pace + mean) / 2, gap) for pace, gap in zip(paces, gaps, strict=True))
    gap = _log_ratio(best, top)
    worst = max(math.log(case.us / other.us) for case, other in zip(best.cases, top.cases, strict=True))
    return Standing(family, best, gap, wins, gap < NEUTRAL and worst < 3 * NEUTRAL, promise / len(gaps))


def _gain_beyond(pace: float, gap: float) -> float:
    """Per turn, the expected excess over `gap` of a gain that is exponential with mean `pace * HORIZON`."""
    return pace * math.exp(-gap / (pace * HORIZON)) if pace > 1e-9 else 0.0


def is_spent(standing: Standing, beam: Beam) -> bool:
    """It has had its chance, on real measurements, and nothing speaks for it any more."""
    return (
        standing is not beam.leading
        and standing.best is not None
        and not (standing.family.pinned or standing.on_trial or standing.wins)
        and standing.family.progress.measured >= LEAST_EVIDENCE
        and standing.promise < HOPELESS
    )


def behind(gap: float) -> str:
    ratio = math.exp(gap)
    if ratio < 1.005:
        return "level with"
    return f"{ratio - 1:.0%} slower than" if ratio < 1.5 else f"{ratio:.1f}× as slow as"


def count(number: float, noun: str) -> str:
    whole = math.ceil(number)
    return f"{whole} {noun}{'' if whole == 1 else 's'}"


def listed(names: tuple[str, ...]) -> str:
    shown = [*names[:3], count(len(names) - 3, "other case")] if len(names) > 4 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
