"""The tools that look at the working copy without earning a score."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.agent.briefing import case_names, matching_cases
from harness.agent.text import clip
from harness.agent.tools.files import Files
from harness.agent.tools.toolbox import Pending, Refusal
from harness.config import Settings
from harness.core.probes import OTHER_FOLDER, Probe, ProbeKind
from harness.core.records import Pairing
from harness.core.sources import Source
from harness.proposers import AssignmentContext
from harness.results.significance import bounded_ratio, case_ratios

MAX_VARIANTS = 4
MAX_OUTPUT_CHARACTERS = 8_000


@dataclass
class Probes:
    say: Callable[..., str]  # words a message of the prompts
    files: Files
    parent: str  # whose build cache a probe may start from
    context: AssignmentContext
    settings: Settings
    claim_device: Callable[[], None]  # raises Refusal once the assignment may not wait for the device again
    _count = 0

    def compile(
        self,
        case: str = "",
        architecture: str = "",
        kernel: str = "",
        listing: str = "",
        first_line: int = 1,
        matching: str = "",
    ) -> str:
        details = {"kernel": kernel, "tool": listing, "first_line": first_line, "matching": matching}
        cases = self._cases(case) if case else ()
        probe = self._probe("compile", cases=cases, architecture=architecture, **details)
        self.context.say("compiling")
        findings = self.context.probe(probe)
        if not findings.ok:
            raise Refusal("output", text=clip(findings.text, MAX_OUTPUT_CHARACTERS))
        return findings.text

    def run_script(self, script: str, other: str = "", on_host: bool = False) -> str | Pending:
        beside = self.files.candidate(other).files if other else {}
        source = Source(
            {**self.files.source.files, **{f"{OTHER_FOLDER}/{name}": text for name, text in beside.items()}}
        )
        seconds = None if on_host else self.settings.script_timeout
        return self._run(
            Probe("script", source, self.parent, script=script, seconds=seconds, on_host=on_host),
            "running a script",
        )

    def profile(self, case: str, kernel: str = "") -> str | Pending:
        name, kernel = self._cases(case)[0], "" if self.settings.no_nvidia_tools else kernel
        return self._run(self._probe("profile", cases=(name,), kernel=kernel), f"profiling {name}")

    def sanitize(self, case: str, races: bool = False) -> str | Pending:
        name = self._cases(case, with_tests=True)[0]
        probe = self._probe("sanitize", cases=(name,), tool="racecheck" if races else "memcheck")
        return self._run(probe, f"sanitizing {name}")

    def compare(self, variants: Sequence[str], case: str = "") -> Pending:
        cases, source = self._cases(case) if case else (), self.files.source
        if not 1 <= len(variants) <= MAX_VARIANTS:
            raise Refusal("variant_count", most=MAX_VARIANTS)
        others = [
            _with_constants(source, text) if "=" in text else self.files.candidate(text) for text in variants
        ]
        self._use_device(len(others))

        def row(name: str, pairing: Pairing) -> dict[str, Any]:
            if pairing.failure:
                whose = "The working copy" if pairing.failed_source == source.id else "It"
                return {"name": name, "failure": pairing.failure, "whose": whose}
            return {
                "name": name,
                "failure": None,
                "whole": bounded_ratio(pairing),
                "cases": case_ratios(pairing),
            }

        def work() -> str:
            self.context.say("comparing variants")
            pairings = self.context.time_against(source, others, cases)
            return self.say("compared", rows=list(map(row, variants, pairings)))

        return Pending(work)

    def _probe(self, kind: ProbeKind, **details: Any) -> Probe:
        return Probe(kind, self.files.source, self.parent, **details)

    def _run(self, probe: Probe, doing: str) -> str | Pending:
        def work() -> str:
            self.context.say(doing)
            return self.say("output", text=clip(self.context.probe(probe).text, MAX_OUTPUT_CHARACTERS))

        if not probe.needs_device:
            return work()
        self._use_device()
        return Pending(work)

    def _use_device(self, count: int = 1) -> None:
        self.claim_device()
        if self._count + count > self.settings.max_probes:
            raise Refusal("probes_spent", left=self.settings.max_probes - self._count)
        self._count += count

    def _cases(self, text: str, with_tests: bool = False) -> tuple[str, ...]:
        evidence = self.context.evidence()
        if not (names := matching_cases(evidence, [text], with_tests)):
            raise Refusal("no_case", text=text[:80], names=case_names(evidence))
        return (text,) if text in names else tuple(names)


def _with_constants(source: Source, settings: str) -> Source:
    """`settings` is like "BLOCK=64, WARPS=8", and names constants at the top level of Python files."""
    for name, _, value in (setting.partition("=") for setting in re.split(r",\s*(?=\w+\s*=)", settings)):
        line = re.compile(
            rf"^({re.escape(name.strip())}(?:: [^=\n]+)? = )[^#\n]*?(?=\s*(?:#|$))", re.MULTILINE
        )
        paths = [path for path, text in source.files.items() if path.endswith(".py") and line.search(text)]
        if not paths:
            raise Refusal("no_constant", name=name.strip()[:80])
        for path in paths:
            replacement = r"\g<1>" + value.strip().replace("\\", "\\\\")
            source = source.with_file(path, line.sub(replacement, source.files[path]))
    return source
