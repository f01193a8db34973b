"""Gives shapes to the kernels that a user has chosen, whether or not each is the fastest there."""

from collections.abc import Sequence

from harness.core.compositions import Part, is_routable, parts_of, route_for
from harness.core.records import Record
from harness.core.sources import Source
from harness.errors import UsageError
from harness.problems.matching import match_timed


def routes_of(base: Source, choices: Sequence[tuple[str, Record, Source]]) -> dict[str, Part]:
    """Each choice takes the shapes of its timed cases whose names hold the text. A later one wins."""
    routes = parts_of(base)
    for text, record, source in choices:
        if record.status != "ok":
            raise UsageError(
                "not_ok", f"{record.id[:8]} is {record.status}. Choose a kernel that has passed."
            )
        shapes = {case.name: case.shape for case in record.cases}
        for name in match_timed([text], list(shapes)):
            if not is_routable(shapes[name]):
                raise UsageError("unknown_case", f"{name} has no tensor, so no shape to choose a kernel by.")
            routes[shapes[name]] = route_for(parts_of(source), shapes[name])
    return routes
