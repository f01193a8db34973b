"""Where the time of one timed case goes, in a few lines. Advice only: no rank depends on it."""

import math
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from harness.core.codec import from_json
from harness.core.probes import COSTLIEST
from harness.evaluate.channel import Message
from harness.evaluate.faults import CandidateFault
from harness.evaluate.judge.checked_calls import CheckedCalls, lay_out
from harness.evaluate.judge.context import JudgeContext
from harness.evaluate.processes.worker_handle import WorkerSpec
from harness.problems.protocol import Case

NEGLIGIBLE = 0.005  # as a share of the time


@dataclass(frozen=True)
class _Row:
    name: str
    count: int
    us: float
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    registers: int = 0
    shared_bytes: int = 0
    local_bytes: int = 0


@dataclass(frozen=True)
class _Trace:
    busy_us: float
    count: int
    rows: tuple[_Row, ...]


def profile(context: JudgeContext, spec: WorkerSpec, name: str, kernel: str) -> str:
    return _collect(
        context, spec, lambda checked: _profile(context, checked, context.timed([name])[0], kernel)
    )


def sanitize(context: JudgeContext, spec: WorkerSpec, name: str, check: str) -> str:
    if not context.device.on_gpu:
        return "compute-sanitizer checks GPU kernels, and this runs on the CPU."
    case = next(case for case in context.cases if case.name == name)
    request = {"op": "sanitize", "check": check}
    return _collect(context, spec, lambda checked: _lines(_show(context, checked, case, request)))


def _collect(context: JudgeContext, spec: WorkerSpec, work: Callable[[CheckedCalls], Iterable[str]]) -> str:
    with context.start(spec) as checked:
        lines: list[str] = []
        try:
            for line in work(checked):
                lines.append(line)
        except CandidateFault as fault:
            lines.append(f"The profile ends here ({fault.status}). {fault.message}")
        except ValueError:
            lines.append("The profile ends here (rejected). Its process described the profile wrongly.")
        return checked.session.tidy("\n".join(lines), limit=6000)


def _show(context: JudgeContext, checked: CheckedCalls, case: Case, request: Message) -> Message:
    inputs = context.oracle.generate(case, secrets.randbits(63), context.device.torch_device)
    return checked.session.show(inputs, lay_out(context.oracle, inputs), request)


def _lines(reply: Message) -> tuple[str, ...]:
    return from_json(tuple[str, ...], reply.get("lines"))


def _profile(context: JudgeContext, checked: CheckedCalls, case: Case, kernel: str) -> Iterator[str]:
    on_gpu = context.device.on_gpu
    if on_gpu:
        checked.session.ask({"op": "watch"})
    checked.session.load()
    checked.test(case)
    if checked.session.interpreted:
        yield "It runs in Triton's interpreter here. Profiling it takes a GPU."
        return
    us = context.stopwatch(checked, case).measure(None).us
    floor = context.device.roofline(case) * 1e6
    roofline = f", {us / floor:.1f} times the roofline of {floor:,.1f} µs" if floor else ""
    yield f"{case.name}: {us:,.1f} µs a call{roofline}."
    trace = from_json(_Trace, _show(context, checked, case, {"op": "trace"}))
    if trace.count == 1:
        what = "launch keeps the GPU busy" if on_gpu else "PyTorch operation runs"
    else:
        what = "launches keep the GPU busy" if on_gpu else "PyTorch operations run"
    yield f"In one traced call, {trace.count} {what} for {trace.busy_us:,.1f} µs:"
    yield from (_describe(row, trace.busy_us) for row in trace.rows)
    if (rest := trace.busy_us - sum(row.us for row in trace.rows)) > NEGLIGIBLE * trace.busy_us:
        yield f"{rest / trace.busy_us:5.0%} {rest:10,.1f} µs in all others"
    if (unseen := us - trace.busy_us) > NEGLIGIBLE * us:
        where = (
            "the GPU waits for the host or between launches" if on_gpu else "Python, or code outside PyTorch"
        )
        yield f"Not attributed: {unseen:,.1f} µs, {unseen / us:.0%} of the call ({where})."
    if on_gpu and kernel and trace.rows:
        name = _short(trace.rows[0].name).rpartition("::")[2] if kernel == COSTLIEST else kernel
        yield from _lines(_show(context, checked, case, {"op": "stalls", "kernel": name}))


def _describe(row: _Row, busy_us: float) -> str:
    line = f"{row.us / (busy_us or 1):5.0%} {row.us:10,.1f} µs {row.count:5}× {_short(row.name)}"
    if row.registers:
        spills = f", {row.local_bytes} B of local memory (spills)" if row.local_bytes else ""
        line += (
            f" [{math.prod(row.grid[:3])} blocks of {math.prod(row.block[:3])}, {row.registers} registers, "
            f"{row.shared_bytes >> 10} KiB shared{spills}]"
        )
    return line


def _short(name: str) -> str:
    """Without its return type, template arguments and parameters."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return (re.split(r"[<(]", name)[0].strip() or name)[-70:]
