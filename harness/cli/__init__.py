"""The `harness` command. Each module holds a group of commands: parse, call, print.

Commands import what they need when they run, so that one that only reads starts quickly.
"""

import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from harness import __version__
from harness.cli import candidates, checking, init, mcp, reading, searching, steering, transfer
from harness.cli.common import fail
from harness.core.notation import from_home
from harness.errors import HarnessError, UsageError
from harness.workspace import Workspace

app = typer.Typer(
    help="Search for fast GPU kernels overnight, read the leaderboard, and promote the winner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS: dict[str, dict[str, Any]] = {
    "The main job": {
        "search": searching.search,
        "leaderboard": reading.leaderboard,
        "promote": candidates.promote,
    },
    "Read results": {
        "show": reading.show,
        "log": reading.log,
        "report": reading.report,
        "status": reading.status,
        "ask": steering.ask,
    },
    "Work on a kernel": {
        "evaluate": candidates.evaluate,
        "compile": candidates.compile_,
        "compare": candidates.compare,
        "compose": candidates.compose,
        "submit": candidates.submit,
        "tune": searching.tune,
        "profile": candidates.profile,
        "remeasure": candidates.remeasure,
        "next": candidates.next_,
        "mcp": mcp.mcp,
    },
    "Steer a search": {"steer": steering.steer, "stop": steering.stop},
    "Set up": {
        "doctor": checking.doctor,
        "capture": init.capture,
        "init": init.init,
        "export": transfer.export,
        "import": transfer.import_,
        "restore": transfer.restore,
    },
}


def _with_paths_from_home(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        paths = {name: value for name, value in arguments.items() if isinstance(value, Path)}
        command(**arguments | {name: Path(from_home(str(path))) for name, path in paths.items()})

    return wrapper


for _panel, _commands in _PANELS.items():
    for _name, _command in _commands.items():
        app.command(_name, rich_help_panel=_panel)(_with_paths_from_home(_command))
app.command(
    "work",
    rich_help_panel="Set up",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(searching.work)
app.add_typer(steering.ideas, name="ideas", rich_help_panel="Steer a search")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernel-harness {__version__}")
        raise typer.Exit


@app.callback()
@_with_paths_from_home
def _enter_workspace(
    ctx: typer.Context,
    folder: Annotated[
        Path, typer.Option("-C", metavar="DIR", help="Work in DIR. Other paths are then relative to it.")
    ] = Path(),
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        raise UsageError(
            "bad_workspace", f"Cannot work in {folder}: {error.strerror}. Name a folder."
        ) from None
    ctx.obj = Workspace(Path.cwd())


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for output in (sys.stdout, sys.stderr):
        if hasattr(output, "reconfigure"):
            output.reconfigure(errors="replace")
    sys.exit(_run(sys.argv[1:]))


def _usage_error(error: Any) -> UsageError:
    if getattr(error, "option_name", None) == "--json":
        return UsageError(
            "usage", "--json goes after a command that prints a result, as in `harness status --json`."
        )
    said, context = error.format_message(), getattr(error, "ctx", None)
    ending = "" if said.endswith((".", "?")) else "."
    if "extra argument" in said:
        ending += " Put quotes around a text that has spaces."
    return UsageError(
        "usage", f"{said}{ending} See `{context.command_path if context else 'harness'} --help`."
    )


def _run(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))  # see __main__.py
        status = app(arguments, prog_name="harness", standalone_mode=False) or 0
    except HarnessError as error:
        return fail(error, as_json)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        return fail(
            HarnessError("os_error", f"{error.strerror or error}{where}. Mend that, and run it again."),
            as_json,
        )
    except Exception as error:
        # The parser's errors are click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        if not arguments:
            return 2  # the help has been printed
        return fail(_usage_error(error), as_json)
    if status == 130:
        fail(HarnessError("interrupted", "Interrupted."), as_json)
    return int(status)
