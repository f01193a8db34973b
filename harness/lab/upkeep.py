"""Brings an archive to where a search can rely on it: seeded, finished, and measured on this machine."""

from collections.abc import Callable, Sequence
from pathlib import Path

from harness.lab.lab import Lab, Proposal
from harness.records import Record
from harness.sources import ENTRY_FILE, Source, is_ignored
from harness.standings import shape_winners

LEADERS_TO_REMEASURE = 3
IDEAS_TO_REMEASURE = 10
MAX_INCONCLUSIVE = 3
CLEAR_SPEEDUP = 2.0

Report = Callable[[Record], None]


def read_seeds(paths: Sequence[Path]) -> list[Proposal]:
    return [
        Proposal(Source.read(path), "seed", idea=_idea_of(path), note=f"Seed from {path.resolve().name}.")
        for path in paths
    ]


def default_seeds(lab: Lab) -> list[Proposal]:
    """The problem's seeds that suit the device, and whatever else the workspace's seed_kernels/ holds."""
    own, packaged = lab.workspace.search_path("seed_kernels")
    seeds = [
        Proposal(
            seed.source or Source.read((own if (own / seed.name).exists() else packaged) / seed.name),
            "seed",
            idea=seed.idea,
            note=seed.note,
        )
        for seed in lab.problem.seeds()
        if lab.ranking.device_type in seed.device_types
        and (not seed.architectures or lab.rig.environment.architecture in seed.architectures)
    ]
    extra = [
        path
        for path in sorted(own.glob("*"))
        if not is_ignored(path.name)
        and not (packaged / path.name).exists()
        and (path.suffix == ".py" or (path / ENTRY_FILE).exists())
    ]
    reference = Proposal(lab.problem.reference(), "seed", idea="reference", note="The problem's reference.")
    return (seeds or [reference]) + read_seeds(extra)


def prepare(lab: Lab, seeds: Sequence[Proposal], report: Report) -> None:
    lab.ensure_baseline()
    for seed in seeds:
        if not any(attempt.ranking == lab.ranking for attempt in lab.history().attempts(seed.source.id)):
            lab.store(seed)
        if not lab.measured_here(seed.source.id):
            lab.say(f"Evaluating the seed {seed.idea}.")
            lab.measure(seed.source, verify=lab.stored_record(seed.source.id).verified)
    refresh(lab, report)
    for record in lab.records():
        if record.status in ("pending", "inconclusive") and _tries(lab, record.id) < MAX_INCONCLUSIVE:
            lab.say(f"Finishing {record.id[:8]}, which has no verdict yet.")
            lab.measure(lab.archive.source(record.id))
            report(lab.stored_record(record.id))
    _seat_reference_if_close(lab)
    # Fastest first, so that no time goes into verifying a seed that the next one beats.
    _contend(lab, [*_worth_measuring(lab, LEADERS_TO_REMEASURE), *(seed.source.id for seed in seeds)])
    for seed in seeds:
        report(lab.stored_record(seed.source.id))


def _seat_reference_if_close(lab: Lab) -> None:
    """The first leader meets nobody, so a seed must not pass the reference on a timing that may be noise."""
    speedups = [record.speedup or 0.0 for record in lab.records()]
    if lab.leader() is None and max(speedups, default=0.0) < CLEAR_SPEEDUP:
        lab.contend(lab.problem.reference())


def refresh(lab: Lab, report: Report = lambda record: None) -> None:
    """Measures the leaders that were last measured elsewhere, with another toolchain or older checks."""
    stale = [
        source for source in _worth_measuring(lab, LEADERS_TO_REMEASURE) if not lab.measured_here(source)
    ]
    _measure_again(lab, stale, report)


def remeasure(lab: Lab, top: int, report: Report) -> list[Record]:
    """Measures the leaders and each idea's best, here and now."""
    sources = _worth_measuring(lab, top)
    if sources:
        lab.ensure_baseline()
        _measure_again(lab, sources, report)
    return [record for record in lab.records() if record.id in sources]


def _measure_again(lab: Lab, sources: Sequence[str], report: Report) -> None:
    def measure(source: str) -> bool:
        lab.say(f"Measuring {source[:8]} here.")
        known = lab.record(source)
        verdict = lab.measure(lab.archive.source(source), verify=bool(known and known.verified))
        report(lab.stored_record(source))
        return verdict.status != "inconclusive"

    for source in sources:
        measure(source)
    while (leader := lab.leader()) and not lab.measured_here(leader.id, verified=True) and measure(leader.id):
        pass
    _contend(lab, sources)


def _contend(lab: Lab, sources: Sequence[str]) -> None:
    for record in lab.records():
        if record.id in sources and lab.measured_here(record.id):
            lab.contend(lab.archive.source(record.id))


def _worth_measuring(lab: Lab, top: int) -> list[str]:
    """In each ranking of this problem: the first few, the winner of each shape, and each idea's best."""
    history, chosen = lab.history(), []
    for ranking in history.rankings():
        # A GPU kernel has nothing to show on a CPU.
        if ranking.problem != lab.ranking.problem or ranking.device_type != lab.ranking.device_type:
            continue
        passed = [record for record in history.records(ranking.name) if record.status == "ok"]
        best_of_idea: dict[str, Record] = {}
        for record in passed:
            best_of_idea.setdefault(record.idea, record)
        chosen += passed[:top] + list(shape_winners(passed).values())
        chosen += list(best_of_idea.values())[:IDEAS_TO_REMEASURE]
    return list(dict.fromkeys(record.id for record in chosen))


def _tries(lab: Lab, source: str) -> int:
    return len(lab.history().measurements(lab.ranking.name, source))


def _idea_of(path: Path) -> str:
    path = path.resolve()
    return (path.parent if path.name == ENTRY_FILE else path).stem.replace("_", "-")
