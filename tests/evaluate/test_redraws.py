"""How many further draws a case gets. The clock and the kernel's calls are simulated."""

from types import SimpleNamespace

import pytest

from harness.core.sources import Source
from harness.evaluate.judge import stages
from harness.evaluate.protocol import Job
from harness.problems import load_problem

QR = load_problem("qr_v2")


@pytest.mark.parametrize(("is_hard", "share", "passes"), [(True, 0.5, 1), (False, 0.9, 1), (True, 0.9, 9)])
def test_a_hard_case_near_a_limit_is_drawn_for_longer(monkeypatch, is_hard, share, passes):
    made = []

    def redraw(case, calls):
        made.append(calls)
        return SimpleNamespace(was_building=False)

    monkeypatch.setattr(stages, "time", SimpleNamespace(monotonic=lambda: 0.6 * len(made)))
    context = SimpleNamespace(problem=QR, device=SimpleNamespace(type="cuda"), contract="strict")
    (case,) = (case for case in QR.robustness("cuda") if case.name == "113x33 gallery")
    checked = SimpleNamespace(redraw=redraw, latest_share=share)
    stages._Stages(context, Job(Source({"kernel.py": ""})))._redraw(checked, case, is_hard)
    assert len(made) == passes
