"""Checked passes of one candidate: each call in one is checked, and has an input that no kernel has seen."""

import secrets
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.core.statuses import FAILED_ON_AN_INPUT
from harness.evaluate.faults import CandidateFault
from harness.evaluate.judge import replay
from harness.evaluate.judge.session import Result, Session
from harness.evaluate.layout import Layout, plan
from harness.problems.protocol import Case, Finding, Oracle, Tree

TEST_HOLD_SECONDS = 5e-4


def lay_out(oracle: Oracle, inputs: Sequence[Tree]) -> Layout:
    return plan(inputs, [oracle.output_like(data) for data in inputs])


@dataclass(eq=False)
class CheckedCalls:
    session: Session
    oracle: Oracle
    keeps_input: bool
    failure_dir: str
    label: str  # names the candidate in the command that replays a failure
    limit_shares: dict[str, float] = field(default_factory=dict)
    latest_share: float = 0.0  # the largest of any limit, in the latest pass
    check_seconds: float = 0.0  # of the latest pass

    def test(self, case: Case) -> Result:
        return self.run(case, hold=TEST_HOLD_SECONDS, poison=True)

    def redraw(self, case: Case, calls: int) -> Result:
        """Many draws would also find the rare inputs on which a check refuses its own reference."""
        return self.run(case, calls, TEST_HOLD_SECONDS, poison=True, if_reference_passes=True)

    def run(
        self,
        case: Case,
        calls: int = 1,
        hold: float = 0,
        keep: bool = False,
        seed: int | None = None,
        poison: bool = False,
        if_reference_passes: bool = False,
    ) -> Result:
        seed = secrets.randbits(63) if seed is None else seed
        inputs = self.oracle.generate(case, seed, self.session.device, calls)
        return self.run_on(inputs, replay.Recipe(case, seed, calls), hold, keep, poison, if_reference_passes)

    def run_on(
        self,
        inputs: list[Tree],
        recipe: replay.Recipe,
        hold: float,
        keep: bool = False,
        poison: bool = False,
        if_reference_passes: bool = False,
    ) -> Result:
        culprit = inputs[0]
        try:
            result = self.session.run(inputs, lay_out(self.oracle, inputs), hold, keep, poison)
            if self.keeps_input and result.changed_inputs:
                self.session.fail("wrong", "It changed its input, which must stay as it was.")
            kept = result.output_bytes
            if keep and not self.keeps_input:  # a folder's checker may work in the output that it is given
                kept = kept.clone()
            start = time.monotonic()
            finding = self.oracle.check(inputs, result.outputs, result.changed_inputs, recipe.case.variation)
            self.check_seconds = time.monotonic() - start
            if if_reference_passes and finding.reference_fails:
                finding = Finding()
            self.latest_share = max(finding.limit_shares.values(), default=0.0)
            for name, share in finding.limit_shares.items():
                self.limit_shares[name] = max(share, self.limit_shares.get(name, 0.0))
            if finding.error:
                culprit = inputs[finding.call] if finding.excerpt is None else finding.excerpt
                which = f"Call {finding.call + 1} of {len(inputs)} in a row: " if len(inputs) > 1 else ""
                if finding.reference_fails:
                    which += "The reference fails on this input too, so the problem's check needs mending. "
                self.session.fail("wrong", which + self.session.tidy(finding.error))
            return replace(
                result, outputs=[], changed_inputs=None, output_bytes=kept if keep else kept.new_empty(0)
            )
        except CandidateFault as fault:
            fault.message = f"{recipe.case.name}: {fault.message}"
            if self.failure_dir and fault.status in FAILED_ON_AN_INPUT - {"timeout"}:
                name = f"{self.session.spec.source}-{recipe.case.name}"
                if saved := replay.save(Path(self.failure_dir), name, recipe, culprit):
                    command = shlex.join(["harness", "evaluate", self.label, "--replay", str(saved)])
                    fault.message += f"\nReplay it with: {command}"
            raise
