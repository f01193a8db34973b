"""The one simulated proposer that every method drives. It has no memory, and never knows who is asking."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.sampler.landscapes import Landscape

# What it does when asked for each thing. Like a model, it does not always do as it is told.
OUTCOMES = {
    "edit": {"edit": 0.8, "rewrite": 0.05, "cross": 0.1, "tidy": 0.05},
    "rewrite": {"edit": 0.2, "rewrite": 0.8},
    "cross": {"edit": 0.2, "cross": 0.8},
    "tidy": {"edit": 0.2, "tidy": 0.8},
}
GOOD_EDIT = 0.55  # the chance that an edit which works also helps
TOUCHED = 3  # cases that an edit is aimed at
SPILL = 0.3  # the share of its effect that reaches the other cases of the same structure
CLUTTER = 0.005  # each edit in a kernel's past adds this to the chance of failure, up to 0.25
ALIAS = 0.3  # the chance that a structure which it has written before gets a new name
UNANNOUNCED = 0.5  # the chance that a rewrite which nobody asked for keeps the old idea's name


@dataclass(frozen=True)
class Kernel:
    """A method may read the first group of fields. The second is the hidden truth."""

    id: str
    new_idea: str  # the name that the proposer gave it, if it says that the structure is another
    text: str
    measured: tuple[float, ...] | None  # log times; None if it failed

    structures: tuple[int, ...]  # per case
    excess: tuple[float, ...]
    clutter: float
    truth: tuple[float, ...]

    @property
    def score(self) -> float:
        return sum(self.measured) / len(self.measured) if self.measured else math.inf

    @property
    def speedup(self) -> float:
        return math.exp(-self.score)


class Proposer:
    def __init__(self, landscape: Landscape, seed: int) -> None:
        self.landscape = landscape
        self.kernels: dict[str, Kernel] = {}
        self._dice = random.Random(f"proposer/{seed}")
        self._cases = range(len(landscape.floors))
        self.seed = self._measure([0 for _ in self._cases], landscape.structures[0].excess, 0, "s0", True)

    def propose(
        self, parent: Kernel, request: str = "edit", context: Sequence[Kernel] = (), aim: Sequence[int] = ()
    ) -> Kernel:
        """One attempt. `context` holds the other kernels that its prompt would show."""
        dice = self._dice
        (outcome,) = dice.choices(list(OUTCOMES[request]), list(OUTCOMES[request].values()))
        structures, excess, clutter, name = (
            list(parent.structures),
            list(parent.excess),
            parent.clutter + 1,
            "",
        )
        donors = [other for other in context if other.measured and self._worth_taking(parent, other)]
        if outcome == "rewrite":
            others = [index for index in range(len(self.landscape.structures)) if set(structures) != {index}]
            chosen = dice.choice(others)
            structures = [chosen for _ in self._cases]
            excess, clutter = list(self.landscape.structures[chosen].excess), 0
            name = f"s{chosen}-{len(self.kernels)}" if dice.random() < ALIAS else f"s{chosen}"
            if request != "rewrite" and dice.random() < UNANNOUNCED:
                name = ""
        elif outcome == "cross" and donors:
            donor = dice.choice(donors)
            for case in self._worth_taking(parent, donor):
                structures[case], excess[case] = donor.structures[case], donor.excess[case]
        elif outcome == "tidy":
            clutter = 0.3 * parent.clutter
        else:
            self._edit(structures, excess, list(aim)[:TOUCHED] or dice.sample(self._cases, TOUCHED))
        failure = max(self.landscape.structures[index].failure for index in structures)
        works = dice.random() > failure + min(CLUTTER * clutter, 0.25)
        return self._measure(structures, excess, clutter, name, works)

    def _worth_taking(self, parent: Kernel, donor: Kernel) -> list[int]:
        return [case for case in self._cases if donor.truth[case] < parent.truth[case] - 0.03]

    def _edit(self, structures: list[int], excess: list[float], touched: Sequence[int]) -> None:
        helps, size = self._dice.random() < GOOD_EDIT, self._dice.expovariate(1.0)
        reached = {structures[case] for case in touched}
        for case in self._cases:
            structure = self.landscape.structures[structures[case]]
            share = 1.0 if case in touched else SPILL * (structures[case] in reached)
            if structure.slow_start and excess[case] > 0.9 * structure.excess[case] and helps:
                share /= 4
            if helps:
                excess[case] *= math.exp(-structure.step * size * share)
            else:
                excess[case] += 0.08 * size * share

    def _measure(
        self, structures: Sequence[int], excess: Sequence[float], clutter: float, name: str, works: bool
    ) -> Kernel:
        landscape, dice = self.landscape, self._dice
        truth = tuple(
            landscape.structures[structures[case]].limits[case] + excess[case] for case in self._cases
        )
        drift = dice.gauss(0, landscape.drift)
        measured = tuple(value + drift + dice.gauss(0, landscape.noise) for value in truth)
        # Structures differ in length and letters, so that a measure of textual diversity can tell them apart.
        text = "".join(
            f"{chr(97 + index) * 6} = {index}\n" * landscape.structures[index].lines
            for index in sorted(set(structures))
        )
        kernel = Kernel(
            id=f"{len(self.kernels):016x}",
            new_idea=name,
            text=text + "edit = 1\n" * int(clutter / 2) + f"# {len(self.kernels)}\n",
            measured=measured if works else None,
            structures=tuple(structures),
            excess=tuple(excess),
            clutter=clutter,
            truth=truth,
        )
        self.kernels[kernel.id] = kernel
        return kernel
