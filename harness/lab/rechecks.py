"""Gives verified kernels the cases that other kernels have failed since. Relatives share their faults."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.core.compositions import route_for, split
from harness.core.records import Record, Verdict
from harness.lab.lab import Lab
from harness.results.hard_cases import failed_case, redrawn
from harness.results.shape_winners import shape_winners

NEXT_IN_LINE = 4  # the leader, and those that would follow it


def recheck(lab: Lab, report: Callable[[Record], None] = lambda record: None, shapes: bool = True) -> None:
    """Of the leaders and, with `shapes`, the winners that the composer would use. Reports those that fail."""
    for part, verdict in failures_of_parts(lab).items():
        lab.store_verdict(part, verdict)
        report(lab.stored_record(part))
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


def failures_of_parts(lab: Lab) -> dict[str, Verdict]:
    """By source: what a part that still stands got wrong in a composition, on a timed case.

    Only if the composition had passed that case before. Parts that disturb each other fail at once.
    """
    found = {}
    for record in lab.records():
        if (record.origin, record.status) != ("composer", "wrong"):
            continue
        verdicts = [each.verdict for each in lab.history().measurements(lab.ranking.name, record.id)]
        failure = next(verdict for verdict in verdicts if verdict.status == "wrong")
        passed = {case.name: case.shape for each in verdicts if each.status == "ok" for case in each.cases}
        shape = passed.get(failed_case(failure))
        if shape and (routes := split(lab.archive.source(record.id))):
            part = lab.record(route_for(routes, shape).source.id)
            if part and part.status == "ok":
                message = f"{failure.message}\nIt ran there as a part of {record.id[:8]}."
                found[part.id] = replace(failure, message=message, cases=(), device_seconds=0.0)
    return found
