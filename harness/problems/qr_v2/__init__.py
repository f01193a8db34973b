"""Batched QR factorisation of square FP32 matrices, in the compact form of torch.geqrf."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.bundle import Entry
from harness.core.records import Contract, DeviceType
from harness.core.sources import Source
from harness.problems.protocol import Case, Oracle, Seed
from harness.problems.qr_v2 import cases
from harness.workspace import packaged

SEEDS = (
    Seed("reference.py", "reference", "torch.geqrf, the baseline of every speedup."),
    Seed("blocked_torch.py", "blocked-torch", "Blocked Householder with WY updates, in plain PyTorch."),
    Seed(
        "blocked_triton.py",
        "blocked-triton",
        "Blocked Householder with Triton kernels for the panel and the update.",
        device_types=("cuda",),
    ),
    Seed(
        "searched",
        "persistent-left-looking",
        "From a search: 32 columns at a time in mma accumulators, and Triton where shared memory is short.",
        device_types=("cuda",),
    ),
    Seed(
        "hopper",
        "register-strips",
        "Left-looking strips in tensor-core accumulators, with Gram-matrix panels, in one launch.",
        device_types=("cuda",),
        architectures=("sm_90",),
    ),
)

INPUT_CODE = [
    Path(__file__).with_name(f"{name}.py") for name in ("cases", "batches", "kinds", "gallery", "draws")
]

# Kernels written for the contest import these two names for their annotations.
_TYPE_NAMES = "import torch\n\ninput_t = torch.Tensor\noutput_t = tuple[torch.Tensor, torch.Tensor]\n"


class QrProblem:
    name = "qr_v2"
    locator = "qr_v2"
    checks_version = 2
    keeps_input = True

    def digest(self, device_type: DeviceType) -> str:
        timed = [case.params for case in self.benchmarks(device_type)]
        text = json.dumps([timed, cases.RESIDUAL_FACTOR, cases.ORTHOGONALITY_FACTOR], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def tests(self, device_type: DeviceType) -> Sequence[Case]:
        return cases.tests(device_type)

    def benchmarks(self, device_type: DeviceType) -> Sequence[Case]:
        return cases.benchmarks(device_type)

    def robustness(self, device_type: DeviceType) -> Sequence[Case]:
        return cases.robustness(device_type)

    def notices(self, device_type: DeviceType) -> Sequence[str]:
        return ()

    def reference(self) -> Source:
        # Installers may link packaged files to their cache, which Source.read would refuse.
        return Source.read((packaged("seed_kernels") / "reference.py").resolve())

    def compiled_reference(self) -> Source | None:
        return None  # it is one call of a library

    def seeds(self) -> Sequence[Seed]:
        return SEEDS

    def support_files(self) -> Mapping[str, str]:
        return {"task.py": _TYPE_NAMES}

    def input_code(self) -> Sequence[Path]:
        return INPUT_CODE

    def entry(self, forms: Sequence[str]) -> Entry:
        return Entry()

    def statement(self) -> tuple[str, Mapping[str, Any]]:
        return "problems/qr_v2.md", {}

    def oracle(self, contract: Contract = "strict") -> Oracle:
        from harness.problems.qr_v2.oracle import QrOracle

        return QrOracle()
