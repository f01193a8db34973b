"""Cases of the robustness set on which some kernel was wrong. Its relatives may be wrong there too."""

from harness.core.events import Measurement
from harness.core.records import Verdict
from harness.core.text import one_line
from harness.results.history import History

MOST = 8


def failed_case(verdict: Verdict) -> str:
    """A failure's message starts with its case."""
    return verdict.message.partition(": ")[0]


def hard_cases(history: History, ranking: str, since: float = 0.0) -> tuple[str, ...]:
    """The latest first."""
    failed = (case for case, failure in reversed(_failures(history, ranking)) if failure.time > since)
    return tuple(dict.fromkeys(failed))[:MOST]


def redrawn(history: History, ranking: str, source: str) -> set[str]:
    """The cases that it has passed on many draws, unless a parent or a child has failed them since."""
    doubted = _failed_by_relatives(history, ranking, source)
    return {
        case
        for each in history.measurements(ranking, source)
        for case in each.verdict.redrawn
        if each.time > doubted.get(case, 0.0)
    }


def _failures(history: History, ranking: str) -> list[tuple[str, Measurement]]:
    return [
        (failed_case(each.verdict), each)
        for each in history.events(Measurement)
        if each.verdict.status == "wrong" and each.verdict.stage == "robustness"
        if each.ranking.name == ranking
    ]


def _failed_by_relatives(history: History, ranking: str, source: str) -> dict[str, float]:
    """When last, by case. A child's failure says nothing if another of its parents fails there too."""

    def parents(child: str) -> tuple[str, ...]:
        return record.parents if (record := history.record(ranking, child)) else ()

    failures = _failures(history, ranking)
    failed = {(case, failure.source) for case, failure in failures}
    return {
        case: failure.time
        for case, failure in failures
        if failure.source in parents(source)
        or (source in (others := parents(failure.source)) and failed.isdisjoint((case, id) for id in others))
    }


def doubt_about_leader(history: History, ranking: str) -> str:
    """A warning, if a search ended before it could give the leader a new hard case."""
    if (leader := history.leader(ranking)) is None or leader.is_reference:
        return ""
    verified = max(each.time for each in history.measurements(ranking, leader.id) if each.verdict.verified)
    passed = redrawn(history, ranking, leader.id)
    if not (cases := [name for name in hard_cases(history, ranking, verified) if name not in passed]):
        return ""
    case = one_line(cases[0], 80)
    return f"Another kernel has since failed {case}. The leader may share its fault; a promotion checks."
