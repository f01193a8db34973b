"""Joins the kernels that a user has chosen, whether or not each is the fastest on its shapes."""

from collections.abc import Sequence

from harness.core.compositions import OTHER_SHAPES, Part, is_routable, join, route_for, split
from harness.core.records import Record
from harness.core.sources import Source
from harness.errors import UsageError
from harness.problems.matching import match_timed


def compose(base: Source, choices: Sequence[tuple[str, Record, Source]]) -> Source:
    """Each choice takes the shapes of its timed cases whose names hold the text. A later one wins."""
    routes = _routes(base)
    for text, record, source in choices:
        if record.status != "ok":
            raise UsageError(
                "not_ok", f"{record.id[:8]} is {record.status}. Choose a kernel that has passed."
            )
        shapes = {case.name: case.shape for case in record.cases}
        for name in match_timed([text], list(shapes)):
            if not is_routable(shapes[name]):
                raise UsageError("unknown_case", f"{name} has no tensor, so no shape to choose a kernel by.")
            routes[shapes[name]] = route_for(_routes(source), shapes[name])
    return join(routes)


def _routes(source: Source) -> dict[str, Part]:
    """A composition is taken apart, so that none is nested."""
    return split(source) or {OTHER_SHAPES: Part(f"part_{source.id[:8]}", source)}
