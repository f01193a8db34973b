"""Compiles a candidate in a worker without the GPU, which meanwhile times others."""

import json
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace

from harness.core.probes import Findings, Probe, Target
from harness.core.sources import PACKAGE, Source
from harness.errors import UsageError
from harness.evaluate.channel import Message
from harness.evaluate.faults import CandidateFault
from harness.evaluate.processes.work_dirs import WorkDir
from harness.evaluate.processes.worker_handle import WorkerHandle
from harness.evaluate.supervisor import static
from harness.evaluate.supervisor.devices import DevicePool

LEAST_SECONDS = 180  # a short build limit is there to free the device, which this does not hold
SHARED_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
}  # of one block


def prebuild(
    pool: DevicePool,
    target: Target,
    source: Source,
    work_dir: WorkDir,
    cases: Iterable[str],
    folder: str = "",
) -> bool:
    """Of the source's kernel, or of the one in that folder of it. False if there was nothing to build.

    A failure is left for the worker on the GPU to report.
    """
    inputs = {json.dumps(target.forms[name]) for name in cases}
    wanted = {f"{source.id}{folder} {form}" for form in inputs}
    if not static.compilers(*source.files.values()) or wanted <= work_dir.built:
        return False
    with suppress(CandidateFault):
        _build(pool, target, source, work_dir, cases, None, folder)
        work_dir.built.update(wanted)
    return True


def compile_report(pool: DevicePool, target: Target, probe: Probe, work_dir: WorkDir) -> Findings:
    if probe.architecture:
        target = replace(target, card={**target.card, **_properties_of(probe.architecture)})
    listing: Message = {"name": probe.kernel, "form": probe.tool}
    listing |= {"first_line": probe.first_line, "matching": probe.matching}
    reply = _build(pool, target, probe.source, work_dir, probe.cases, listing)
    return Findings(reply["text"], ok=reply.get("ok") is True)


def _properties_of(architecture: str) -> Message:
    if architecture not in SHARED_KIB:
        raise UsageError(
            "usage", f"{architecture!r:.40} is none of the architectures {', '.join(SHARED_KIB)}."
        )
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    shared = SHARED_KIB[architecture] << 10
    return {
        "name": architecture,
        "major": major,
        "minor": minor,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_multiprocessor": shared + 1024,
    }


def _build(
    pool: DevicePool,
    target: Target,
    source: Source,
    work_dir: WorkDir,
    cases: Iterable[str],
    listing: Message | None,
    folder: str = "",
) -> Message:
    inputs = list({str(target.forms[name]): target.forms[name] for name in cases}.values())
    spec = pool.worker_spec(work_dir, None, source, "cuda")
    environment = {**spec.policy.environment, **build_environment(target)}
    spec = replace(
        spec,
        policy=replace(spec.policy, environment=environment),
        build_seconds=max(spec.build_seconds, LEAST_SECONDS),
    )
    try:
        with closing(WorkerHandle(pool.requests(), spec, precompile=True)) as worker:
            worker.ask({"op": "pretend", "properties": target.card})
            worker.ask({"op": "load", "package": f"{PACKAGE}.{folder}" if folder else PACKAGE}, building=True)
            reply = worker.ask({"op": "precompile", "inputs": inputs, "listing": listing}, building=True)
            return reply | {"text": worker.tidy(str(reply.get("text")), limit=12_000)}
    finally:
        work_dir.unlock_builds()


def build_environment(target: Target) -> dict[str, str]:
    """So that workers with and without the GPU build the same extension."""
    return {"TORCH_CUDA_ARCH_LIST": "{major}.{minor}".format(**target.card)}
