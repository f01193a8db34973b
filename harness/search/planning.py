"""Assembles a search from its settings: the lab, the seeds, the proposers, the limits and the run's id."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.agent.redaction import redact
from harness.agent.setup import make_advisor, make_agents, model_warnings, price_known, probe_models
from harness.agent.tools.references import References
from harness.archive import Archive
from harness.config import Settings
from harness.core.events import RunMark
from harness.core.records import Origin
from harness.core.text import one_line
from harness.errors import HarnessError, UsageError
from harness.lab import Lab, Proposal, open_lab
from harness.lab.upkeep import default_seeds, read_seeds
from harness.local_state import LocalState
from harness.problems.matching import match_timed
from harness.proposers import Proposer
from harness.results.spending import limits_of
from harness.search.budget import LIMIT_NAMES
from harness.search.composer.proposer import Composer
from harness.search.run import new_run_id
from harness.search.sampler.memory import steers
from harness.search.threads import Proposers, SelfDirected
from harness.search.tuner.proposer import Tuner
from harness.workspace import Workspace

DEFAULT_HOURS = 8.0
DEFAULT_BUDGET_USD = 20.0
DEFAULT_UNPRICED_TOKENS = 10_000_000
CPU_TRIAL_SECONDS = 75  # with start-up and the last verdict, a first try on a CPU stays under two minutes
AGENTS_PER_DEVICE = 2
TRIALS_PER_GPU = 3  # a trial holds the GPU for about a third of its time, and compiles for the rest
REMOTE_TRIALS_PER_GPU = 2  # as many jobs as a remote evaluator takes
MOST_TRIALS_AT_ONCE = 8  # each is chosen without the others' results
_RUN_ID = re.compile(r"[\w-]+")  # it names a folder in logs/, and a restored one comes from a file


@dataclass(frozen=True)
class SearchPlan:
    lab: Lab
    seeds: Sequence[Proposal]
    proposers: Proposers
    limits: Mapping[str, float]
    notices: Sequence[str]  # what the user should know before leaving it alone


@contextmanager
def plan_search(
    workspace: Workspace,
    settings: Settings,
    flags: Mapping[str, Any],
    say: Callable[[str], None],
    on_wait: Callable[[str], None] = lambda run: None,
) -> Iterator[SearchPlan]:
    """Holds the workspace's lock and an open lab. `flags` are remembered for --resume.

    `on_wait` is given the run's id for as long as a queue has had no worker.
    """
    state = LocalState(workspace)
    seeds = read_seeds([Path(path) for path in settings.seed_kernel])
    agents, advisor = make_agents(settings, workspace), make_advisor(settings, workspace)
    with state.sole_search():
        run = _run_to_resume(workspace, settings.resume_run) if settings.resume else new_run_id()
        # Nobody will see a detached search fail at its first call, so each model is tried now.
        for probe in probe_models(settings, workspace) if settings.detach else ():
            if probe.error:
                raise probe.error
            say(probe.detail)
        waiting = _first_wait(state, settings, say, partial(on_wait, run))
        with open_lab(workspace, settings, say, waiting) as lab:
            lab.run = run
            seeds = seeds or default_seeds(lab)
            lab.evaluator.patience_seconds = settings.patience_minutes * 60
            proposers = _choose_proposers(lab, settings, agents, advisor)
            limits = _choose_limits(lab, settings, proposers)
            plan = SearchPlan(lab, seeds, proposers, limits, list(_notices(lab, settings, proposers)))
            state.write("flags", _worth_remembering(flags))  # last, so that a refusal keeps the earlier ones
            yield plan


def _first_wait(
    state: LocalState, settings: Settings, say: Callable[[str], None], then: Callable[[], None]
) -> Callable[[str], None]:
    """No run starts until a queue's first worker names its device. `stop` and the hours hold meanwhile."""
    deadline, say_once = time.monotonic() + 3600 * (settings.hours or DEFAULT_HOURS), cache(say)

    def waiting(notice: str) -> None:
        say_once(notice)
        then()
        if state.stop_requested() or time.monotonic() > deadline:
            raise HarnessError("no_worker", "The search ended before any worker had come to its queue.")

    return waiting


def _worth_remembering(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A URL that may hold a secret is not written down."""
    url = urlsplit(flags.get("base_url", ""))
    left_out = {"resume", "resume_run", "detach", *(["base_url"] if "@" in url.netloc or url.query else [])}
    return {name: value for name, value in flags.items() if name not in left_out}


def _notices(lab: Lab, settings: Settings, proposers: Proposers) -> Iterator[str]:
    ranking = lab.ranking
    yield f"Searching {ranking.problem} on {ranking.device}, under the {ranking.contract} contract."
    if proposers.agents:
        names = ", ".join(agent.name for agent in proposers.agents)
        yield f"Proposing with {names}, {proposers.seats} at a time."
        yield from model_warnings(settings)
        yield from References(lab.workspace.references).notices()
    else:
        yield "No model: only the tuner and the composer propose. Set OPENAI_API_KEY, --base-url or --agent."
        if steers(lab.history()):
            yield "They do not read steers, but for the cases that one names. The rest waits for a model."
    if settings.on_end:  # it may come from the run that is being resumed
        yield f"When the search ends, it runs: {one_line(redact(settings.on_end), 100)}"
    for name in _unpriced_models(settings, proposers):
        yield f"The price of {name} is unknown, so tokens are capped. Give it under [prices] in harness.toml."


def _choose_proposers(
    lab: Lab, settings: Settings, agents: Sequence[Proposer], advisor: Proposer | None
) -> Proposers:
    automatic: list[tuple[Origin, SelfDirected]] = []
    aim = match_timed(settings.case, lab.timed_cases())
    if not settings.no_compose:
        automatic.append(("composer", Composer(beside_agents=bool(agents))))
    if not settings.no_tune:
        tuner = Tuner(
            settings.random_seed, at_once=trials_at_once(lab, settings), aim=aim, beside_agents=bool(agents)
        )
        automatic.append(("tuner", tuner))
    seats = (settings.agents or AGENTS_PER_DEVICE * lab.backend_info.slots) if agents else 0
    return Proposers(agents, seats, advisor, automatic, settings.random_seed, aim)


def trials_at_once(lab: Lab, settings: Settings) -> int:
    """Enough to keep each device busy while other trials compile."""
    if lab.backend_info.queued:  # one visit takes them all
        per_device = MOST_TRIALS_AT_ONCE
    elif lab.ranking.device_type == "cpu" or settings.backend.startswith("popcorn"):
        per_device = 1
    elif settings.backend == "local":  # a compiler that takes the timed kernel's core would slow its launches
        per_device = max(1, min(TRIALS_PER_GPU, _cores() // (2 * lab.backend_info.slots)))
    else:
        per_device = REMOTE_TRIALS_PER_GPU
    return min(per_device * lab.backend_info.slots, MOST_TRIALS_AT_ONCE)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_to_resume(workspace: Workspace, named: str | None) -> str:
    with Archive(workspace.candidates) as archive:
        marks = archive.history().events(RunMark)
    runs = list(dict.fromkeys(mark.run for mark in reversed(marks) if mark.site == archive.site))
    if not runs:
        hint = " If what it imported is your own lost workspace, use `harness restore`." if marks else ""
        raise UsageError(
            "nothing_to_resume", f"No search has run in this workspace. Start one without --resume.{hint}"
        )
    if named and named not in runs:
        raise UsageError(
            "nothing_to_resume",
            f"This workspace has no run {named!r:.80}. Its latest are {', '.join(runs[:5])}.",
        )
    run = named or runs[0]
    if not _RUN_ID.fullmatch(run):
        raise UsageError("nothing_to_resume", f"{run!r:.80} is not a run's id. Start one without --resume.")
    return run


def _unpriced_models(settings: Settings, proposers: Proposers) -> list[str]:
    names = [agent.name for agent in proposers.agents] + (
        [settings.advisor] if proposers.advisor and settings.advisor else []
    )
    return [name for name in names if not price_known(settings, name)]


def _choose_limits(lab: Lab, settings: Settings, proposers: Proposers) -> Mapping[str, float]:
    """The defaults, then what a resumed run had, then what the settings say."""
    given = {name: float(value) for name in LIMIT_NAMES if (value := getattr(settings, name)) is not None}
    defaults = {"hours": DEFAULT_HOURS}
    if proposers.agents:
        defaults["budget_usd"] = DEFAULT_BUDGET_USD
        if _unpriced_models(settings, proposers):
            defaults["max_tokens"] = DEFAULT_UNPRICED_TOKENS
    elif lab.ranking.device_type == "cpu" and not given:
        defaults["hours"] = CPU_TRIAL_SECONDS / 3600
    return {**defaults, **limits_of(lab.history(), lab.run), **given}
