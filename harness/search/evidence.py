"""Gathers what proposers and prompts may know."""

from dataclasses import replace

from harness.archive import Archive
from harness.lab import Lab
from harness.problems.protocol import Problem
from harness.proposing import Evidence
from harness.records import Environment, Ranking
from harness.search.ideas import list_ideas
from harness.search.memory import lessons, steers


def gather_evidence(lab: Lab) -> Evidence:
    evidence = archived_evidence(lab.archive, lab.problem, lab.ranking, lab.rig.environment)
    return replace(evidence, facts=lab.rig.facts, floor_us=lab.rig.floor_us, rules=lab.rules)


def archived_evidence(
    archive: Archive, problem: Problem, ranking: Ranking, environment: Environment | None = None
) -> Evidence:
    """What can be said with no device at hand."""
    history = archive.history()
    if environment is None:
        baseline = history.baseline(ranking.name)
        environment = baseline.verdict.environment if baseline else Environment()
    return Evidence(
        problem=problem,
        ranking=ranking,
        environment=environment,
        facts={},
        floor_us={},
        history=history,
        source=archive.source,
        ideas=list_ideas(history, ranking.name),
        lessons=lessons(history, ranking.problem, environment.architecture),
        steers=steers(history),
    )
