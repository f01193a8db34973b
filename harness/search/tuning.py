"""One candidate's tuning, outside a search."""

from collections.abc import Sequence
from dataclasses import replace

from harness.lab import Lab
from harness.lab.upkeep import refresh
from harness.progress import Display
from harness.records import Record
from harness.search.desk import carry_out
from harness.search.evidence import gather_evidence
from harness.search.run import Run
from harness.search.tuner import Tuner


def tune_candidate(lab: Lab, source: str, cases: Sequence[str], seed: int, display: Display) -> Record:
    """The best of the candidate and its variants."""
    run, tuner = Run(lab, {}, display), Tuner(seed, lab.match_cases(cases))
    lab.ensure_baseline()
    refresh(lab)
    start = lab.judge(lab.archive.source(source))
    if start.status != "ok":
        return start
    assignment = replace(tuner.assignment_for(source, gather_evidence(lab)), proposer=tuner.name)
    lab.archive.append(assignment)
    carry_out(run, tuner, assignment, "tuner", tuner.name)
    root = (
        start.parents[0] if start.origin == "tuner" and start.parents else source
    )  # a trial's siblings count
    return next(
        record
        for record in lab.records()
        if record.id in (source, root) or (record.origin == "tuner" and record.parents == (root,))
    )
