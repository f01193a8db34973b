"""Compiles this folder's CUDA C++ with NVRTC and launches it on torch's current stream."""

import ctypes
import math
import re
import struct
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

FOLDER = Path(__file__).parent

Factor = Callable[[int, int, int], None]  # takes the addresses of A, H and τ

# What torch's own compiled code calls. The public forms cost as much as the whole 32×32 kernel.
try:
    allocate = torch._C._dynamo.guards._empty_strided_cuda
    current_device = torch._C._cuda_getDevice
    current_stream = torch._C._cuda_getCurrentRawStream
except AttributeError:
    allocate = lambda size, stride, dtype: torch.empty(size, dtype=dtype, device="cuda")  # noqa: E731
    current_device = torch.cuda.current_device
    current_stream = lambda device: torch.cuda.current_stream(device).cuda_stream  # noqa: E731


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]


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


def enter_context(device: int) -> None:
    """A new thread has no context until something asks for one."""
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))


def tensor_map(device: int, address: int, sizes: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """Describes a contiguous FP32 tensor to the copy engine, innermost dimension first."""
    enter_context(device)
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            len(sizes),
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(4 * math.prod(sizes[:outer])) for outer in range(1, len(sizes))],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


class Launch(threading.local):
    """One thread's arguments for a kernel. The driver reads them without the interpreter's lock."""

    def __init__(
        self,
        signature: str,
        device: int,
        threads: int,
        shared_bytes: int,
        cooperative: bool,
        overlaps: bool = False,
    ) -> None:
        values = ctypes.create_string_buffer(struct.calcsize(signature))
        fields = re.finditer(r"\d*(\D)", signature)
        offsets = [struct.calcsize(f"{signature[: field.start()]}0{field[1]}") for field in fields]
        pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(values) + at for at in offsets))
        config = driver.CUlaunchConfig()
        config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        attribute, kinds = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
        if cooperative:
            attribute.id, attribute.value.cooperative = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        else:
            attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = int(overlaps)
        config.attrs, config.numAttrs = [attribute], 1
        self.parts = values, pointers, config, ctypes.c_void_p(config.getPtr())
        self.grid_and_stream = None
        enter_context(device)


class Kernel:
    """A loaded kernel. `signature` is in the codes of `struct`.

    Blocks that wait for each other pass `cluster`. They are launched cooperatively, so that the driver
    starts either all of them or none. A kernel that calls await_earlier_kernel passes `overlaps`.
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
        overlaps: bool = False,
    ) -> None:
        self.device = device
        self.pack = struct.Struct(signature).pack_into
        self.local = Launch(signature, device, threads, shared_bytes, cluster > 0, overlaps)
        self.module = checked(driver.cuModuleLoadData(cubin))
        self.function = checked(driver.cuModuleGetFunction(self.module, name.encode()))
        # Called directly, because the bindings add over a microsecond to a call of eight.
        self.start = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        self.handle = ctypes.c_void_p(int(self.function))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        if cluster > 1:
            config = driver.CUlaunchConfig()
            config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
            config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, threads, shared_bytes
            self.resident_clusters = checked(driver.cuOccupancyMaxActiveClusters(self.function, config))
        else:
            self.resident_clusters = torch.cuda.get_device_properties(device).multi_processor_count

    def launch(self, blocks: int, *arguments: int | bytes) -> None:
        local = self.local
        values, pointers, config, config_address = local.parts
        self.pack(values, 0, *arguments)
        wanted = blocks, current_stream(self.device)
        if wanted != local.grid_and_stream:
            config.gridDimX, config.hStream = blocks, driver.CUstream(wanted[1])
            local.grid_and_stream = wanted
        if status := self.start(config_address, self.handle, pointers, None):
            checked((driver.CUresult(status),))
