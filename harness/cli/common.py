"""What the commands share: their flags, the way into a workspace, and the way results go out."""

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.core.codec import to_json
from harness.core.events import Attempt, Measurement
from harness.core.notation import READERS
from harness.core.records import Ranking, Record
from harness.core.text import inert
from harness.core.text import tell as tell
from harness.errors import HarnessError, UsageError
from harness.results.history import History
from harness.workspace import Workspace

if TYPE_CHECKING:
    from rich.console import RenderableType

    from harness.archive import Archive
    from harness.config import Settings
    from harness.lab import Lab

Json = Annotated[bool, typer.Option("--json", help="Write one JSON document to stdout.")]
CandidateId = Annotated[
    str, typer.Argument(metavar="ID", help="A candidate's id, or any unique prefix of it.")
]
Cases = Annotated[
    list[str] | None,
    typer.Option("--case", metavar="TEXT", help="Only the cases whose names hold TEXT. Repeatable."),
]
RankingName = Annotated[
    str | None,
    typer.Option("--ranking", metavar="TEXT", help="Another device's results: any part of their name."),
]


def setting(kind: Any, flag: str, metavar: str, text: str, panel: str) -> Any:
    """A flag that overrides the key of its name in harness.toml. None means that it was not given."""
    parser = functools.partial(_parse, read) if (read := READERS.get(_key_of(flag))) else None
    option = typer.Option(flag, metavar=metavar or None, help=text, rich_help_panel=panel, parser=parser)
    return Annotated[kind | None, option]


def setting_flags(panel: str, *flags: tuple[Any, str, str, str]) -> dict[str, Any]:
    return {_key_of(flag[1]): setting(*flag, panel) for flag in flags}


def _key_of(flag: str) -> str:
    return flag.partition("/")[0].removeprefix("--").replace("-", "_")


def _parse(read: Callable[[str], float], text: str) -> float:
    try:
        return read(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r:.80}: {error}") from None


EVALUATION_FLAGS = setting_flags(
    "Evaluation",
    (str, "--device", "auto|cuda|cuda:N|cpu", "auto takes the GPUs, or else the CPU."),
    (str, "--problem", "NAME|PATH", "qr_v2, qr_explicit, a folder or a KernelBench file. Remembered."),
    (str, "--contract", "strict|contest", "contest drops the robustness set."),
    (float, "--timeout", "SECONDS", "Limit on one candidate's run."),
    (float, "--build-timeout", "SECONDS", "Limit on building it."),
    (str, "--backend", "NAME", "local, queue://DIR, ssh://HOST, ray, modal or popcorn."),
    (str, "--rules", "popcorn", "Hold candidates to the contest server's rules."),
    (bool, "--no-sandbox", "", "Run unconfined. Recorded with each result."),
)
MODEL_FLAGS = setting_flags(
    "Models",
    (list[str], "--model", "NAME", "The model. Repeat it to let several compete."),
    (str, "--base-url", "URL", "An OpenAI-compatible server."),
    (str, "--api", "responses|chat", "By default chat with a base URL, else responses."),
    (str, "--reasoning-effort", "E", "Passed to the model."),
)


def with_flags(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds settings flags to a command, which gets their values through `settings_of`."""
    flags = {name: annotation for group in groups for name, annotation in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(ctx: typer.Context, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            ctx.meta["flags"] = {name: value for name, value in given.items() if value not in (None, [])}
            command(ctx, **arguments)

        signature = inspect.signature(command)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in flags.items()
        ]
        wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {**command.__annotations__, **flags}
        return wrapper

    return decorate


evaluating = with_flags(EVALUATION_FLAGS)


def workspace_of(ctx: typer.Context) -> Workspace:
    assert isinstance(ctx.obj, Workspace)
    return ctx.obj


def settings_of(ctx: typer.Context) -> "Settings":
    from harness.config import load_settings

    return load_settings(workspace_of(ctx), ctx.meta.get("flags"))


def archive_of(ctx: typer.Context) -> "Archive":
    from harness.archive import Archive

    return Archive(workspace_of(ctx).candidates)


def record_of(history: History, candidate: str, ranking_name: str | None) -> Record:
    """In the ranking that is named; or else in the usual one, or in any other that has it."""
    source_id = history.resolve(candidate)
    chosen = choose_ranking(history, history.site, ranking_name)
    rankings = [chosen] if ranking_name else [chosen, *history.rankings()]
    found = (history.record(ranking.name, source_id) for ranking in rankings if ranking)
    if (record := next(filter(None, found), None)) is None:
        raise HarnessError("not_measured", f"{source_id} has no result in that ranking. Leave --ranking out.")
    return record


def resolve_ids(ctx: typer.Context, *prefixes: str) -> list[str]:
    """Comes before a lab is opened, so that a mistyped id does not wait for torch to load."""
    with archive_of(ctx) as archive:
        return [archive.history().resolve(prefix) for prefix in prefixes]


def lab_of(ctx: typer.Context) -> AbstractContextManager["Lab"]:
    from harness.lab import open_lab

    return open_lab(workspace_of(ctx), settings_of(ctx), tell)


def check_destination(path: Path, *, folder: bool = False) -> None:
    """Comes before the work, so that a path that cannot be written wastes none of it."""
    if path.is_dir() and not folder:
        raise UsageError("bad_path", f"{path} is a folder. Name a file.")
    home = next(each for each in (path, *path.parents) if each.exists() and (each != path or folder))
    if not home.is_dir():
        raise UsageError("bad_path", f"Cannot write {path}: {home} is not a folder. Name another place.")
    if not os.access(home, os.W_OK):
        raise UsageError("bad_path", f"Cannot write {path}: {home} is read-only. Name another place.")


def spare_kernel(path: Path, what_it_is: str) -> None:
    """For a command that writes something else, and may be mistaken for `promote`."""
    if path.suffix.lower() == ".py" and path.is_file():
        raise UsageError(
            "bad_path",
            f"{what_it_is}, and would overwrite {path}. Name another file, "
            "or write a kernel with `harness promote --to FILE`.",
        )


def choose_ranking(history: History, site: str, text: str | None) -> Ranking | None:
    """The one that `text` names, or else the one last used here, or else the one last used anywhere."""
    rankings = history.rankings()
    if text is not None:
        matches = [ranking for ranking in rankings if ranking.name == text] or [
            ranking for ranking in rankings if text.lower() in ranking.name.lower()
        ]
        if len(matches) != 1:
            names = "; ".join(ranking.name for ranking in matches or rankings) or "none yet"
            how_many = "several rankings" if matches else "no ranking"
            raise UsageError("unknown_ranking", f"{text!r} matches {how_many}. Choose from: {names}.")
        return matches[0]
    events: list[Attempt | Measurement] = [*history.events(Attempt), *history.events(Measurement)]
    latest = max(events, key=lambda event: (event.site == site, event.time, event.id), default=None)
    return latest.ranking if latest else None


def emit(as_json: bool, document: Any, view: "Callable[[], RenderableType] | str") -> None:
    """Prints a command's result, for a program or for a person."""
    if as_json:
        _write_json(document)
    elif isinstance(view, str):
        write_out(inert(view) + "\n")
    else:
        from harness.views.terminal import render

        write_out(render(view()))


def write_out(text: str) -> None:
    """A reader that has had enough, such as `head`, changes neither the job nor its exit status."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again at exit
        if not isinstance(error, BrokenPipeError):
            raise HarnessError(
                "os_error", f"Cannot write the result: {error.strerror}. Send it somewhere else."
            ) from None


_document_written = False


def _write_json(document: Any) -> None:
    global _document_written
    if not _document_written:
        _document_written = True
        write_out(json.dumps(to_json(document), indent=2) + "\n")


def fail(error: HarnessError, as_json: bool) -> int:
    tell(f"error: {error.message}")
    if as_json:
        with contextlib.suppress(HarnessError):
            _write_json(error.to_document())
    return error.exit_status
