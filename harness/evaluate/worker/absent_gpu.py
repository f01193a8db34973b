"""Lets a candidate's host code run where there is no GPU, so that it reaches every compilation."""

import ctypes
import importlib
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

_GPU = torch.device("cuda:0")
_ANSWERS = {"is_cuda": True, "is_meta": False, "device": _GPU, "get_device": 0}
_RETURNS_A_VALUE = re.compile("Get|Create|Load|Add|Instantiate|Occupancy|Retain|Encode|MemAlloc")
_PROPERTIES = {
    "MULTIPROCESSOR_COUNT": "multi_processor_count",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": "shared_memory_per_block_optin",
    "COMPUTE_CAPABILITY_MAJOR": "major",
    "COMPUTE_CAPABILITY_MINOR": "minor",
}


class AsIfOnGpu(TorchFunctionMode):
    """Tensors without data say that they are on the GPU."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        if name in _ANSWERS and getattr(next(iter(arguments), None), "is_meta", False):  # not torch.device()
            return _ANSWERS[name]
        if name == "cuda" or (name == "to" and str(next(iter(arguments[1:]), "")).startswith("cuda")):
            return arguments[0].to("meta")
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "meta"
        return function(*arguments, **options)


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> "_HostGenerator":
        return super().__new__(cls)


@dataclass(eq=False)
class LoadedKernel:
    """One that the candidate loaded through the driver."""

    name: str
    cubin: bytes
    launches: set[tuple[int, int]] = field(default_factory=set)  # threads, and bytes of shared memory


class AbsentGpu:
    def __init__(self, properties: Mapping[str, Any]) -> None:
        self.properties = properties
        self.kernels: dict[int, LoadedKernel] = {}  # by handle
        self.nvrtc_logs: list[str] = []

    def install(self) -> None:
        properties = self.properties
        answers = {
            "is_available": True,
            "current_device": 0,
            "device_count": 1,
            "init": None,
            "synchronize": None,
            "is_current_stream_capturing": False,
            "get_device_name": properties["name"],
            "get_device_capability": (properties["major"], properties["minor"]),
            "get_device_properties": SimpleNamespace(**properties),
            **dict.fromkeys(("device", "device_of", "graph", "stream"), nullcontext()),
            **dict.fromkeys(("CUDAGraph", "Event", "Stream", "current_stream"), MagicMock(cuda_stream=0)),
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *arguments, _answer=answer, **options: _answer)
        vars(torch)["Generator"] = _HostGenerator
        _pretend_in_backwards()
        with suppress(ImportError):
            self._replace_driver(importlib.import_module("cuda.bindings.driver"))

    def _replace_driver(self, driver: Any) -> None:
        def succeed(answer: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
            return driver.CUresult.CUDA_SUCCESS, *answer(*arguments, **options)

        answers = {
            **dict.fromkeys(("cuModuleLoadData", "cuModuleLoadDataEx", "cuLibraryLoadData"), _load),
            **dict.fromkeys(("cuModuleGetFunction", "cuLibraryGetKernel"), self._function),
            "cuKernelGetFunction": lambda kernel: [kernel],
            "cuLaunchKernel": self._launch,
            "cuLaunchCooperativeKernel": self._launch,
            "cuLaunchKernelEx": self._launch_by_config,
            "cuDeviceGetAttribute": self._attribute,
        }
        for name in [name for name in vars(driver) if re.match("cu[A-Z]", name)]:
            values = [1] if _RETURNS_A_VALUE.search(name) else []
            answer = answers.get(name, lambda *arguments, _values=values, **options: _values)
            setattr(driver, name, partial(succeed, answer))

    def _function(self, module: bytes, name: bytes) -> list[int]:
        kernel = LoadedKernel(name.decode(), module)
        self.kernels[id(kernel)] = kernel
        return [id(kernel)]

    def _launch(self, function: Any, *sizes: Any) -> list[Any]:
        if kernel := self.kernels.get(int(function)):
            kernel.launches.add((sizes[3] * sizes[4] * sizes[5], sizes[6]))
        return []

    def _launch_by_config(self, config: Any, function: Any, *arguments: Any) -> list[Any]:
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        return self._launch(function, 1, 1, 1, *block, config.sharedMemBytes)

    def _attribute(self, attribute: Any, device: Any) -> list[int]:
        name = _PROPERTIES.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), "")
        return [self.properties.get(name, 1)]


def _pretend_in_backwards() -> None:
    """Autograd runs a backward with the mode turned off."""
    node: Any = torch.autograd.function.BackwardCFunction
    apply = node.apply

    def apply_as_if_on_gpu(*arguments: Any) -> Any:
        with AsIfOnGpu():
            return apply(*arguments)

    node.apply = apply_as_if_on_gpu


def _load(image: Any, *options: Any) -> list[bytes]:
    return [b"" if isinstance(image, int | ctypes.c_void_p) else bytes(image)]
