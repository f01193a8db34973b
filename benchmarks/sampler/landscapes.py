"""Simulated search spaces. No kernel runs: a time here is a number drawn from these rules.

A landscape is a handful of structures. Each has, per case, a limit that polishing approaches and an excess
over it at which a first version starts. All are logs of time; the seed is structure 0 and starts at 0.

The sampler's rules and constants were chosen on the "tuning" and "held-out" splits. The second has more
cases, wider ranges and one more family. The "report" split was fixed before that work and run only after it.
It has the ranges of "held-out", its own random streams, and one family that tuning never saw.
"""

import random
from dataclasses import dataclass

FAMILIES = {
    "tuning": ("smooth", "deceptive", "noisy", "dead-ends", "per-shape"),
    "held-out": ("smooth", "deceptive", "noisy", "dead-ends", "per-shape", "slow-start"),
    "report": ("smooth", "deceptive", "noisy", "dead-ends", "per-shape", "slow-start", "leaps"),
}


@dataclass(frozen=True)
class Structure:
    limits: tuple[float, ...]
    excess: tuple[float, ...]
    step: float  # the mean share of the excess that a good edit removes
    failure: float  # the chance that an attempt on it does not work
    lines: int  # of its text
    slow_start: bool = False  # the first tenth of its excess goes at a quarter of the pace


@dataclass(frozen=True)
class Landscape:
    structures: tuple[Structure, ...]
    floors: tuple[float, ...]  # a loose bound under every structure, as a roofline is
    noise: float  # per case, and reported as the standard error
    drift: float  # shared by the cases of one measurement, and not reported

    @property
    def better_basin(self) -> float:
        """A score that no polishing of the seed can reach."""
        limits = self.structures[0].limits
        return sum(limits) / len(limits) - 0.1


def make_landscape(split: str, family: str, seed: int) -> Landscape:
    dice = random.Random(f"{split}/{family}/{seed}")
    cases, width = (8, 0.2) if split == "tuning" else (12, 0.35)

    def about(value: float) -> float:
        return value * dice.uniform(1 - width, 1 + width)

    def structure(start, limit, step=0.15, failure=0.2, strong_on=(), slow_start=False) -> Structure:
        shares = [dice.uniform(0.3, 1.7) for _ in range(cases)]
        excess = [(start - limit) * share * cases / sum(shares) for share in shares]
        tilts = [dice.gauss(0, 0.05) for _ in range(cases)]
        limits = [
            start - excess[case] + tilts[case] - sum(tilts) / cases - (case in strong_on)
            for case in range(cases)
        ]
        return Structure(
            tuple(limits), tuple(excess), about(step), about(failure), dice.randint(10, 60), slow_start
        )

    def decoys(count: int, polished: float, **traits) -> list[Structure]:
        """They start like the good ones, and some rise for a while, but none ends ahead of the seed."""
        limits = [polished + dice.uniform(0.1, 0.6) for _ in range(count)]
        return [structure(limit + dice.uniform(0.05, 0.7), limit, **traits) for limit in limits]

    def better(polished: float, **traits) -> Structure:
        """About twice as slow as the polished seed at first, and twice as fast in the end."""
        return structure(polished + about(0.7), polished - about(0.7), **traits)

    polished = -about(0.3)
    noise, drift = 0.01, 0.003
    structures = [structure(0.0, polished)]
    if family == "smooth":  # the seed's structure is the right one, and far from its limit
        polished = -about(2.0)
        structures = [structure(0.0, polished, step=0.05)]
        structures += [structure(about(0.4), polished + about(0.6), step=0.05) for _ in range(5)]
    elif family == "deceptive":
        structures += [better(polished), *decoys(5, polished)]
    elif family == "noisy":
        structures += [better(polished), *decoys(5, polished)]
        noise, drift = about(0.06), about(0.02)
    elif family == "dead-ends":
        structures += [better(polished), better(polished), *decoys(22, polished, failure=0.45)]
    elif family == "per-shape":  # each specialist is e times faster on a quarter of the cases
        structures += [
            structure(about(0.6), about(0.1), strong_on=range(first, cases, 4)) for first in range(4)
        ]
        structures += decoys(2, polished)
    elif family == "slow-start":
        structures += [better(polished, slow_start=True), *decoys(5, polished)]
    elif family == "leaps":  # most attempts fail, and the rare edit that helps goes a long way
        rare = {"step": 0.4, "failure": 0.55}
        structures = [structure(0.0, polished, **rare), better(polished, **rare)]
        structures += decoys(5, polished, **rare)
    else:
        raise ValueError(f"unknown family {family}")
    lowest = [min(each.limits[case] for each in structures) for case in range(cases)]
    return Landscape(
        tuple(structures), tuple(limit - dice.uniform(0.1, 1.0) for limit in lowest), noise, drift
    )
