"""The seam between the search and wherever candidates run. Everything here passes through the codec."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from harness.core.probes import Findings, Probe, Target
from harness.core.records import CaseTime, Contract, DeviceType, Environment, Pairing, Ranking, Verdict
from harness.core.sources import Source
from harness.problems.protocol import Case, Problem


@dataclass(frozen=True)
class BackendOptions:
    problem: str = "qr_v2"  # a locator
    device: str = "auto"  # auto, cuda, cuda:N or cpu
    contract: Contract = "strict"
    timeout: float | None = None  # on one candidate's run; None for the device's default
    build_timeout: float | None = None
    sandbox: bool = True
    rules: str = ""  # "popcorn" adds that server's rules to the static stage
    hidden: tuple[str, ...] = ()  # paths that no candidate may read: the workspace
    cache_dir: str = ""  # keeps build caches from one command to the next; by default they end with it


@dataclass(frozen=True)
class BackendInfo:
    """What a backend measures on."""

    ranking: Ranking
    environment: Environment
    checks_version: int
    slots: int = 1  # how many devices take jobs at once
    facts: Mapping[str, str] = field(default_factory=dict)  # for a kernel's author: SMs, shared memory, ...
    floor_us: Mapping[str, float] = field(default_factory=dict)  # the roofline of each timed case
    notices: tuple[str, ...] = ()  # for the user, such as "No GPU was found, so this runs on the CPU."
    target: Target | None = None  # on a GPU
    queued: bool = False  # an answer may take any time to come, and that is no fault
    rationed: bool = False  # each timing is a submission to another's server, so none is made for a speedup
    verified_by: str = ""  # what "verified" rests on, in a sentence or two
    verified_forms: tuple[str, ...] = ()  # of the inputs that a promoted file may give its kernel


@dataclass(frozen=True)
class Rivals:
    """What a candidate has to beat, for a worker that cannot ask: it pairs and verifies in the same visit."""

    leader: Source | None = None
    leader_times: tuple[CaseTime, ...] = ()
    best_times: tuple[tuple[CaseTime, ...], ...] = ()  # those of each shape's fastest verified candidate


@dataclass(frozen=True)
class Job:
    source: Source
    cases: tuple[str, ...] = ()  # names of tests and timed cases; empty for all. A subset ends `partial`.
    verify: bool = False  # build from cold, and add the robustness set
    parent: str = ""  # a source whose build cache this one may start from
    leader_us: Mapping[str, float] = field(default_factory=dict)  # a clearly slower one gets fewer passes
    failure_dir: str = ""  # where to save a failing input
    replay: str = ""  # check only the input saved in this file
    label: str = ""  # the path that the user gave, for the command that replays a failure; else the id
    diagnose: bool = False  # after a fault on the GPU, add what compute-sanitizer finds
    hard_cases: tuple[str, ...] = ()  # of the robustness set: those that are run come first, on many draws
    rivals: Rivals | None = None  # set if it is to contend for the lead, and the backend is queued


def all_cases(problem: Problem, device_type: DeviceType) -> list[Case]:
    return [*problem.tests(device_type), *problem.benchmarks(device_type), *problem.robustness(device_type)]


def health_check(problem: Problem, device_type: DeviceType) -> Job:
    """A small job that passes on any working machine."""
    smallest = min(problem.benchmarks(device_type), key=lambda case: case.least_bytes)
    return Job(problem.reference(), cases=(smallest.name,))


class Backend(Protocol):
    """Methods block, and may be called from several threads.

    A fault of the machine or the harness comes back as `inconclusive`, and the caller tries again.
    Only one that trying again cannot mend raises HarnessError.
    """

    def info(self) -> BackendInfo: ...

    def evaluate(self, job: Job) -> Verdict: ...

    def compare(
        self, challenger: Source, incumbent: Source, cases: tuple[str, ...] = (), most_rows: int = 0
    ) -> Pairing:
        """Times both on one GPU, with every output checked, until the answer is clear or `most_rows`."""

    def probe(self, probe: Probe) -> Findings:
        """Runs the source confined like a candidate. A failure, whoever's it is, is in the text."""

    def close(self) -> None:
        """Ends every process. Jobs in flight return at once as `inconclusive`."""
