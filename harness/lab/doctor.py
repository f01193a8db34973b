"""Finds out whether a search would work here, by trying each thing that it needs."""

import importlib.util
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from harness.agent.setup import check_setup, model_warnings, probe_models
from harness.agent.tools.references import References
from harness.archive import Archive
from harness.config import Settings
from harness.core.records import Pairing
from harness.core.statuses import PASSED
from harness.errors import HarnessError
from harness.evaluate.backends import open_backend
from harness.evaluate.protocol import Job
from harness.evaluate.sandbox import probing
from harness.lab.opening import backend_options, choose_problem
from harness.workspace import Workspace

LEAST_FREE_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str  # with the remedy, if it failed
    required: bool = True  # it must be mended before a search


def examine(
    workspace: Workspace,
    settings: Settings,
    call: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> list[Check]:
    """Only with `call` is anything sent to a model. `say` is told what a backend waits for."""
    checks = [*_storage(workspace), _device(workspace, settings, say)]
    if settings.backend == "local":
        checks += [*_compilers(), *_confinement(settings)]
    checks += _references(workspace)
    return [*checks, *_models(workspace, settings, call)]


def _models(workspace: Workspace, settings: Settings, call: bool) -> Iterator[Check]:
    checks = [Check(*check) for check in check_setup(settings, workspace)]
    if not all(check.ok for check in checks):
        yield from checks
        return
    probes = probe_models(settings, workspace) if call else []
    for check in checks:
        yield replace(check, detail=check.detail.replace(" (not tried)", "")) if probes else check
    yield from (Check("cache", False, warning, False) for warning in model_warnings(settings))
    for probe in probes:
        # What would not end a search is not required, but only a tool call proves the model.
        yield Check(f"call {probe.model}", probe.calls_tools, probe.detail, probe.calls_tools or not probe.ok)
    if call and not probes:
        yield Check("call", False, "There is no model to call. Set OPENAI_API_KEY or --base-url.", False)


def _storage(workspace: Workspace) -> Iterator[Check]:
    try:
        with Archive(workspace.candidates) as archive:
            damage = " ".join(archive.damage())
            held = f"{len(archive.history().sources())} candidates in {archive.path}"
            yield Check("archive", not damage, damage or held)
    except HarnessError as error:
        yield Check("archive", False, error.message)
    free = shutil.disk_usage(workspace.root).free
    enough = free >= LEAST_FREE_BYTES
    yield Check(
        "disk", enough, f"{free / 1e9:.1f} GB free" + ("" if enough else ". Free 2 GB for a night."), False
    )


def _device(workspace: Workspace, settings: Settings, say: Callable[[str], None]) -> Check:
    try:
        problem = choose_problem(workspace, settings)
        options = backend_options(workspace, settings, problem)
        with closing(open_backend(settings.backend, options, cache(say), say)) as backend:
            info = backend.info()
            largest = max(problem.benchmarks(info.ranking.device_type), key=lambda case: case.least_bytes)
            reference, cases = problem.reference(), (largest.name,)
            verdict, pairing = backend.evaluate(Job(reference, cases=cases)), Pairing()
            # Two workers need more of a GPU's memory than one, and no kernel takes the lead without them.
            if (
                verdict.status in PASSED
                and info.ranking.device_type == "cuda"
                and not (info.queued or info.rationed)
            ):
                pairing = backend.compare(reference, reference, cases, 1)
    except HarnessError as error:
        return Check("device", False, error.message)
    if verdict.status not in PASSED:
        return Check(
            "device", False, f"The reference of {problem.name} is {verdict.status}: {verdict.message}"
        )
    if failure := pairing.failure:
        ending = f"but a pairing on {largest.name} is {failure.status}: {failure.message}"
        return Check("device", False, f"The reference of {problem.name} runs alone, {ending}")
    versions = ", ".join(f"{name} {version}" for name, version in info.environment.versions.items())
    found = f"{info.slots} × {info.ranking.device} runs the reference of {problem.name} ({versions})."
    return Check("device", True, " ".join([found, *info.notices]))


def _compilers() -> Iterator[Check]:
    packages = {
        "triton": ("triton", "Triton kernels need it: pip install triton."),
        "nvrtc": ("cuda.bindings", "CUDA C++ kernels need it: pip install cuda-bindings."),
    }
    for name, (module, remedy) in packages.items():
        found = _importable(module)
        yield Check(name, found, f"{module} is installed" if found else remedy, False)
    programs = {
        "gcc": "Triton builds its launchers with a C compiler: install gcc.",
        "g++": "Only kernels that use load_inline need it: install g++.",
        "ninja": "Only kernels that use load_inline need it: pip install ninja, and have it on the PATH.",
        "nvcc": "Only kernels that use load_inline need it: install the CUDA toolkit.",
        "ncu": "Only a profile's hardware counters need it: install Nsight Compute.",
    }
    for name, remedy in programs.items():
        path = shutil.which(name)
        yield Check(name, path is not None, path or remedy, False)
    yield _python_header()


def _python_header() -> Check:
    # Debian's default scheme points to /usr/local, so Triton and torch look under this one.
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    remedy = (
        f"Triton and load_inline need {header}: install python{sysconfig.get_python_version()}-dev, "
        "or use a Python that uv has installed."
    )
    return Check("Python.h", header.is_file(), str(header) if header.is_file() else remedy, False)


def _references(workspace: Workspace) -> Iterator[Check]:
    if workspace.references.is_dir():
        references = References(workspace.references)
        notices = " ".join(references.notices())
        yield Check("references", not notices, notices or f"Models see all {len(references):,}.", False)


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _confinement(settings: Settings) -> Iterator[Check]:
    for number, layer in enumerate(probing.probe()):
        detail = layer.detail if layer.ok else f"{layer.detail} {layer.remedy}"
        yield Check(layer.name, layer.ok, detail, required=number == 0 and not settings.no_sandbox)
