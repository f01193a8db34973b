"""The built-in agent: a fresh conversation for each assignment."""

import contextlib
import re

from harness.agent.bench import MAX_NOTE_CHARACTERS, Bench
from harness.agent.briefing import Briefing
from harness.agent.client import ModelClient
from harness.agent.conversation import Conversation
from harness.agent.loop import ToolLoop
from harness.agent.references import References
from harness.agent.templates import Prompts
from harness.agent.text import python_blocks
from harness.agent.transcript import Transcript
from harness.config import Settings
from harness.errors import HarnessError, RunOver
from harness.events import Assignment
from harness.proposing import Desk, Unavailable
from harness.sources import ENTRY_FILE, ENTRY_FUNCTION
from harness.text import one_line
from harness.workspace import Workspace


class BuiltinAgent:
    def __init__(self, settings: Settings, workspace: Workspace, prompts: Prompts, model: str) -> None:
        self.name = model
        self._client = ModelClient(settings, model)
        self._turns = settings.max_turns
        self._workspace = workspace
        self._prompts = prompts

    def work(self, assignment: Assignment, desk: Desk) -> str:
        references = References(self._workspace.references)
        bench = Bench(self._prompts, references, assignment, desk)
        briefing = Briefing(self._prompts, desk.evidence(), references)
        conversation = Conversation(
            briefing.system("builtin"),
            [
                briefing.assignment(assignment, "builtin"),
                briefing.assignment(assignment, "builtin", inline=0),
            ],
            bench.toolbox.specifications(),
            bench.recap,
            self._prompts.message("without_tools"),
        )
        transcript = Transcript(desk.log_dir / f"transcript-{assignment.id}.jsonl")
        loop = ToolLoop(self._client, self._prompts, bench.toolbox, desk, transcript)
        try:
            unfinished = loop.run(
                conversation, self._turns, lambda text: self._take_text(text, bench), lambda: bench.finished
            )
        except (RunOver, Unavailable, HarnessError):
            with contextlib.suppress(RunOver, HarnessError):
                bench.close()
            raise
        bench.close()
        return unfinished or bench.note

    def _take_text(self, text: str, bench: Bench) -> str:
        """A reply without a tool call: a whole kernel.py from a model without tools, or a closing note."""
        blocks = python_blocks(text)
        prose = one_line(re.sub(r"(?s)```.*```", " ", text.rpartition("</think>")[2]), MAX_NOTE_CHARACTERS)
        # After work with tools, a block without the entry point is a quotation in the closing note.
        if len(blocks) == 1 and (ENTRY_FUNCTION in blocks[0] or not (bench.results or bench.unevaluated())):
            named = re.search(r"(?im)^\W{0,4}idea\W{0,2}:[ *`]*([\w-]+)", text)
            if bench.needs_idea:
                idea = {
                    "name": named[1] if named else bench.spare_name,
                    "hypothesis": prose or bench.spare_name,
                }
                answer, done = bench.toolbox.call("name_idea", idea | {"differs": prose})
                if not done:
                    return answer
            answer, done = bench.toolbox.call("write_file", {"path": ENTRY_FILE, "text": blocks[0]})
            if not done:
                return answer
        elif not bench.results and not bench.unevaluated():
            return self._prompts.message("no_action", blocks=len(blocks))
        bench.note, bench.finished = prose, True
        return ""
