"""Puts the page together. Text reaches it only escaped, and the browser runs no script but ours."""

import base64
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import islice
from pathlib import Path

import jinja2
from markupsafe import Markup

from harness.core.sources import Source
from harness.core.text import inert, one_line
from harness.errors import UsageError
from harness.proposers import Idea
from harness.results import speedups
from harness.results.hard_cases import doubt_about_leader
from harness.results.history import History
from harness.results.moves import move_totals
from harness.views import terminal
from harness.views.credit import with_ancestors
from harness.views.report import plots
from harness.views.report.assignments import assignment_rows, standing_lessons
from harness.views.report.commands import ranking_flag
from harness.views.report.data import candidate_rows, case_times
from harness.views.report.failures import group_failures
from harness.views.report.heat_map import heat_map
from harness.views.report.lineage import lay_out
from harness.views.report.selection import champions, unique
from harness.views.report.sources import gather_sources
from harness.views.report.story import story_of

MAX_DOTS = 1500
LINEAGE_NODES = 400
_PAGE = files(__package__) / "page"
_SCRIPTS = ("shared.js", "tabs.js", "dialog.js", "leaderboard.js", "tooltip.js")


def render_report(
    history: History,
    ranking: str,
    source: Callable[[str], Source],
    ideas: Sequence[Idea],
    logs: Path | None = None,
) -> str:
    """`logs` is the workspace's folder of that name, which holds the transcripts."""
    described = next((each for each in history.rankings() if each.name == ranking), None)
    if described is None:
        raise UsageError(
            "unknown_ranking", f"The archive has no ranking {ranking!r}. `harness status` lists them."
        )
    # A search may be adding to it, and the page must agree with itself.
    history = History(history.arrivals(0), history.site)
    ranked = history.records(ranking)
    records = sorted(ranked, key=lambda record: (record.time, record.id))
    by_id = {record.id: record for record in records}
    story = story_of(history, ranking, records)
    baseline = history.baseline(ranking)
    reference = baseline.verdict.cases if baseline else ()
    cases = list(
        dict.fromkeys(case.name for some in (reference, *(r.cases for r in ranked)) for case in some)
    )
    colours = plots.idea_colours(ranked)
    lessons = standing_lessons(history, described.problem)

    steps, find = [step.record for step in reversed(story.steps)], by_id.get
    notable = unique(steps, champions(ranked), ranked[:20])
    by_importance = unique(with_ancestors(ranked[:1], find), notable, with_ancestors(notable, find), ranked)
    sources = gather_sources(by_importance, source)
    in_lineage = {r.id for r in islice(with_ancestors([*notable, *reversed(records)], find), LINEAGE_NODES)}
    nodes = lay_out([record for record in records if record.id in in_lineage])
    passed = [record for record in records if record.score_us]
    dot_every = math.ceil(len(passed) / MAX_DOTS)
    data = {
        "cases": [one_line(name, 60) for name in cases],
        "reference": case_times(reference, cases),
        "colours": list(colours.items()),
        "leader": story.leader and story.leader.id,
        "candidates": candidate_rows(history, ranking, records, cases, sources),
        "assignments": list(assignment_rows(history, by_importance, logs).items()),
        "lessons": [{"text": one_line(lesson.text, 2000), "sources": lesson.sources} for lesson in lessons],
        "lines": sources.shared.lines,
    }
    script = "".join((_PAGE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return _template().render(
        ranking=described,
        other_rankings={each: history.leader(each.name) for each in history.rankings() if each != described},
        story=story,
        doubt=doubt_about_leader(history, ranking),
        baseline=baseline,
        records=records,
        by_id=by_id,
        imported={record.id for record in records if history.is_imported(record)},
        passed=passed,
        colours=colours,
        progress_plot=passed and plots.progress_plot(records, passed[::dot_every], story, colours),
        dot_every=dot_every,
        sources=sources,
        moves=move_totals(history, ranking),
        cases=cases,
        heat_map=heat_map(ranked, cases, reference),
        lineage_plot=nodes and plots.lineage_plot(nodes, story.leader, colours),
        lineage_ideas=[node.record.idea for node in nodes.values()],
        ideas=ideas,
        first_scores={record.idea: record.score_us for record in reversed(passed)},
        lessons=lessons,
        failures=group_failures(records),
        # Without a "<", nothing in the data can close its element.
        data=Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
        style=Markup((_PAGE / "style.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    environment.filters.update(
        us=terminal.microseconds,
        factor=speedups.factor,
        in_single_timings=speedups.in_single_timings,
        tf32=speedups.tf32_in_words,
        speedups=speedups.speedup_phrases,
        ranking_flag=ranking_flag,
        usd="${:,.2f}".format,
        duration=terminal.duration,
        count="{:,}".format,
        date=lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC",
    )
    return environment.get_template("report.html.jinja")
