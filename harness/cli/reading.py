"""Commands that only read. They work during a search, and never import torch."""

import io
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import (
    CandidateId,
    Json,
    RankingName,
    archive_of,
    check_destination,
    choose_ranking,
    emit,
    record_of,
    spare_kernel,
    workspace_of,
    write_out,
)
from harness.core.files import kept_notice, write_keeping
from harness.core.text import inert
from harness.errors import HarnessError, UsageError
from harness.views import tables
from harness.views.conversation import conversation_of, with_notes
from harness.views.log import log_view
from harness.views.plain import diff_text, source_text, write_csv
from harness.views.stamp import is_report_of, stamped
from harness.views.status import status_of, status_view

DEFAULT_TOP = 20
NOTHING_YET = "The archive is empty. Run `harness search` first."


def leaderboard(
    ctx: typer.Context,
    top: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"The first N. Default {DEFAULT_TOP}.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every candidate, failures last.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, with a column per case.")] = False,
    ranking_name: RankingName = None,
    as_json: Json = False,
) -> None:
    """Rank this device's candidates."""
    if as_csv and as_json:
        raise UsageError("usage", "Choose one of --csv and --json.")
    with archive_of(ctx) as archive:
        history = archive.history()
        ranking = choose_ranking(history, archive.site, ranking_name)
    records = history.records(ranking.name) if ranking else []
    shown = (
        records[:top]
        if everything
        else [record for record in records if record.status == "ok"][: top or DEFAULT_TOP]
    )
    if as_csv:
        imported = {record.id for record in shown if history.is_imported(record)}
        write_csv(shown, text := io.StringIO(), imported)
        write_out(text.getvalue())
    elif ranking is None:
        emit(as_json, [], NOTHING_YET)
    else:
        emit(as_json, shown, lambda: tables.leaderboard_view(history, ranking, shown))


def show(
    ctx: typer.Context,
    candidate: CandidateId,
    other: Annotated[
        str | None, typer.Argument(metavar="OTHER", help="With --diff: the candidate to compare it with.")
    ] = None,
    with_source: Annotated[bool, typer.Option("--source", help="Print its files.")] = False,
    with_diff: Annotated[
        bool, typer.Option("--diff", help="Print what changed from OTHER, or else from its first parent.")
    ] = False,
    ranking_name: RankingName = None,
    as_json: Json = False,
) -> None:
    """One candidate: its cases, lineage, notes and messages."""
    if other is not None and not with_diff:
        raise UsageError(
            "usage", "`show` takes one id. To compare two, write `harness show ID --diff OTHER`."
        )
    with archive_of(ctx) as archive:
        history = archive.history()
        record = record_of(history, candidate, ranking_name)
        document, text = with_notes(record, history), ""
        if with_source:
            source = archive.source(record.id)
            document["source"], text = source.files, source_text(source)
        if with_diff:
            base = next(iter(record.parents), None) if other is None else history.resolve(other)
            diff = diff_text(archive.source(base) if base else None, archive.source(record.id))
            document |= {"diff": diff, "diff_from": base}
            text += diff
    emit(as_json, document, lambda: tables.record_view(record, history))
    if not as_json:
        write_out(inert(text))


def log(
    ctx: typer.Context,
    candidate: CandidateId,
    with_system: Annotated[bool, typer.Option("--system", help="Print the system prompt too.")] = False,
    as_json: Json = False,
) -> None:
    """The assignment that made a candidate: brief, tool calls, results, closing note and cost."""
    with archive_of(ctx) as archive:
        history = archive.history()
    record = record_of(history, candidate, None)
    talk = conversation_of(history, record.id, workspace_of(ctx).logs)
    document = {
        "id": record.id,
        "assignment": talk.assignment,
        "candidates": list(dict.fromkeys(attempt.source for attempt in talk.attempts)),
        "entries": talk.entries,
        "missing": talk.missing,
        "closing_note": talk.closing_note,
        "lessons": talk.lessons,
        "usd": talk.cost.known_usd,
        "tokens": talk.cost.tokens,
        "estimated_usd": talk.cost.estimated_usd,
    }
    emit(as_json, document, lambda: log_view(record, talk, history, with_system))


def status(ctx: typer.Context, ranking_name: RankingName = None, as_json: Json = False) -> None:
    """The run's state, its spending, and which limit it will reach first."""
    from harness.local_state import LocalState

    running = LocalState(workspace_of(ctx)).running_search()
    with archive_of(ctx) as archive:
        history = archive.history()
    found = status_of(history, archive.path, choose_ranking(history, archive.site, ranking_name), running)
    emit(as_json, found, lambda: status_view(found, history, (running or {}).get("activities", {})))


def report(
    ctx: typer.Context,
    to: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("report.html"),
    ranking_name: RankingName = None,
    as_json: Json = False,
) -> None:
    """Write the night's results as one self-contained HTML page."""
    from harness.search.sampler.ideas import list_ideas
    from harness.views.report.render import render_report

    check_destination(to)
    spare_kernel(to, "A report is an HTML page")
    with archive_of(ctx) as archive:
        history = archive.history()
        if (ranking := choose_ranking(history, archive.site, ranking_name)) is None:
            raise HarnessError("empty_archive", NOTHING_YET)
        ideas = list_ideas(history, ranking.name)
        page = render_report(history, ranking.name, archive.source, ideas, workspace_of(ctx).logs)
    kept = write_keeping(to, stamped(page, history), lambda old: is_report_of(history, old))
    document = {"path": str(to.absolute()), "kept": str(kept.absolute()) if kept else None}
    emit(as_json, document, f"Wrote {to}.{kept_notice(kept)}")
