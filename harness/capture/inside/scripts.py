"""Runs the user's script as Python would, and says what went wrong in it."""

import ast
import runpy
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.errors import HarnessError, UsageError

_OWN = str(Path(__file__).parents[2])
_REMEDY = "Make `python {}` work here first; its arguments go after --."


def run_script(script: str, arguments: Sequence[str]) -> None:
    path, here = Path(script).resolve(), Path.cwd()
    sys.argv = [script, *arguments]
    shown = path.relative_to(here) if path.is_relative_to(here) else path
    module = ".".join(shown.with_suffix("").parts) if here in path.parent.parents else None
    if module and _imports_relatively(path):
        sys.path.insert(0, str(here))
        with users_code(_REMEDY.format(f"-m {module}")):
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        return
    sys.path.insert(0, str(path.parent))
    if module:  # it may be meant for `python -m`, and import its own package by name
        sys.path.append(str(here))
    with users_code(_REMEDY.format(shlex.quote(str(shown)))):
        runpy.run_path(script, run_name="__main__")


def _imports_relatively(path: Path) -> bool:
    try:
        return any(
            isinstance(each, ast.ImportFrom) and each.level for each in ast.walk(ast.parse(path.read_bytes()))
        )
    except (OSError, SyntaxError, ValueError):  # running it says why
        return False


@contextmanager
def users_code(remedy: str) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except SystemExit as end:
        if end.code:
            raise UsageError("script_failed", f"It exited with {end.code!s:.300}. {remedy}") from None
    except Exception as error:
        frames = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if not each.filename.startswith(("<", _OWN))
        ]
        own = [each for each in frames if "site-packages" not in each.filename] or frames
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else "It"
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}".rstrip(".")
        if isinstance(error, ModuleNotFoundError):
            remedy = "Install that package where the harness is, or the harness where your code runs."
        elif isinstance(error, ImportError) and "relative import" in cause:
            remedy = (
                "Run `capture` in the folder that holds its package. For `init`, name a file that imports it."
            )
        raise UsageError("script_failed", f"{place} raised {cause}. {remedy}") from None
