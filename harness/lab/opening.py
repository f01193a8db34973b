"""Puts a lab together from a workspace and its settings."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from harness.archive import Archive
from harness.config import Settings
from harness.evaluate.backends import open_backend
from harness.evaluate.protocol import BackendOptions
from harness.lab.lab import Lab
from harness.local_state import LocalState
from harness.problems import load_problem
from harness.problems.protocol import Problem
from harness.workspace import Workspace


def choose_problem(workspace: Workspace, settings: Settings) -> Problem:
    """The problem that the settings name, which the workspace then remembers."""
    state = LocalState(workspace)
    remembered = state.read("problem").get("locator")
    locator = settings.problem or remembered or BackendOptions.problem
    if locator != BackendOptions.problem and (workspace.root / locator).exists():
        locator = str(workspace.root / locator)
    problem = load_problem(locator)
    if settings.problem and problem.locator != remembered:
        state.write("problem", {"locator": problem.locator})
    return problem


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
    )


@contextmanager
def open_lab(workspace: Workspace, settings: Settings) -> Iterator[Lab]:
    problem = choose_problem(workspace, settings)
    options = backend_options(workspace, settings, problem)
    with (
        Archive(workspace.candidates) as archive,
        closing(open_backend(settings.backend, options)) as backend,
    ):
        yield Lab(workspace, archive, backend, problem, options.rules)
