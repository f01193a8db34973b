"""A SIMULATION that compares ways of choosing what to try next. docs/method.md has the results.

python -m benchmarks.sampler                       # ours, greedy and restarts
python -m benchmarks.sampler openevolve shinka     # needs: pip install openevolve shinka-evolve
python -m benchmarks.sampler ours ablations
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from benchmarks.sampler import baselines
from benchmarks.sampler.landscapes import FAMILIES, make_landscape
from benchmarks.sampler.ours import ABLATIONS, ours
from benchmarks.sampler.proposer import Proposer

METHODS = {
    "ours": ours,
    "greedy": baselines.greedy,
    "restarts": baselines.restarts,
    "openevolve": baselines.openevolve,
    "shinka": baselines.shinka,
    **ABLATIONS,
}
REPORT_STREAMS = 1_000_000  # added to the proposer's seed, so that its luck is not the luck of tuning


@dataclass(frozen=True)
class Run:
    gain: float  # the true log speedup of the kernel that measured fastest
    reached_at: float  # the attempt at which that kernel first lay in the better basin


def simulate(method, split: str, family: str, seed: int, attempts: int) -> Run:
    landscape = make_landscape(split, family, seed)
    proposer = Proposer(landscape, seed + REPORT_STREAMS * (split == "report"))
    best, reached_at = proposer.seed, math.inf
    with closing(method(proposer, seed)) as kernels:
        for attempt, kernel in enumerate(itertools.islice(kernels, attempts), 1):
            best = min(best, kernel, key=lambda each: each.score)
            if statistics.fmean(best.truth) < landscape.better_basin:
                reached_at = min(reached_at, attempt)
    if len(proposer.kernels) != attempts + 1:
        raise RuntimeError(f"{len(proposer.kernels) - 1} attempts were made instead of {attempts}")
    return Run(-statistics.fmean(best.truth), reached_at)


def speedup(runs: Sequence[Run]) -> str:
    """The geometric mean, and its standard error."""
    gains = [run.gain for run in runs]
    mean = math.exp(statistics.fmean(gains))
    return f"{mean:.2f} ±{mean * statistics.stdev(gains) / math.sqrt(len(gains)):.2f}"


def row(name: str, method, split: str, seeds: int, attempts: int) -> str:
    runs = {
        family: [simulate(method, split, family, seed, attempts) for seed in range(seeds)]
        for family in FAMILIES[split]
    }
    overall = math.exp(statistics.fmean(run.gain for each in runs.values() for run in each))
    arrivals = [run.reached_at for run in runs["deceptive"]]
    median = statistics.median(arrivals)
    cells = [
        name,
        *map(speedup, runs.values()),
        f"{overall:.2f}",
        f"{sum(map(math.isfinite, arrivals))}/{seeds}",
        f"{median:.0f}" if math.isfinite(median) else f">{attempts}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=["ours", "greedy", "restarts"], help=", ".join(METHODS))
    parser.add_argument("--split", choices=FAMILIES, default="held-out")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--attempts", type=int, default=200)
    options = parser.parse_args()
    names = [each for name in options.methods for each in (ABLATIONS if name == "ablations" else [name])]
    if unknown := [name for name in names if name not in METHODS]:
        parser.error(f"no method is named {unknown[0]}; choose from {', '.join(METHODS)} and ablations")
    if options.seeds < 2 or options.attempts < 1:
        parser.error("give at least two seeds and one attempt")

    print(f"Simulation, {options.split} landscapes: {options.seeds} seeds, {options.attempts} attempts.")
    print("True speedup over the seed; then deceptive runs in the better basin, and their median attempts.\n")
    columns = ["method", *FAMILIES[options.split], "all", "reached", "attempts"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name in names:
        try:
            print(row(name, METHODS[name], options.split, options.seeds, options.attempts), flush=True)
        except ModuleNotFoundError as error:
            parser.exit(2, f"{name} needs {error.name}. Install openevolve and shinka-evolve with pip.\n")


if __name__ == "__main__":
    main()
