"""The kernel that the search wrote. `harness evaluate seed_kernels/searched` checks it on a GPU."""

from contextlib import closing

import pytest
import torch

from harness.core.probes import Probe, Target
from harness.core.sources import Source
from harness.evaluate import layout
from harness.evaluate.protocol import BackendOptions
from harness.evaluate.supervisor.local import LocalBackend
from harness.problems import load_problem
from tests.support.cli import ROOT, harness, harness_json

SOURCE = Source.read(ROOT / "seed_kernels" / "searched")


def test_it_is_the_nights_leader_and_descends_from_the_triton_seed(tmp_path):
    harness(tmp_path, "import", ROOT / "examples" / "night.archive")
    records = {record["id"]: record for record in harness_json(tmp_path, "leaderboard", "--all")}
    record = next(iter(records.values()))
    assert (record["id"], record["verified"]) == (SOURCE.id, True)
    line = [record]
    for each in line:
        line += [records[parent] for parent in each["parents"] if records[parent] not in line]
    (seed,) = (each for each in line if each["origin"] not in ("model", "tuner", "composer"))
    assert (seed["origin"], seed["idea"]) == ("seed", "blocked-triton")


@pytest.mark.parametrize(
    ("architecture", "kernels"),
    [
        ("sm_80", ["qr_tiny", "update_trailing"]),
        ("sm_89", ["qr_tiny", "update_trailing"]),
        ("sm_100", ["qr_tiny", "pipeline_qr", "relay_qr", "blocked_qr", "update_trailing"]),
    ],
)
def test_every_timed_shape_builds_for_other_cards_within_their_shared_memory(architecture, kernels):
    pytest.importorskip("cuda.bindings.nvrtc")
    shapes = {(case.params["batch"], case.params["n"]) for case in load_problem("qr_v2").benchmarks("cuda")}
    forms = {
        str(n): layout.plan([torch.empty(batch, n, n, device="meta")], []).inputs[0] for batch, n in shapes
    }
    probe = Probe("compile", SOURCE, cases=tuple(forms), architecture=architecture)
    with closing(LocalBackend(BackendOptions(device="cpu", rules="popcorn"))) as host:
        findings = host.probe(probe, Target({"multi_processor_count": 108}, forms))
    assert findings.ok and findings.text.startswith(f"Built for {architecture}:"), findings.text
    assert all(f"  {kernel}: " in findings.text for kernel in kernels), findings.text
