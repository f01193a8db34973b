"""Commands that evaluate one kernel, or a few."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.common import (
    Cases,
    Json,
    archive_of,
    check_destination,
    emit,
    evaluating,
    lab_of,
    record_of,
    resolve_ids,
    settings_of,
)
from harness.core.codec import to_json
from harness.core.compositions import join
from harness.core.notation import from_home
from harness.core.probes import COSTLIEST, Findings, Probe
from harness.core.records import Record
from harness.core.sources import Source
from harness.core.statuses import PASSED
from harness.core.text import tell
from harness.errors import UsageError
from harness.problems.matching import match_timed
from harness.results.history import History
from harness.results.significance import Ratio, bounded_ratio
from harness.views.tables import leaderboard_view, record_view, result_line

PathOrId = Annotated[
    str, typer.Argument(metavar="PATH|ID", help="A .py file, a folder, or a candidate's id.")
]

_NO_GPU_TO_VARY = (
    "--architecture changes the description of a GPU, and this backend has none to start from. "
    "Run it beside any GPU, or with --backend queue://DIR once a worker with a GPU has been there."
)


def _source_of(ctx: typer.Context, path_or_id: str) -> Source:
    path = Path(from_home(path_or_id))
    if path.exists() or not re.fullmatch("[0-9a-fA-F]+", path_or_id):
        return Source.read(path)
    with archive_of(ctx) as archive:
        return archive.source(archive.history().resolve(path_or_id))


def _check_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(
            "not_empty", f"{path} is not an empty folder. Name a new one, so that nothing is overwritten."
        )
    check_destination(path, folder=True)


def emit_verdict(as_json: bool, record: Record, history: History | None = None) -> None:
    """With the `history` that holds the record, it also shows its lineage and its paired measurement."""
    emit(as_json, record, lambda: record_view(record, history))
    if record.status not in PASSED:
        raise typer.Exit(1)


@evaluating
def evaluate(
    ctx: typer.Context,
    kernel: PathOrId,
    cases: Cases = None,
    replay: Annotated[Path | None, typer.Option(metavar="FILE", help="Check only this saved input.")] = None,
    as_json: Json = False,
) -> None:
    """Check and time a kernel, robustness set included. Archives nothing."""
    source = _source_of(ctx, kernel)
    if replay and not replay.is_file():
        raise UsageError("not_found", f"{replay} is not a file. Name one that a failed evaluation saved.")
    with lab_of(ctx) as lab:
        record = lab.evaluate(source, cases or (), str(replay.resolve()) if replay else "", kernel)
    emit_verdict(as_json, record)


@evaluating
def submit(
    ctx: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A .py file, or a folder with a kernel.py.")],
    parents: Annotated[list[str] | None, typer.Option("--parent", metavar="ID", help="Repeatable.")] = None,
    idea: Annotated[str, typer.Option(metavar="NAME", help="Its family; by default its parent's.")] = "",
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why it should be faster.")] = "",
    assignment: Annotated[str, typer.Option(metavar="A", help="From `harness next`.")] = "",
    cases: Cases = None,
    as_json: Json = False,
) -> None:
    """Evaluate and archive a kernel written elsewhere."""
    from harness.search import outside

    source, parents = Source.read(path), resolve_ids(ctx, *(parents or ()))
    with lab_of(ctx) as lab:
        record = outside.submit(
            lab, source, parents=parents, idea=idea, note=note, assignment=assignment, cases=cases or ()
        )
        emit_verdict(as_json, record, lab.history())


@evaluating
def next_(
    ctx: typer.Context,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Check the parent out into DIR.")] = None,
    as_json: Json = False,
) -> None:
    """Take the sampler's next assignment, for an outside agent or a person."""
    from harness.search.outside import next_assignment

    if to:
        _check_new_folder(to)
    with lab_of(ctx) as lab:
        handout = next_assignment(lab, settings_of(ctx).random_seed, to)
    how = f"harness submit {shlex.quote(str(to or 'PATH'))} --assignment {handout.assignment} --note TEXT"
    emit(as_json, handout, f"{handout.brief}\n\nHand in the result with: {how}")


@evaluating
def profile(
    ctx: typer.Context,
    kernel: PathOrId,
    case: Annotated[str, typer.Option(metavar="TEXT", help="The timed case; by default the slowest.")] = "",
    name: Annotated[
        str,
        typer.Option(
            "--kernel", metavar="TEXT", help="Stalls by line for this GPU kernel, not the costliest."
        ),
    ] = "",
    sanitize: Annotated[
        str, typer.Option(metavar="memcheck|racecheck", help="Run the case under compute-sanitizer instead.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Show where a kernel's time goes."""
    source = _source_of(ctx, kernel)
    with lab_of(ctx) as lab:
        if sanitize:
            cases = lab.match_cases([case])[:1]
            findings = lab.probe(Probe("sanitize", source, cases=cases, tool=sanitize.lower()))
        else:
            findings = lab.profile(source, case, name or COSTLIEST)
    emit(as_json, {"id": source.id, "profile": findings.text}, findings.text)
    if not findings.ok:
        raise typer.Exit(1)


@evaluating
def compile_(
    ctx: typer.Context,
    kernel: PathOrId,
    cases: Cases = None,
    architecture: Annotated[str, typer.Option(metavar="sm_N", help="Another GPU to build for.")] = "",
    name: Annotated[str, typer.Option("--kernel", metavar="TEXT", help="Only GPU kernels named so.")] = "",
    listing: Annotated[str, typer.Option(metavar="sass|ttgir|ptx", help="Show the first one's code.")] = "",
    first_line: Annotated[int, typer.Option(metavar="N", min=1, help="Of the listing.")] = 1,
    matching: Annotated[str, typer.Option(metavar="TEXT", help="List only the lines that hold this.")] = "",
    as_json: Json = False,
) -> None:
    """Build a kernel without using the GPU, and show errors, registers and spills."""
    source = _source_of(ctx, kernel)
    with lab_of(ctx) as lab:
        names = match_timed(cases or (), lab.timed_cases())
        probe = Probe(
            "compile",
            source,
            cases=names,
            kernel=name,
            tool=listing.lower(),
            first_line=first_line,
            matching=matching,
            architecture=architecture.lower(),
        )
        on_a_cpu = lab.ranking.device_type == "cpu"
        findings = Findings(_NO_GPU_TO_VARY, ok=False) if architecture and on_a_cpu else lab.probe(probe)
    emit(as_json, {"id": source.id, "ok": findings.ok, "report": findings.text}, findings.text)
    if not findings.ok:
        raise typer.Exit(1)


@evaluating
def compare(
    ctx: typer.Context,
    kernels: Annotated[list[str], typer.Argument(metavar="A B [C...]", help="Paths or ids.")],
    cases: Cases = None,
    as_json: Json = False,
) -> None:
    """Time kernels in alternation with the first, with every output checked. Archives nothing."""
    if len(kernels) < 2:
        raise UsageError("usage", "Name two kernels or more, as in `harness compare old.py new.py`.")
    sources = [_source_of(ctx, kernel) for kernel in kernels]
    with lab_of(ctx) as lab:
        pairings = lab.time_against(sources[0], sources[1:], cases or ())
    results: list[dict[str, Any]] = [{"id": sources[0].id, **to_json(Ratio(1.0, 1.0, 1.0))}]
    lines = [f"Time over that of {kernels[0]}, with 95% bounds:"]
    for kernel, source, pairing in zip(kernels[1:], sources[1:], pairings, strict=True):
        if failure := pairing.failure:
            culprit = kernels[0] if pairing.failed_source == sources[0].id else kernel
            message = f"{culprit} ended as {failure.status}. {failure.message}"
            results.append({"id": source.id, **dict.fromkeys(("ratio", "low", "high")), "message": message})
            lines.append(f"  {message}" if culprit == kernel else f"  {kernel} was not timed: {message}")
        else:
            ratio = bounded_ratio(pairing)
            results.append({"id": source.id, **to_json(ratio)})
            lines.append(f"  {ratio.ratio:.3f}  ({ratio.low:.3f} to {ratio.high:.3f})  {kernel}")
    emit(as_json, {"results": results}, "\n".join(lines))
    if any(pairing.failure for pairing in pairings):
        raise typer.Exit(1)


def compose(
    ctx: typer.Context,
    base: PathOrId,
    choices: Annotated[
        list[str], typer.Argument(metavar="CASE=ID...", help="ID takes the shapes of the cases named so.")
    ],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Write a kernel that gives some shapes to other candidates. Measures and archives nothing."""
    from harness.search.composer import chosen

    _check_new_folder(to)
    others, named = _source_of(ctx, base), []
    with archive_of(ctx) as archive:
        for choice in choices:
            text, _, candidate = choice.rpartition("=")
            if not text:
                raise UsageError("usage", f"Write {choice!r} as CASE=ID, such as 2x4096=f396bb9b.")
            record = record_of(archive.history(), candidate, None)
            named.append((text, record, archive.source(record.id)))
    parts = chosen.routes_of(others, named)
    source = join(parts)
    source.write(to)
    routes = {shape or "other shapes": part.source.id for shape, part in parts.items()}
    lines = [f"  {part[:8]}  {shape}" for shape, part in routes.items()]
    lines.append(f"Wrote {source.id[:8]}. Check and archive it with: harness submit {shlex.quote(str(to))}")
    emit(as_json, {"id": source.id, "path": str(to.absolute()), "routes": routes}, "\n".join(lines))


@evaluating
def remeasure(
    ctx: typer.Context,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many leaders.")] = 3,
    as_json: Json = False,
) -> None:
    """Measure the leaders and each idea's best on this machine."""
    from harness.lab import upkeep

    with lab_of(ctx) as lab:
        records = upkeep.remeasure(lab, top, lambda record: tell(result_line(record)))
        emit(as_json, records, lambda: leaderboard_view(lab.history(), lab.ranking, records))


@evaluating
def promote(
    ctx: typer.Context,
    candidate: Annotated[str | None, typer.Argument(metavar="[ID]", help="By default the leader.")] = None,
    to: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("submission.py"),
    force: Annotated[bool, typer.Option("--force", help="Overwrite a file that no promotion wrote.")] = False,
    popcorn_gpu: Annotated[
        str | None,
        typer.Option(metavar="GPU", help="Write the contest's headers, for this GPU (such as B200)."),
    ] = None,
    publish: Annotated[
        bool, typer.Option("--publish", help="Then send it to the contest's leaderboard, under your name.")
    ] = False,
    script_runs: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            help="After a capture: runs of your script with the kernel, and as many without.",
        ),
    ] = 3,
    as_json: Json = False,
) -> None:
    """Measure a candidate again, then write it as one standalone file."""
    from harness.capture.comparing import compare_steps
    from harness.capture.problems import read_capture
    from harness.evaluate.backends import popcorn
    from harness.lab import promote as promotion

    if publish and not popcorn_gpu:
        raise UsageError("usage", "--publish needs --popcorn-gpu, to name the leaderboard's GPU.")
    check_destination(to)
    if popcorn_gpu:
        ctx.meta["flags"]["rules"] = "popcorn"
    source = resolve_ids(ctx, candidate)[0] if candidate is not None else None
    with lab_of(ctx) as lab:
        problem = lab.problem.name
        directives = popcorn.headers(problem, popcorn_gpu).splitlines() if popcorn_gpu else []
        captured = read_capture(Path(lab.problem.locator)) if script_runs and not directives else None
        outcome = promotion.promote(lab, source, to.absolute(), force, directives)
        alone = lab.stored_record(outcome.id).speedup if outcome.promoted and outcome.id else None
    if outcome.promoted and publish and popcorn_gpu:
        tell(popcorn.publish(to, problem, popcorn_gpu))
    headline = f"Promoted {outcome.id} to {to}." if outcome.promoted else "Not promoted."
    step = None
    if outcome.promoted and captured:
        tell(f"Wrote {to}.")
        step = compare_steps(captured, to.absolute(), script_runs, alone, tell)
    text = f"{headline} {outcome.reason}" + (f"\n{step.message}" if step else "")
    emit(as_json, {**asdict(outcome), "step": step}, text)
    if not outcome.promoted:
        raise typer.Exit(1)
