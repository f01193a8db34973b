"""Gives verified kernels the cases that other kernels have failed since. Relatives share their faults."""

from collections.abc import Callable
from functools import partial

from harness.core.records import Record
from harness.lab.lab import Lab
from harness.results.hard_cases import redrawn
from harness.results.shape_winners import shape_winners

NEXT_IN_LINE = 4  # the leader, and those that would follow it


def recheck(lab: Lab, report: Callable[[Record], None] = lambda record: None, shapes: bool = True) -> None:
    """Of the leaders and, with `shapes`, the winners that the composer would use. Reports those that fail."""
    tried: set[str] = set()

    def check(source: str, cases: tuple[str, ...]) -> None:
        lab.say(f"Checking {source[:8]} again, on cases that other kernels have failed.")
        lab.measure(lab.archive.source(source), cases)
        if not (record := lab.stored_record(source)).verified:
            report(record)

    while due := {id: cases for id, cases in cases_due(lab, shapes).items() if id not in tried}:
        tried |= due.keys()
        work = [partial(check, *each) for each in due.items()]
        lab.side_by_side(work, at_once=bool(lab.backend_info.target))  # on a GPU, most of it is building


def cases_due(lab: Lab, shapes: bool = True) -> dict[str, tuple[str, ...]]:
    """By source: the hard cases that it has yet to pass on many draws."""
    if not (hard := lab.hard_cases()):
        return {}
    verified = [record for record in lab.records() if record.verified and not record.is_reference]
    due = {}
    for record in [*verified[:NEXT_IN_LINE], *(shape_winners(verified).values() if shapes else ())]:
        passed = redrawn(lab.history(), lab.ranking.name, record.id)
        if lab.measured_here(record.id) and (cases := tuple(name for name in hard if name not in passed)):
            due[record.id] = cases
    return due
