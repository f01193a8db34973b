"""Cases of the robustness set on which some kernel was wrong. Its relatives may be wrong there too."""

from harness.core.events import Measurement
from harness.core.text import one_line
from harness.results.history import History

MOST = 8


def hard_cases(history: History, ranking: str, since: float = 0.0) -> tuple[str, ...]:
    """The latest first. A failure's message starts with its case."""
    failed = (
        each.verdict.message.partition(": ")[0]
        for each in reversed(history.events(Measurement))
        if each.verdict.status == "wrong" and each.verdict.stage == "robustness"
        if each.ranking.name == ranking and each.time > since
    )
    return tuple(dict.fromkeys(failed))[:MOST]


def redrawn(history: History, ranking: str, source: str) -> set[str]:
    """The cases that it has passed on many draws."""
    return {name for each in history.measurements(ranking, source) for name in each.verdict.redrawn}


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
