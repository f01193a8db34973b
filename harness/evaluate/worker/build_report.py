"""What a build without the GPU shows: errors, warnings, each kernel's registers and spills, and its code."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.evaluate import diagnostics
from harness.evaluate.channel import Message
from harness.evaluate.worker.absent_gpu import AbsentGpu
from harness.evaluate.worker.compiler_warnings import triton_log, warnings_in
from harness.evaluate.worker.nvidia_tools import find_tool
from harness.evaluate.worker.precompile import Built, spare_cores

MAX_KERNELS = 24
MAX_ERRORS = 3
MAX_WARNINGS = 12
LISTING_LINES = 120
REGISTERS_PER_BLOCK = 65536

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)


@dataclass(frozen=True)
class _Kernel:
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int  # those given at the launch
    texts: dict[str, Any] = field(default_factory=dict)  # Triton's stages, such as ttgir and ptx


def report(
    built: Built, gpu: AbsentGpu, modules: str, name: str, form: str, first_line: int, matching: str
) -> Message:
    failures = list(dict.fromkeys(diagnostics.describe(error, modules) for error in built.errors))
    errors = [message for status, message in failures if status == "build_error"]
    lines = [f"It does not build:\n{message}" for message in errors[:MAX_ERRORS]]
    lines += [
        f"The host code stopped here, which may only be because the tensors hold no data:\n{message}"
        for status, message in failures[:MAX_ERRORS]
        if status != "build_error"
    ]
    kernels = [kernel for kernel in _kernels(built, gpu) if name.lower() in kernel.name.lower()]
    if not kernels:
        lines.append(f"No Triton or NVRTC kernel{f' with {name!r} in its name' if name else ''} was built.")
    elif find_tool("cuobjdump") is None:
        lines.append(
            f"{len(kernels)} kernels were built. Their details take cuobjdump, which is not installed."
        )
    elif form:
        lines += _listing(kernels, form, first_line, matching)
    else:
        usage = [_usage(kernel, gpu.properties["shared_memory_per_block_optin"]) for kernel in kernels]
        errors += [line for line, fits in usage if not fits]
        rows = list(dict.fromkeys(line for line, _ in sorted(usage, key=lambda row: row[1])))
        lines.append("Built for sm_{major}{minor}:".format(**gpu.properties))
        lines += rows[:MAX_KERNELS]
        if len(rows) > MAX_KERNELS:
            lines.append(f"... and {len(rows) - MAX_KERNELS} more. Name a kernel or a case to see those.")
    if not form:
        lines += [f"The extension {name} was built." for name in _extensions()]
        lines += _warnings(gpu.nvrtc_logs, kernels)
    return {"text": "\n".join(lines), "ok": not errors}


def _extensions() -> list[str]:
    """Those of `load_inline` that this process has loaded."""
    folder = re.escape(os.environ["TORCH_EXTENSIONS_DIR"])
    return sorted(set(re.findall(rf"{folder}/.*/(\w+)\.so$", Path("/proc/self/maps").read_text(), re.M)))


def _warnings(nvrtc_logs: Sequence[str], kernels: Sequence[_Kernel]) -> list[str]:
    with ThreadPoolExecutor(spare_cores()) as pool:
        triton_logs = pool.map(triton_log, [kernel.texts["ptx"] for kernel in kernels if kernel.texts])
        found = warnings_in([*nvrtc_logs, *triton_logs])
    lines = ["Warnings:"] * bool(found) + [f"  {line}" for line in found[:MAX_WARNINGS]]
    return lines + [f"... and {len(found) - MAX_WARNINGS} more."] * (len(found) > MAX_WARNINGS)


def _kernels(built: Built, gpu: AbsentGpu) -> Iterator[_Kernel]:
    for loaded in gpu.kernels.values():
        threads, shared_bytes = (max(sizes) for sizes in zip((0, 0), *loaded.launches, strict=True))
        yield _Kernel(loaded.name, loaded.cubin, threads, shared_bytes)
    for kernel in built.triton_kernels.values():
        threads = 32 * kernel.metadata.num_warps
        yield _Kernel(kernel.name, kernel.asm["cubin"], threads, kernel.metadata.shared, kernel.asm)


def _usage(kernel: _Kernel, most_shared: int) -> tuple[str, bool]:
    """A line, and whether the GPU can launch it."""
    found = {match[0]: match[1:] for match in _USAGE.findall(_dump(kernel, "-res-usage"))}
    if kernel.name not in found:
        return f"  {kernel.name}: its module holds no machine code of this name.", not found
    registers, stack, static = map(int, found[kernel.name])
    shared = kernel.shared_bytes + max(0, static - 1024)  # from sm_90 on, 1 KiB of it is the system's
    parts = [f"{registers} registers", f"{shared / 1024:.1f} KiB shared"]
    parts += [f"{kernel.threads} threads"] if kernel.threads else []
    parts += [f"{stack} B of local memory (spills, or an array that is indexed at run time)"] if stack else []
    fits = (
        shared <= most_shared and kernel.threads <= 1024 and registers * kernel.threads <= REGISTERS_PER_BLOCK
    )
    limits = f"1024 threads, {REGISTERS_PER_BLOCK} registers and {most_shared >> 10} KiB"
    return f"  {kernel.name}: {', '.join(parts)}" + (
        "" if fits else f". TOO LARGE: a block has {limits}."
    ), fits


def _listing(kernels: Sequence[_Kernel], form: str, first_line: int, matching: str) -> list[str]:
    kernel = kernels[0]
    lines = [f"{kernel.name}, the first of {len(kernels)} that match."] if len(kernels) > 1 else []
    if form == "sass":
        instructions = _INSTRUCTION.findall(_dump(kernel, "-sass", "-fun", kernel.name))
        mix = Counter(re.sub(r"^@\S+ ", "", text).split()[0].split(".")[0] for _, text in instructions)
        counts = ", ".join(f"{name} {count}" for name, count in mix.most_common(16))
        lines.append(f"{len(instructions)} instructions: {counts}")
        code = [f"{address} {text}" for address, text in instructions]
    elif isinstance(text := kernel.texts.get(form), str):
        code = [
            re.sub(r" loc\(#loc\d*\)", "", line)[:200] for line in text.splitlines() if line[:4] != "#loc"
        ]
    else:
        return [
            f"There is no {form} for {kernel.name}. Every kernel has sass, and Triton's have ttgir and ptx."
        ]
    wanted = [
        (number, line)
        for number, line in enumerate(code, 1)
        if number >= first_line and matching.lower() in line.lower()
    ]
    lines += [f"{number}: {line}" if matching else line for number, line in wanted[:LISTING_LINES]]
    if len(wanted) > LISTING_LINES:
        lines.append(f"Of {len(code)} lines, the next is {wanted[LISTING_LINES][0]}.")
    elif matching and not wanted:
        lines.append(f"No line holds {matching!r}.")
    return lines


def _dump(kernel: _Kernel, *options: str) -> str:
    tool = find_tool("cuobjdump")
    assert tool is not None
    Path("kernel.cubin").write_bytes(kernel.cubin)
    environment = {**os.environ, "NVDISASM_PATH": str((find_tool("nvdisasm") or tool).parent)}
    command = [str(tool), *options, "kernel.cubin"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace").stdout
