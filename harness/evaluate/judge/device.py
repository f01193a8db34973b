"""The device that a judge measures on: what it is, what it can do at best, and whether we have it alone."""

import hashlib
import importlib.metadata
import os
import platform
import re
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from harness.core.records import DeviceType, Environment
from harness.errors import UsageError
from harness.evaluate.buffers import checked, driver
from harness.evaluate.faults import MachineFault
from harness.problems.protocol import Case

_CANARY_BYTES = 256 << 20
_CANARY_STEPS = 64  # together longer than the slice of time that the driver gives a process
_CANARY_LIMIT = 1.25
_LAUNCH_SECONDS = 2e-6  # without it, a tiny case seems to have the most to gain however fast it is


def choose_devices(wanted: str) -> list[torch.device]:
    """The devices that `wanted` stands for. Of unlike GPUs, only those like the first can share a ranking."""
    if wanted == "cpu":
        return [torch.device("cpu")]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        _refuse_an_unusable_gpu(" ".join(str(warning.message) for warning in warned))
        if wanted.startswith("cuda"):
            build = "" if torch.version.cuda else " (this torch was built without CUDA)"
            raise UsageError(
                "no_gpu", f"No CUDA GPU was found{build}. Check nvidia-smi, or use --device cpu."
            )
        return [torch.device("cpu")]
    if wanted.startswith("cuda:"):
        if int(wanted[5:]) >= count:
            raise UsageError("no_gpu", f"There is no {wanted}. Use cuda:0 to cuda:{count - 1}.")
        return [torch.device("cuda", int(wanted[5:]))]
    names = [torch.cuda.get_device_name(index) for index in range(count)]
    return [torch.device("cuda", index) for index, name in enumerate(names) if name == names[0]]


def _refuse_an_unusable_gpu(warning: str) -> None:
    """Torch only warns of a GPU that it cannot use, and a search would then spend its night on the CPU."""
    reason = warning.partition(" (Triggered internally")[0].removeprefix("CUDA initialization: ").strip()
    if "too old" in reason:
        remedy = (
            f"This torch needs a driver for CUDA {torch.version.cuda}. Update the driver, or install a torch "
            "that was built for the CUDA version that nvidia-smi shows"
        )
    elif not _has_a_gpu():
        return
    elif not torch.version.cuda:
        reason, remedy = "It was built without CUDA.", "Install a torch that was built with CUDA"
    elif reason:
        remedy = "Check that nvidia-smi works"
    else:
        return
    raise UsageError(
        "no_gpu",
        f"Torch cannot use this machine's GPU: {reason}\n{remedy}. To run on the CPU, use --device cpu.",
    )


def _has_a_gpu() -> bool:
    """Whether the system offers one, whatever torch makes of it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def identity(device: torch.device) -> str:
    """As CUDA_VISIBLE_DEVICES takes it, and the same in every process."""
    if device.type != "cuda":
        return ""
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if (index := device.index or 0) < len(visible) and visible[index].startswith("MIG-"):
        return visible[index]
    properties = torch.cuda.get_device_properties(device)
    return f"{'MIG' if 'MIG' in properties.name.split() else 'GPU'}-{properties.uuid}"


class Device:
    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.on_gpu = device.type == "cuda"
        self.type: DeviceType = "cuda" if self.on_gpu else "cpu"
        if self.on_gpu:
            torch.cuda.set_device(device)
            self._properties = torch.cuda.get_device_properties(device)
        self.name: str = self._properties.name if self.on_gpu else f"CPU ({_processor()})"
        self._ballast = torch.zeros((_CANARY_BYTES if self.on_gpu else 4 << 20) // 4, device=device)
        self.bytes_per_second = 2 * self._ballast.nbytes / self._best(lambda: self._ballast.add_(1))
        n, dtype = (4096, torch.float16) if self.on_gpu else (256, torch.float32)
        matrix = torch.randn((n, n), dtype=dtype, device=device)
        self.flops = 2 * n**3 / self._best(lambda: matrix @ matrix)

    def reserve(self, size: int) -> None:
        """Takes memory into torch's cache, so that no candidate can leave the judge without."""
        if self.on_gpu:
            torch.cuda.empty_cache()  # what testing the check has left
            size = min(size, torch.cuda.mem_get_info(self.torch_device)[0] // 4)
            torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    def roofline(self, case: Case) -> float:
        work = max(case.least_bytes / self.bytes_per_second, case.least_flops / self.flops)
        return max(work, _LAUNCH_SECONDS) if work and self.on_gpu else work

    def least_possible(self, size: int) -> float:
        """Seconds that moving so many bytes takes at least, with every doubt in the kernel's favour."""
        if not self.on_gpu:
            return size / 2e12
        beyond_cache = max(0, size - 2 * int(self._properties.L2_cache_size))
        return max(size / (10 * self._peak), beyond_cache / (1.5 * self._peak))

    def require_quiet(self) -> None:
        """The canary: like steps take like times, unless the GPU turns to another process between them."""
        if not self.on_gpu:
            return
        for attempt in range(4):
            time.sleep(0.05 * attempt)
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(_CANARY_STEPS + 1)]
            for mark in marks:
                self._ballast.add_(1)
                mark.record()
            torch.cuda.synchronize(self.torch_device)
            steps = [first.elapsed_time(second) for first, second in zip(marks, marks[1:], strict=False)]  # noqa: RUF007
            if (slowdown := statistics.fmean(steps) / statistics.median(steps)) < _CANARY_LIMIT:
                return
        raise MachineFault(
            f"Another process is using the GPU: a fixed kernel took {slowdown:.1f} times its usual time."
        )

    def is_crowded(self) -> bool:
        """With no worker alive: whether others hold most of the memory."""
        if not self.on_gpu:
            return False
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return free + torch.cuda.memory_reserved(self.torch_device) < total / 2

    def environment(self) -> Environment:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        with suppress(importlib.metadata.PackageNotFoundError):
            versions["triton"] = importlib.metadata.version("triton")
        architecture = platform.machine()
        if self.on_gpu:
            versions["driver"] = _driver_version()
            architecture = f"sm_{self._properties.major}{self._properties.minor}"
        gpu = _digest(identity(self.torch_device)) if self.on_gpu else ""
        return Environment(_digest(platform.node()), gpu, architecture, versions=versions)

    def facts(self) -> dict[str, str]:
        bandwidth = f"{self.bytes_per_second / 1e9:,.0f} GB/s"
        if not self.on_gpu:
            size = f"{self._ballast.nbytes >> 20} MiB, which a cache may hold"
            return {
                "threads": "1",
                "vector instructions": torch.backends.cpu.get_cpu_capability(),
                "memory bandwidth, measured": f"{bandwidth} on {size}",
                "FP32 products, measured": f"{self.flops / 1e9:,.0f} GFLOP/s",
            }
        properties = self._properties
        return {
            "SMs": str(properties.multi_processor_count),
            "shared memory per block": f"{properties.shared_memory_per_block_optin // 1024} KiB",
            "registers per SM": str(properties.regs_per_multiprocessor),
            "L2 cache": f"{properties.L2_cache_size >> 20} MiB",
            "memory": f"{properties.total_memory >> 30} GiB",
            "memory bandwidth, measured": bandwidth,
            "FP16 products, measured": f"{self.flops / 1e12:,.0f} TFLOP/s",
            "CUDA": str(torch.version.cuda),
        }

    def properties(self) -> dict[str, int | str]:
        values = {name: getattr(self._properties, name) for name in dir(self._properties) if name[0] != "_"}
        return {name: value for name, value in values.items() if isinstance(value, int | str)}

    @cached_property
    def _peak(self) -> float:
        """The rated bandwidth, since a measured one is too low if the GPU was busy."""
        properties = self._properties
        rated = (
            getattr(properties, "memory_clock_rate", 0) * 1e3 * getattr(properties, "memory_bus_width", 0) / 4
        )
        return max(float(rated), self.bytes_per_second)

    def _best(self, work: Callable[[], object]) -> float:
        times, repeats = [], 8 if self.on_gpu else 1
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if self.on_gpu:
                torch.cuda.synchronize(self.torch_device)
            times.append((time.perf_counter() - start) / repeats)
        return min(times)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(found[1].split())
    return platform.machine()


def _driver_version() -> str:
    with suppress(OSError):
        if found := re.search(r"\s(\d+\.\d+(\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text()):
            return found[1]
    return f"CUDA {checked(driver().cuDriverGetVersion())}"
