"""Results, and what they may be compared with. Small, frozen, and free of behaviour."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Origin = Literal["seed", "model", "tuner", "composer", "submitted"]
Status = Literal[
    "ok", "partial", "pending", "wrong", "build_error", "crash", "timeout", "rejected", "inconclusive"
]
DeviceType = Literal["cuda", "cpu"]
DEVICE_NAME = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
Contract = Literal["strict", "contest"]
Baseline = Literal["reference", "compiled"]  # the second is torch.compile of the first


@dataclass(frozen=True)
class Ranking:
    """The results that may be compared with each other."""

    problem: str
    cases: str  # a digest of the timed cases and the tolerances
    contract: Contract
    timing: str  # the method, with its version
    device: str  # the model, such as "NVIDIA H200" or "CPU (AMD EPYC 9654)"
    device_type: DeviceType

    @cached_property
    def name(self) -> str:
        parts = (self.problem, self.cases, self.contract, self.timing, self.device)
        digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:6]
        return f"{self.problem}/{self.device}/{self.contract}/{digest}"


@dataclass(frozen=True)
class Environment:
    """Where a measurement was made."""

    machine: str = ""  # a digest: an archive that is shared should not carry host names
    card: str = ""  # a digest of which GPU it was; archives store it under this name
    architecture: str = ""  # such as "sm_90" or "x86_64"
    confinement: tuple[str, ...] = ()  # the layers that held; empty with --no-sandbox
    versions: Mapping[str, str] = field(default_factory=dict)  # driver, torch, triton, python


@dataclass(frozen=True)
class CaseTime:
    name: str
    us: float
    stderr_us: float
    shape: str = ""  # of the input's tensors: "640x512x512", several joined by commas
    passes: int = 0


@dataclass(frozen=True)
class Verdict:
    """What an evaluator found out about one source."""

    status: Status
    message: str = ""
    stage: str = ""  # where it failed: static, build, tests, timing or robustness
    cases: tuple[CaseTime, ...] = ()
    verified: bool = False  # built from cold, it passed the contract's robustness set
    checks_version: int = 0
    limit_shares: Mapping[str, float] = field(default_factory=dict)  # the worst share of each tolerance
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    device_seconds: float = 0.0  # how long it held the device
    environment: Environment = Environment()
    redrawn: tuple[str, ...] = ()  # cases of the robustness set that it passed on many draws


@dataclass(frozen=True)
class Pairing:
    """Interleaved timings of two sources on one GPU.

    Each row comes from one fresh pair of workers, and has a time for every name in `cases`.
    """

    cases: tuple[str, ...] = ()
    challenger_us: tuple[tuple[float, ...], ...] = ()
    incumbent_us: tuple[tuple[float, ...], ...] = ()
    failure: Verdict | None = None  # set when the pairing did not finish
    failed_source: str = ""  # whose failure that is; empty when it is the machine's
    device_seconds: float = 0.0
    tf32: Mapping[str, bool] = field(default_factory=dict)  # as the incumbent's process had it set


@dataclass(frozen=True)
class PairedSpeedup:
    """A baseline's time over a kernel's, between its 95% bounds."""

    ratio: float
    low: float
    high: float
    outcome: str  # faster or slower if that is beyond doubt, and else level


@dataclass(frozen=True)
class Record:
    """A source as one ranking sees it: a view over its attempts and measurements."""

    id: str
    parents: tuple[str, ...]
    idea: str
    origin: Origin
    note: str
    problem: str
    device: str
    ranking: str
    status: Status
    verified: bool
    message: str
    score_us: float | None
    speedup: float | None
    cases: tuple[CaseTime, ...]
    stage: str = ""
    limit_shares: Mapping[str, float] = field(default_factory=dict)
    confinement: tuple[str, ...] = ()
    time: float = 0.0  # of its earliest attempt, in seconds since the epoch
    site: str = ""  # the archive that first stored the measurement shown
    is_reference: bool = False
    speedup_compiled: float | None = None
    paired: Mapping[str, PairedSpeedup] = field(default_factory=dict)  # by baseline
    tf32: Mapping[str, bool] = field(default_factory=dict)  # the reference's settings in those pairings
    compiled_us: float | None = None  # the score of that baseline in the ranking's latest pairing with it
    compile_failure: str = ""  # why torch.compile of the reference could not be timed
