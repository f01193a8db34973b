"""The kernel that the search wrote. `harness evaluate seed_kernels/searched` checks it on a GPU."""

import re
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


def test_it_is_the_nights_leader_and_descends_from_the_triton_seed(tmp_path):
    harness(tmp_path, "import", ROOT / "examples" / "night.archive")
    records = {record["id"]: record for record in harness_json(tmp_path, "leaderboard", "--all")}
    assert next(iter(records)) == SOURCE.id
    line = [records[SOURCE.id]]
    for each in line:
        line += [records[parent] for parent in each["parents"] if records[parent] not in line]
    (seed,) = (each for each in line if each["origin"] not in ("model", "tuner", "composer"))
    assert line[0]["verified"] and (seed["origin"], seed["idea"]) == ("seed", "blocked-triton")


def built(architecture, *sizes):
    pytest.importorskip("cuda.bindings.nvrtc")
    forms = {str(n): layout.plan([torch.empty(2, n, n, device="meta")], []).inputs[0] for n in sizes}
    probe = Probe("compile", SOURCE, cases=tuple(forms), architecture=architecture)
    with closing(LocalBackend(BackendOptions(device="cpu", rules="popcorn"))) as host:
        findings = host.probe(probe, Target({"multi_processor_count": 108}, forms))
    assert findings.ok, findings.text
    return re.findall(r"^  (\w+): \d+ registers", findings.text, re.MULTILINE)


@pytest.mark.parametrize(("architecture", "largest"), [("sm_80", 512), ("sm_89", 384), ("sm_100", 4096)])
def test_it_builds_for_each_card_and_takes_triton_beyond_its_shared_memory(architecture, largest):
    beyond = [largest + 4] if largest < 4096 else []
    kernels = built(architecture, 32, largest, *beyond)
    assert kernels[:2] == ["small_qr", "left_qr"] and "left_qr" not in kernels[2:]
    assert ("update_trailing" in kernels) == bool(beyond)
