"""Compiles this folder's CUDA C++ with NVRTC and launches it on torch's current stream."""

import ctypes
import struct
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

FOLDER = Path(__file__).parent

# torch.cuda.current_stream() builds an object, which takes as long as the 32×32 kernel runs.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]


@cache
def is_hopper(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


@cache
def build(name: str, **constants: float) -> bytes:
    """The cubin of one .cu file. Needs no GPU."""
    headers = sorted(FOLDER.glob("*.cuh"))
    program = checked(
        nvrtc.nvrtcCreateProgram(
            (FOLDER / name).read_bytes(),
            name.encode(),
            len(headers),
            [header.read_bytes() for header in headers],
            [header.name.encode() for header in headers],
        )
    )
    options = ["-arch=sm_90a", "-std=c++17", *(f"-D{key}={value}" for key, value in constants.items())]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{name} does not compile:\n{log.decode(errors='replace')}")
        binary = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Arguments(threading.local):
    """A kernel's packed arguments. One per thread, as a launch reads them without the interpreter's lock."""

    def __init__(self, signature: str, device: int) -> None:
        self.values = ctypes.create_string_buffer(struct.calcsize(signature))
        ends = [struct.calcsize(signature[: i + 1]) for i in range(len(signature))]
        offsets = [end - struct.calcsize(code) for end, code in zip(ends, signature, strict=True)]
        self.pointers = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(self.values) + o for o in offsets)
        )
        self.address = ctypes.addressof(self.pointers)
        # A new thread has no context until something asks for one.
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))


class Kernel:
    """A loaded kernel. `signature` is in the codes of `struct`.

    Blocks that wait for each other pass `cluster`. They are launched cooperatively, so that the driver
    starts either all of them or none.
    """

    def __init__(
        self,
        cubin: bytes,
        name: str,
        signature: str,
        device: int,
        *,
        threads: int,
        shared_bytes: int,
        cluster: int = 0,
    ) -> None:
        self.device, self.threads, self.shared_bytes, self.cluster = device, threads, shared_bytes, cluster
        self.pack = struct.Struct(signature).pack_into
        self.arguments = Arguments(signature, device)
        self.module = checked(driver.cuModuleLoadData(cubin))
        self.function = checked(driver.cuModuleGetFunction(self.module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        self.start = driver.cuLaunchCooperativeKernel if cluster else driver.cuLaunchKernel
        self.extra = () if cluster else (0,)
        self.resident_clusters = self._count_resident_clusters() if cluster else 0

    def _count_resident_clusters(self) -> int:
        if self.cluster == 1:
            per_sm = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self.function, self.threads, self.shared_bytes
            )
            return checked(per_sm) * torch.cuda.get_device_properties(self.device).multi_processor_count
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        return checked(driver.cuOccupancyMaxActiveClusters(self.function, config))

    def launch(self, blocks: int, *values: int) -> None:
        arguments = self.arguments
        self.pack(arguments.values, 0, *values)
        stream = _raw_stream(self.device)
        checked(
            self.start(
                self.function,
                blocks,
                1,
                1,
                self.threads,
                1,
                1,
                self.shared_bytes,
                stream,
                arguments.address,
                *self.extra,
            )
        )

    def zero_words(self, address: int, count: int) -> None:
        _ = self.arguments.address  # gives a new thread its context
        checked(driver.cuMemsetD32Async(address, 0, count, _raw_stream(self.device)))
