"""Puts a lab together from a workspace and its settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from harness.archive import Archive, site_of
from harness.config import Settings, load_settings
from harness.errors import UsageError
from harness.evaluate.backends import open_backend
from harness.evaluate.protocol import BackendOptions
from harness.lab.lab import Lab
from harness.lab.stored_problems import how_to_trust
from harness.local_state import LocalState
from harness.problems import BUILT_IN, load_problem
from harness.problems.protocol import Problem
from harness.workspace import Workspace


def choose_problem(workspace: Workspace, settings: Settings) -> Problem:
    """The problem that the settings name, which the workspace then remembers."""
    state = LocalState(workspace)
    remembered = state.read("problem").get("locator")
    locator = settings.problem or _after_a_move(workspace, remembered) or BackendOptions.problem
    if locator not in BUILT_IN and os.path.exists(workspace.root / locator):  # noqa: PTH110
        locator = str(workspace.root / locator)
    problem = load_problem(locator)
    portable, root = problem.locator, workspace.root.resolve()
    if Path(portable).is_relative_to(root):  # then it travels with the workspace
        portable = f"./{Path(portable).relative_to(root)}"
    if settings.problem and portable != remembered:
        state.write("problem", {"locator": portable})
    return problem


def _after_a_move(workspace: Workspace, remembered: object) -> str:
    """Earlier releases remembered a whole path, even for a problem inside the workspace."""
    if not isinstance(remembered, str):
        return ""
    path = Path(remembered)
    for old_root in reversed(path.parents) if path.is_absolute() else ():
        here = workspace.root / path.relative_to(old_root)
        if here.exists() and (not os.path.exists(path) or _is_copy(workspace, Workspace(old_root))):  # noqa: PTH110
            return str(here)
    return remembered


def _is_copy(workspace: Workspace, of: Workspace) -> bool:
    site = site_of(workspace.candidates)
    return bool(site) and site == site_of(of.candidates)


def backend_options(workspace: Workspace, settings: Settings, problem: Problem) -> BackendOptions:
    return BackendOptions(
        problem=problem.locator,
        device=settings.device,
        contract=settings.contract,
        timeout=settings.timeout,
        build_timeout=settings.build_timeout,
        sandbox=not settings.no_sandbox,
        rules=settings.rules or ("popcorn" if settings.backend.startswith("popcorn") else ""),
        hidden=(str(workspace.root),),
        cache_dir=str(workspace.candidates / ".builds"),
    )


@contextmanager
def open_lab(
    workspace: Workspace,
    settings: Settings,
    say: Callable[[str], None] = lambda text: None,
    waiting: Callable[[str], None] | None = None,
) -> Iterator[Lab]:
    """`waiting` is called with a notice for as long as the backend has no device."""
    problem = choose_problem(workspace, settings)
    options = backend_options(workspace, settings, problem)
    named_by_flag = settings.problem not in (None, load_settings(workspace).problem)
    with Archive(workspace.candidates, options.rules) as archive:
        if not (settings.problem or LocalState(workspace).read("problem")):
            _refuse_to_guess(archive, problem)
        if problem.locator != problem.name:  # the user's own problem may take a while to open
            say(f"Starting the evaluator for {problem.name}.")
        with closing(open_backend(settings.backend, options, waiting or cache(say), say)) as backend:
            lab = Lab(workspace, archive, backend, problem, options.rules, named_by_flag, say)
            for notice in dict.fromkeys(
                [*lab.backend_info.notices, *problem.notices(lab.ranking.device_type)]
            ):
                say(notice)
            yield lab


def _refuse_to_guess(archive: Archive, default: Problem) -> None:
    """A workspace that holds only somebody's own problem is not meant for the default one."""
    used = {ranking.problem for ranking in archive.history().rankings()}
    if default.name not in used and (folders := archive.imported_problems(own_too=True)):
        raise UsageError(
            "problem_not_chosen",
            f"This archive is of an imported problem, and not of {default.name}. {how_to_trust(folders)}",
        )
