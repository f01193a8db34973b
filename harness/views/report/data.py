"""What the page's scripts draw from. Each bound here is stated on the page when it applies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from harness.history import History
from harness.records import CaseTime, Record
from harness.sources import Source
from harness.text import inert, one_line
from harness.views.plain import diff_text
from harness.views.report.story import Story
from harness.views.tables import standing

HEAT_MAP_ROWS = 14
LINEAGE_NODES = 400
MAX_DIFFS = 2000
MAX_DIFF_CHARACTERS = 40_000
ALL_DIFFS_CHARACTERS = 3_000_000
ALL_TEXTS_CHARACTERS = 4_000_000  # notes and messages; each has an equal share
COMPARED_CHARACTERS = 60_000_000  # bounds the time that the diffs take


def page_data(
    history: History, ranking: str, records: Sequence[Record], story: Story, source: Callable[[str], Source]
) -> dict[str, Any]:
    """`records` are oldest first, and the page names each by its place among them."""
    number = {record.id: place for place, record in enumerate(records)}
    ranked = history.records(ranking)
    rank = {record.id: place for place, record in enumerate(ranked)}
    passed = [record for record in ranked if record.score_us]
    baseline = history.baseline(ranking)
    reference = baseline.verdict.cases if baseline else ()
    cases = list(
        dict.fromkeys(case.name for some in chain([reference], (r.cases for r in ranked)) for case in some)
    )
    champions = _unique(chain(passed[:1], _case_winners(passed), _best_of_each_idea(passed)))
    steps = [step.record for step in story.steps]
    by_id = {record.id: record for record in records}
    notable = _unique(chain(passed[:1], reversed(steps), champions, passed[:20]))
    diffs = _diffs(_unique(chain(notable, _with_ancestors(notable, by_id), ranked)), source)
    share = ALL_TEXTS_CHARACTERS // max(len(records), 1)
    in_run = [number[record.id] for record in records if story.marks and record.time >= story.marks[0].time]
    lineage = _unique(chain(_with_ancestors(notable, by_id), _with_ancestors(reversed(records), by_id)))
    return {
        "cases": [one_line(name, 60) for name in cases],
        "reference": _times(reference, cases),
        "candidates": [
            {
                "id": record.id,
                "rank": rank[record.id],
                "parents": [number[parent] for parent in dict.fromkeys(record.parents) if parent in number],
                "idea": one_line(record.idea, 80),
                "origin": one_line(record.origin, 20),
                "standing": one_line(standing(record), 20),
                "score": _rounded(record.score_us),
                "speedup": _rounded(record.speedup),
                "times": _times(record.cases, cases),
                "note": _cut(record.note, share),
                "message": _cut(record.message, share),
                "diff": diffs.get(record.id),
            }
            for record in records
        ],
        "diffCount": len(diffs),
        "leader": number[story.leader.id] if story.leader else None,
        "steps": [number[record.id] for record in steps],
        "breakthroughs": [number[step.record.id] for step in story.breakthroughs],
        "runStart": in_run[0] if in_run else None,
        "heatMap": [
            number[record.id]
            for record in sorted(_unique(chain(champions, passed))[:HEAT_MAP_ROWS], key=lambda r: rank[r.id])
        ],
        "lineage": sorted(number[record.id] for record in lineage[:LINEAGE_NODES]),
    }


def _unique(records: Iterable[Record]) -> list[Record]:
    return list({record.id: record for record in records}.values())


def _best_of_each_idea(ranked: Sequence[Record]) -> Iterable[Record]:
    best: dict[str, Record] = {}
    for record in ranked:
        best.setdefault(record.idea, record)
    return best.values()


def _case_winners(ranked: Sequence[Record]) -> Iterable[Record]:
    best: dict[str, tuple[float, Record]] = {}
    for record in ranked:
        for case in record.cases if record.verified else ():
            if case.name not in best or case.us < best[case.name][0]:
                best[case.name] = case.us, record
    return (record for _, record in best.values())


def _with_ancestors(records: Iterable[Record], by_id: Mapping[str, Record]) -> Iterator[Record]:
    seen: set[str] = set()
    for record in records:
        waiting = [record]
        while waiting:
            if (next_one := waiting.pop()).id not in seen:
                seen.add(next_one.id)
                yield next_one
                waiting += [by_id[parent] for parent in reversed(next_one.parents) if parent in by_id]


def _diffs(records: Sequence[Record], source: Callable[[str], Source]) -> dict[str, str]:
    """Against the first parent, for as many of `records` as the bounds allow."""
    read = lru_cache(maxsize=64)(source)
    diffs = {}
    embedded = compared = 0
    for record in records[:MAX_DIFFS]:
        if embedded > ALL_DIFFS_CHARACTERS or compared > COMPARED_CHARACTERS:
            break
        new = read(record.id)
        diff = diff_text(read(record.parents[0]) if record.parents else None, new)
        diffs[record.id] = _cut(diff, MAX_DIFF_CHARACTERS)
        embedded += len(diffs[record.id])
        compared += sum(map(len, new.files.values()))
    return diffs


def _cut(text: str, length: int) -> str:
    ending = "\n… cut here. `harness show` has the rest." if len(text) > length else ""
    return inert(text[:length]) + ending


def _times(measured: Sequence[CaseTime], cases: Sequence[str]) -> list[float | None]:
    by_name = {case.name: case.us for case in measured if case.us > 0}
    return [_rounded(by_name.get(name)) for name in cases] if by_name else []


def _rounded(value: float | None) -> float | None:
    """To more digits than the page shows, so that it shows what the leaderboard does."""
    return None if value is None else round(value, 4) or value
