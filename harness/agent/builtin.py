"""The built-in agent: a fresh conversation for each assignment."""

from harness.agent.bench import MAX_EVALUATIONS, MAX_PROBES, Bench
from harness.agent.briefing import Briefing
from harness.agent.client import ModelClient
from harness.agent.conversation import Conversation
from harness.agent.loop import ToolLoop
from harness.agent.references import References
from harness.agent.templates import Prompts
from harness.agent.transcript import Transcript
from harness.config import Settings
from harness.events import Assignment
from harness.proposing import Desk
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
        limits = self._prompts.message(
            "turn_limit", turns=self._turns, evaluations=MAX_EVALUATIONS, probes=MAX_PROBES
        )
        conversation = Conversation(
            f"{briefing.system('builtin')}\n\n{limits}",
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
        with bench.saving_work():
            unfinished = loop.run(conversation, self._turns, bench.take_text, lambda: bench.finished)
        return unfinished or bench.note
