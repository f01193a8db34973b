"""The kernel that the search wrote. `harness evaluate seed_kernels/searched` checks it on a GPU."""

from contextlib import closing

import pytest
import torch

from harness.core.probes import Probe, Target
from harness.core.sources import Source
from harness.evaluate import layout
from harness.evaluate.protocol import BackendOptions
from harness.evaluate.supervisor.local import LocalBackend
from tests.support.cli import ROOT, harness, harness_json

SOURCE = Source.read(ROOT / "seed_kernels" / "searched")


def test_the_night_verified_it_and_it_descends_from_the_triton_seed(tmp_path):
    harness(tmp_path, "import", ROOT / "examples" / "night.archive")
    records = {record["id"]: record for record in harness_json(tmp_path, "leaderboard", "--all")}
    line = [records[SOURCE.id]]
    for each in line:
        line += [records[parent] for parent in each["parents"] if records[parent] not in line]
    (seed,) = (each for each in line if each["origin"] not in ("model", "tuner", "composer"))
    assert line[0]["verified"] and (seed["origin"], seed["idea"]) == ("seed", "blocked-triton")


@pytest.mark.parametrize(
    ("architecture", "kernel"),
    [("sm_90", "dataflow_qr"), *((other, "update_trailing") for other in ("sm_80", "sm_89", "sm_100"))],
)
def test_it_builds_for_each_card_within_its_shared_memory(architecture, kernel):
    pytest.importorskip("cuda.bindings.nvrtc")
    forms = {
        str(size): layout.plan([torch.empty(2, size, size, device="meta")], []).inputs[0]
        for size in (32, 176)
    }
    probe = Probe("compile", SOURCE, cases=tuple(forms), architecture=architecture)
    with closing(LocalBackend(BackendOptions(device="cpu", rules="popcorn"))) as host:
        findings = host.probe(probe, Target({"multi_processor_count": 108}, forms))
    assert findings.ok and "tiny_qr" in findings.text and kernel in findings.text, findings.text
