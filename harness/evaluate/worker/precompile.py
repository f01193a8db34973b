"""Fills a candidate's build cache in a worker that has no GPU, so that compiling never holds one.

Importing the candidate builds its extensions. Calling it on tensors without data makes NVRTC compile what
each shape needs, and shows which Triton kernels it would launch. What fails here is left for the real worker.
"""

import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from harness.evaluate.layout import Node, Slot, build, unpickle
from harness.evaluate.worker.absent_gpu import AsIfOnGpu
from harness.problems.protocol import Tree

MAX_THREADS = 16


@dataclass
class Built:
    errors: list[Exception] = field(default_factory=list)
    triton_kernels: dict[str, Any] = field(default_factory=dict)  # by their hash


def precompile(kernel: Callable[[Tree], Tree], inputs: Sequence[Node], with_triton: bool) -> Built:
    built = Built()
    launches: list[Callable[[], object]] = []

    def attempt(work: Callable[[], object]) -> None:
        try:
            with AsIfOnGpu():
                work()
        except Exception as error:
            built.errors.append(error)

    if with_triton:
        triton = importlib.import_module("triton")
        _only_compile(triton, launches, built.triton_kernels)
    with ThreadPoolExecutor(spare_cores()) as pool:
        list(pool.map(attempt, [partial(kernel, build(node, _without_data, unpickle)) for node in inputs]))
        if launches:
            try:
                with triton.AsyncCompileMode(pool):
                    for launch in launches:
                        attempt(launch)
            except Exception as error:
                built.errors.append(error)
            _build_launchers(built.triton_kernels, pool)
    return built


def spare_cores() -> int:
    """A judge and its worker are timing meanwhile."""
    return max(1, min(MAX_THREADS, len(os.sched_getaffinity(0)) - 2))


def _without_data(slot: Slot) -> torch.Tensor:
    return torch.empty_strided(slot.shape, slot.stride, dtype=getattr(torch, slot.dtype), device="meta")


def _only_compile(triton: Any, launches: list[Callable[[], object]], compiled: dict[str, Any]) -> None:
    """From now on, a launch is only noted. Carrying it out later compiles its kernel, and notes that."""
    major, minor = torch.cuda.get_device_capability()
    target = triton.backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
            get_benchmarker=lambda: None,
        )
    )
    run, compile_kernel = triton.JITFunction.run, triton.compiler.compile
    launched = MagicMock()  # one for all, since making one takes far longer than a launch

    def note_launch(function: Any, grid: Any, *arguments: Any, **options: Any) -> Any:
        launches.append(partial(function.run, *arguments, grid=grid, warmup=True, **options))
        return launched

    def compile_and_note(*arguments: Any, **options: Any) -> Any:
        kernel = compile_kernel(*arguments, **options)
        return compiled.setdefault(kernel.hash, kernel)

    def try_config(tuner: Any, *arguments: Any, config: Any, **options: Any) -> list[float]:
        tuner.fn.run(*arguments, **options, **config.all_kwargs())
        return [0.0, 0.0, 0.0]

    triton.compiler.compile = compile_and_note
    triton.runtime.KernelInterface.__getitem__ = lambda function, grid: partial(note_launch, function, grid)
    triton.JITFunction.run = lambda *arguments, **options: run(*arguments, **options | {"warmup": True})
    triton.runtime.Autotuner._bench = try_config
    triton.runtime.Autotuner.check_disk_cache = lambda tuner, key, configs, benchmark: benchmark()


def _build_launchers(compiled: dict[str, Any], pool: Executor) -> None:
    """Triton also builds a small C module for each signature."""
    with suppress(ImportError):
        cuda = importlib.import_module("triton.backends.nvidia.driver")
        pool.submit(cuda.CudaUtils)
        for kernel in {str(each.src.signature): each for each in compiled.values()}.values():
            pool.submit(cuda.CudaLauncher, kernel.src, kernel.metadata)
