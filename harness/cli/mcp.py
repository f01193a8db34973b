"""`harness mcp`: assignments, the evaluator and the archive, as tools for any agent."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness import __version__
from harness.cli.common import evaluating, lab_of, settings_of, workspace_of
from harness.core.codec import to_json
from harness.core.notation import from_home
from harness.core.sources import Source
from harness.errors import HarnessError, UsageError
from harness.views.conversation import with_notes

if TYPE_CHECKING:
    from harness.agent.templates import Prompts
    from harness.lab import Lab

TOOLS = ("next", "submit", "evaluate", "profile", "show", "leaderboard", "ideas")


@evaluating
def mcp(ctx: typer.Context) -> None:
    """Serve next, submit and the archive to another agent, over MCP on stdin and stdout."""
    try:
        from mcp.server.mcpserver import MCPServer
    except ImportError:
        raise UsageError(
            "missing_extra", "This needs the mcp extra. In a clone, run `uv run --extra mcp harness mcp`."
        ) from None
    from harness.agent.templates import Prompts

    prompts, seed = Prompts(workspace_of(ctx)), settings_of(ctx).random_seed
    server = MCPServer(
        "harness", instructions=prompts.render("mcp.about"), version=__version__, log_level="ERROR"
    )
    # One thread does all the work. The lab opens at the first call, so that the handshake does not wait.
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as opened:
        tools = _Tools(functools.cache(lambda: opened.enter_context(lab_of(ctx))), seed)
        for name in TOOLS:
            tool = _as_tool(getattr(tools, name), prompts, thread)
            server.add_tool(tool, description=prompts.render(f"mcp.{name}.about"), structured_output=False)
        server.run("stdio")


def _as_tool(
    method: Callable[..., Any], prompts: "Prompts", thread: ThreadPoolExecutor
) -> Callable[..., Any]:
    import asyncio

    from mcp.server.mcpserver.exceptions import ToolError
    from pydantic import Field

    async def tool(**arguments: Any) -> str:
        try:
            result = await asyncio.wrap_future(thread.submit(method, **arguments))
        except (HarnessError, OSError) as error:
            raise ToolError(str(error)) from None
        return json.dumps(to_json(result), ensure_ascii=False)

    def described(parameter: inspect.Parameter) -> inspect.Parameter:
        words = prompts.render(f"mcp.{method.__name__}.{parameter.name}")
        return parameter.replace(annotation=Annotated[parameter.annotation, Field(description=words)])

    tool.__name__ = method.__name__
    parameters = map(described, inspect.signature(method).parameters.values())
    tool.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
    return tool


class _Tools:
    """Each gives the JSON document of the command of its name."""

    def __init__(self, lab: Callable[[], "Lab"], seed: int) -> None:
        self._lab = lab
        self._seed = seed

    def next(self, to: str = "") -> Any:
        from harness.search.outside import next_assignment

        folder = self._outside_archive(to)
        if to and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError("not_empty", f"{to} is not an empty folder. Name a new one.")
        return next_assignment(self._lab(), self._seed, folder if to else None)

    def submit(
        self,
        path: str = "",
        files: dict[str, str] | None = None,
        assignment: str = "",
        note: str = "",
        idea: str = "",
        parents: list[str] | None = None,
        case: str = "",
    ) -> Any:
        from harness.search.outside import submit

        source, cases = _source(path, files), [case] if case else []
        return submit(
            self._lab(),
            source,
            parents=parents or (),
            idea=idea,
            note=note,
            assignment=assignment,
            cases=cases,
        )

    def evaluate(self, path: str = "", files: dict[str, str] | None = None, case: str = "") -> Any:
        source = _source(path, files)
        return self._lab().evaluate(source, [case] if case else [])

    def profile(self, id: str, case: str = "") -> Any:
        lab = self._lab()
        source = lab.archive.source(lab.history().resolve(id))
        return {"id": source.id, "profile": lab.profile(source, case).text}

    def show(self, id: str, source: bool = False) -> Any:
        lab = self._lab()
        id = lab.history().resolve(id)
        document = with_notes(record, lab.history()) if (record := lab.record(id)) else {"id": id}
        return document | ({"files": lab.archive.source(id).files} if source else {})

    def leaderboard(self, top: int = 10) -> Any:
        return [record for record in self._lab().records() if record.score_us][: max(0, top)]

    def ideas(self) -> Any:
        from harness.search.sampler.ideas import list_ideas

        return list_ideas(self._lab().history(), self._lab().ranking.name)

    def _outside_archive(self, to: str) -> Path:
        """A client may have no other way to write, and must not gain one into the search's own files."""
        workspace, folder = self._lab().workspace, Path(from_home(to)).resolve()
        templates_and_seeds = (*workspace.search_path("prompts"), *workspace.search_path("seed_kernels"))
        own = (workspace.candidates, workspace.logs, *templates_and_seeds, Path(__file__).parents[1])
        is_own = any(folder.is_relative_to(path.resolve()) for path in own)
        if to and (is_own or not folder.is_relative_to(workspace.root.resolve())):
            raise UsageError(
                "bad_folder", f"Name a new folder of your own inside {workspace.root}, such as work/1."
            )
        return folder


def _source(path: str, files: dict[str, str] | None) -> Source:
    if bool(path) == bool(files):
        raise UsageError("usage", "Give either `path` or `files`.")
    return Source(files) if files else Source.read(Path(from_home(path)))
