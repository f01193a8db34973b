"""Results as tables and lines for a terminal."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from harness.core.events import Comparison
from harness.core.records import Ranking, Record
from harness.core.statuses import PASSED
from harness.core.text import inert, one_line, times
from harness.proposers import Idea
from harness.results.hard_cases import doubt_about_leader
from harness.results.history import History
from harness.results.leaderboard import latest_complete
from harness.results.scoring import score_us
from harness.results.speedups import BASELINES, is_unpaired, short_speedup, speedup_phrases, tf32_in_words
from harness.results.spending import Spending
from harness.views.conversation import closing_note, lessons_from
from harness.views.credit import descendants_of, rests_on_a_submission
from harness.views.terminal import ByWidth, candidates, dollars, duration, microseconds

SHORT_ID = 8
MAX_ANCESTORS = 8
LEAST_NOTE_WIDTH = 16
WIDE = 110  # columns from which prose fits beside the figures
_ENDINGS = {
    "exhausted": "the tuner and the composer have nothing left to try",
    "stop": "it was asked to stop",
    "interrupted": "it was interrupted; `harness search --resume` continues it",
    "error": "of an error",
    "hours": "its time was up",
    "target_us": "it reached its target",
}


def table(*headers: str, right: Iterable[str] = (), loose: Iterable[str] = ()) -> Table:
    """On a narrow terminal only the `loose` columns give way."""
    columns = [
        Column(
            header,
            justify="right" if header in right else "left",
            no_wrap=header not in loose,
            overflow="fold",
        )
        for header in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def standing(record: Record) -> str:
    return record.status if record.status != "ok" else "verified" if record.verified else "provisional"


def result_line(record: Record, leads: bool = False) -> str:
    if record.score_us:
        detail = f"{microseconds(record.score_us)} µs {short_speedup(record)}"
    elif record.status == "partial" and record.cases:
        detail = ", ".join(f"{case.name} {microseconds(case.us)} µs" for case in record.cases)
    else:
        detail = record.message
    if record.origin == "tuner":  # its trials differ in nothing else
        detail = f"{one_line(record.note, 70)} {detail}"
    state, origin, idea = (one_line(text, 24) for text in (standing(record), record.origin, record.idea))
    columns = f"{record.id[:SHORT_ID]}  {state:<12} {origin:<9} {idea:<18}"
    return f"{columns} {one_line(detail, 110)}{'  <- best' if leads else ''}"


def headline(record: Record) -> str:
    score = f"{microseconds(record.score_us)} µs"
    return "  ".join(
        filter(None, [score, short_speedup(record), record.id[:SHORT_ID], one_line(record.idea)])
    )


def leaderboard_view(history: History, ranking: Ranking, records: Sequence[Record]) -> RenderableType:
    leader = history.leader(ranking.name)
    imported = {record.id for record in records if history.is_imported(record)}
    marked = imported if len(imported) < len(records) else set()
    rows = ByWidth(lambda width: _ranked(records, leader, marked, width))
    title = Text(
        one_line(f"{ranking.problem} on {ranking.device}, {ranking.contract} contract"), style="bold"
    )
    remarks = _remarks(history, ranking, records, leader)
    findings = map(Text, _leaders_speedups(leader) if leader else ())
    return Group(title, rows, *findings, *(Text(one_line(remark), style="dim") for remark in remarks))


def _leaders_speedups(leader: Record) -> Iterable[str]:
    if leader.paired or leader.compile_failure:
        yield f"The leader: {'; '.join(speedup_phrases(leader))}."


def _bounds(record: Record) -> str:
    paired = {words: record.paired[name] for name, words in BASELINES.items() if name in record.paired}
    return "\n".join(
        f"{times(each.low)} to {times(each.high)} over {words}" for words, each in paired.items()
    )


def _ranked(records: Sequence[Record], leader: Record | None, marked: set[str], width: int) -> Table:
    """One line for each candidate. The note gets the room that is left, if there is enough."""
    headers = ("#", "id", "µs", "speedup", "status", "idea", *(("origin",) if width >= WIDE else ()))
    lines = [
        (
            str(place) if record.status == "ok" else "",
            record.id[:SHORT_ID],
            microseconds(record.score_us),
            short_speedup(record),
            one_line(standing(record)) + "*" * (record.id in marked),
            one_line(record.idea, 24),
            one_line(record.origin),
        )[: len(headers)]
        for place, record in enumerate(records, 1)
    ]
    room = width - sum(max(map(cell_len, column)) + 2 for column in zip(headers, *lines, strict=True))
    rows = table(*headers, right=("#", "µs", "speedup"), loose=("idea",))
    if with_notes := room >= LEAST_NOTE_WIDTH:
        rows.add_column("note", no_wrap=True, overflow="ellipsis", max_width=room)
    for record, line in zip(records, lines, strict=True):
        note = one_line(record.note if record.status in PASSED else record.message, width)
        style = "bold" if record is leader else "" if record.status == "ok" else "dim"
        rows.add_row(*line, *([note] if with_notes else []), style=style)
    return rows


def _remarks(
    history: History, ranking: Ranking, shown: Sequence[Record], leader: Record | None
) -> Iterable[str]:
    passed = [record for record in shown if record.score_us]
    if (total := len(history.records(ranking.name))) > len(shown):
        yield f"{len(shown)} of {candidates(total)}. `harness leaderboard --all` lists every one."
    if doubt := doubt_about_leader(history, ranking.name):
        yield doubt
    if any(map(is_unpaired, passed)):
        yield "~ A ratio of single timings, which noise can move."
    if leader and is_unpaired(leader):
        yield "The leader has not been paired with the reference yet. `harness remeasure` does that."
    if leader and leader.tf32 and ranking.device_type == "cuda":
        yield tf32_in_words(leader.tf32)
    if any(not record.verified for record in passed):
        yield "Provisional: passed the tests and the timed cases, but has not run the robustness set."
    if imported := sum(map(history.is_imported, shown)):
        which = "* Imported" if imported < len(shown) else "These results are imported"
        yield f"{which}: measured in another workspace. `harness remeasure` measures the leaders here."
    baseline = history.baseline(ranking.name)
    if baseline and history.is_imported(baseline) and not all(map(history.is_imported, passed)):
        yield "The speedups are over an imported time of the reference."
    if leader and any((record.score_us or 0) < (leader.score_us or 0) for record in passed):
        yield "A lower score takes the lead only by winning a paired measurement."
    if ranking.device_type == "cpu":
        yield "These are CPU timings. They say nothing about a GPU."
    if baseline and leader and leader.id == baseline.source:
        yield "The reference leads: no candidate is measurably faster than it."
    if any(not record.confinement for record in passed):
        yield "Some of these ran outside the sandbox."
    if others := [other.name for other in history.rankings() if other != ranking]:
        yield f"Other rankings (--ranking): {'; '.join(others)}"


def record_view(record: Record, history: History | None = None) -> RenderableType:
    leader = history.leader(record.ranking) if history else None
    facts = {
        "id": record.id,
        "status": standing(record) + (f", at the {record.stage} stage" if record.stage else ""),
        "leader": "" if not leader else "this one" if leader.id == record.id else headline(leader),
        "score": f"{microseconds(record.score_us)} µs" if record.score_us else "",
        "speedup": "\n".join(speedup_phrases(record)),
        "95% bounds": _bounds(record),
        "TF32": tf32_in_words(record.tf32),
        "torch.compile": one_line(record.compile_failure, 500),
        "measured": _elsewhere(history, record) if history and history.is_imported(record) else "",
        "ranking": record.ranking,
        "idea": record.idea,
        "origin": record.origin,
        "parents": " ".join(record.parents),
        "lineage": " <- ".join(_ancestors(history, record)) if history and record.parents else "",
        "paired": _last_comparison(history, record) if history else "",
        "limits used": ", ".join(f"{name} {share:.1%}" for name, share in record.limit_shares.items()),
        "note": record.note,
        "closing note": closing_note(history, record.id) if history else "",
        "lessons": "\n".join(lessons_from(history, record.id)) if history else "",
    }
    parts: list[RenderableType] = [facts_view(facts)]
    if record.cases:
        cases = table("case", "µs", "±", "passes", right=("µs", "±", "passes"))
        for case in record.cases:
            cases.add_row(
                one_line(case.name), microseconds(case.us), microseconds(case.stderr_us), str(case.passes)
            )
        parts += ["", cases]
    if record.message:
        parts += ["", Text(inert(record.message), overflow="ignore", no_wrap=True)]
    return Group(*parts)


def facts_view(facts: Mapping[str, str]) -> Table:
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in facts.items():
        if value:
            grid.add_row(one_line(name), inert(value))
    return grid


def _elsewhere(history: History, record: Record) -> str:
    own = [each for each in history.measurements(record.ranking, record.id) if not history.is_imported(each)]
    if (latest := latest_complete(own)) is None:
        return "in another workspace"
    us = score_us(latest.verdict)
    here = f"took {microseconds(us)} µs" if us else f"ended as {latest.verdict.status}"
    return f"in another workspace; here it {here}"


def _ancestors(history: History, record: Record) -> list[str]:
    line, parents = [record.id[:SHORT_ID]], record.parents
    while parents and len(line) <= MAX_ANCESTORS:
        line.append(parents[0][:SHORT_ID])
        parent = history.record(record.ranking, parents[0])
        parents = parent.parents if parent else ()
    return line + (["…"] if parents else [])


def _last_comparison(history: History, record: Record) -> str:
    for pair in reversed(history.events(Comparison)):
        if pair.challenger == record.id and pair.ranking.name == record.ranking:
            outcome = f"{'a gain' if pair.gain else 'no measurable gain'} (p = {pair.p_value:.2g})"
            return f"{pair.ratio:.3f} of the time of {pair.incumbent[:SHORT_ID]}: {outcome}"
    return ""


def describe_limits(limits: Mapping[str, float]) -> str:
    forms: dict[str, Callable[[float], str]] = {
        "hours": lambda hours: duration(hours * 3600),
        "max_candidates": candidates,
        "budget_usd": "${:,.2f}".format,
        "max_tokens": "{:,.0f} tokens".format,
        "gpu_minutes": "{:g} min on the device".format,
        "target_us": "a score of {:,g} µs".format,
    }
    return ", ".join(forms.get(name, "{:g}".format)(value) for name, value in limits.items())


def describe_spending(spent: Spending) -> str:
    parts = [
        duration(spent.seconds),
        candidates(spent.candidates),
        f"{duration(spent.device_seconds)} on the device",
    ]
    return ", ".join(filter(None, [*parts, describe_cost(spent)]))


def describe_cost(spent: Spending) -> str:
    """Empty if no model was called."""
    money = dollars(spent.usd) if spent.usd else ""
    if spent.estimated_usd:
        money += f" (of which {dollars(spent.estimated_usd)} is an estimate)"
    doubts = {"at an unknown price": spent.unpriced_tokens, "estimated": spent.estimated_tokens}
    remark = ", ".join(f"{count:,} {doubt}" for doubt, count in doubts.items() if count)
    tokens = f"{spent.tokens:,} tokens" + (f" ({remark})" if remark else "") if spent.tokens else ""
    return ", ".join(filter(None, [money, tokens]))


def summary_view(history: History, ranking: Ranking, stopped: str, spent: Spending) -> RenderableType:
    records = history.records(ranking.name)
    passed = [record for record in records if record.status == "ok"]
    why = _ENDINGS.get(stopped, f"it reached --{stopped.replace('_', '-')}")
    lines = [
        *_gains_over_seeds(history, records),
        f"The search ended because {why}. It used {describe_spending(spent)}.",
    ]
    if leader := history.leader(ranking.name):
        lines.append(f"`harness promote` writes {leader.id[:SHORT_ID]} to submission.py.")
    return Group(leaderboard_view(history, ranking, passed[:10] or records[:10]), "", *map(one_line, lines))


def _gains_over_seeds(history: History, records: Sequence[Record]) -> Iterable[str]:
    """`records` are ranked, the leader first."""
    passed = [record for record in records if record.status == "ok"]
    for seed in (record for record in passed if record.origin == "seed"):
        descendants = descendants_of(seed.id, records)
        family = [
            record
            for record in passed
            if record.id in descendants
            or (record.idea == seed.idea and record.origin not in ("seed", "composer"))
        ]
        if not (family and seed.score_us and (best := family[0]).score_us):
            continue
        if best.score_us < seed.score_us:
            helped = ", with submitted work" if rests_on_a_submission(history, best) else ""
            yield (
                f"{seed.idea}: from {microseconds(seed.score_us)} µs as a seed "
                f"to {microseconds(best.score_us)} µs in "
                f"{best.id[:SHORT_ID]} ({times(seed.score_us / best.score_us)} in single timings, "
                f"{standing(best)}){helped}."
            )
        elif best == history.leader(best.ranking):
            yield f"{seed.idea}: its variant {best.id[:SHORT_ID]} leads, though its score is no lower."
        else:
            yield f"{seed.idea}: no variant was faster than the seed."


def ideas_view(ideas: Sequence[Idea]) -> RenderableType:
    return ByWidth(lambda width: ideas_table(ideas) if width >= WIDE else _ideas_stacked(ideas))


def _ideas_stacked(ideas: Sequence[Idea]) -> RenderableType:
    prose = {
        one_line(idea.name, 32): f"{one_line(idea.hypothesis, 200)}\n{one_line(idea.reason, 200)}".strip()
        for idea in ideas
    }
    return Group(ideas_table(ideas, brief=True), "", facts_view(prose))


def ideas_table(ideas: Sequence[Idea], brief: bool = False) -> Table:
    prose = () if brief else ("hypothesis", "next")
    figures = ("tries", "tuned", "µs")
    rows = table("idea", "state", *figures, "best", *prose, right=figures, loose=prose or ("idea",))
    for idea in ideas:
        rows.add_row(
            one_line(idea.name, 32),
            idea.state + (", pinned" if idea.pinned else ""),
            str(idea.attempts),
            str(idea.tuner_trials or ""),
            microseconds(idea.score_us),
            idea.best[:SHORT_ID],
            *(() if brief else (one_line(idea.hypothesis, 200), one_line(idea.reason, 200))),
            style="dim" if idea.state == "retired" else "",
        )
    return rows


def checks_view(checks: Iterable[tuple[str, bool, bool, str]]) -> Table:
    """Each is (name, ok, required, detail)."""
    rows = table("check", "", "detail", loose=("detail",))
    for name, ok, required, detail in checks:
        mark = Text("ok", "green") if ok else Text("FAIL", "red") if required else Text("no", "yellow")
        rows.add_row(one_line(name), mark, inert(detail))
    return rows
