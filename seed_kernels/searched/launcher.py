"""Compiles the .cu files beside this one with NVRTC, and launches their kernels in the default queue of work.

    scale = launcher.load("scale.cu", "scale", "PPif", TILE=64)  # once for each set of constants
    launch = scale.bind(blocks, threads, shared=0)  # once for each shape
    launch(x.data_ptr(), y.data_ptr(), n, 0.5)

The kernel is `extern "C" __global__`. Its file may include its siblings, <cuda_fp16.h> and <cuda_bf16.h>.
"""

import ctypes
import struct
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc  # type: ignore[import-untyped]

FOLDER = Path(__file__).parent

Size = int | tuple[int, int, int]


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]


def load(file: str, name: str, signature: str, **constants: int) -> "Kernel":
    """`signature` has a letter for each argument: P for a pointer, i for int, q for long long, f for float.

    The constants become macros. Keep the result where a call is short: finding it again takes a microsecond.
    """
    return _load(torch.cuda.current_device(), file, name, signature, tuple(constants.items()))


def most_shared_bytes() -> int:
    """That one block can have on this card."""
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).shared_memory_per_block_optin)


class Kernel:
    def __init__(self, function: Any, signature: str) -> None:
        self._function = function
        self._pack = struct.Struct(signature).pack_into
        self._values = ctypes.create_string_buffer(struct.calcsize(signature) + 1)
        offsets = [struct.calcsize(f"{signature[:at]}0{code}") for at, code in enumerate(signature)]
        self._pointers = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(self._values) + at for at in offsets)
        )
        self._address = ctypes.addressof(self._pointers)
        self._allowed_shared = 0
        self._lock = threading.Lock()  # the driver reads the arguments without the interpreter's lock

    def bind(self, grid: Size, block: Size, shared: int = 0, cluster: int = 1, together: bool = False) -> Any:
        """A function that launches the kernel with its arguments, all else being settled here.

        `shared` is in bytes. Blocks may wait for each other only within a `cluster`, which takes sm_90, or
        if they start `together`: a cooperative launch, which fails unless all fit on the card at once.
        """
        self._allow_shared(shared)
        config = _config((*_three(grid), *_three(block)), shared, cluster, together)
        start, function, address = driver.cuLaunchKernelEx, self._function, self._address
        pack, values, lock = self._pack, self._values, self._lock

        def launch(*arguments: float) -> None:
            with lock:
                pack(values, 0, *arguments)
                result = start(config, function, address, 0)
            if result[0]:
                checked(result)

        return launch

    def _allow_shared(self, shared: int) -> None:
        if shared > self._allowed_shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, shared))
            self._allowed_shared = shared

    def resident(self, threads: int, shared: int, cluster: int) -> int:
        """How many clusters (or single blocks) fit on the card at once."""
        self._allow_shared(shared)
        if cluster > 1:
            config = _config((cluster, 1, 1, threads, 1, 1), shared, cluster, False)
            return int(checked(driver.cuOccupancyMaxActiveClusters(self._function, config)))
        each = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, shared))
        return int(each) * torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def _three(size: Size) -> tuple[int, int, int]:
    return (size, 1, 1) if isinstance(size, int) else size


@cache
def _config(sizes: tuple[int, ...], shared: int, cluster: int, together: bool) -> Any:
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = sizes[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = sizes[3:]
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
    attributes = [attribute] if cluster > 1 else []
    if together:
        cooperative = driver.CUlaunchAttribute()
        cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
        attributes.append(cooperative)
    config.sharedMemBytes, config.numAttrs = shared, len(attributes)
    if attributes:
        config.attrs = attributes
    return config


@cache
def _load(
    device: int, file: str, name: str, signature: str, constants: tuple[tuple[str, int], ...]
) -> Kernel:
    return Kernel(
        checked(driver.cuModuleGetFunction(_module(device, file, constants), name.encode())), signature
    )


@cache
def _module(device: int, file: str, constants: tuple[tuple[str, int], ...]) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    options = [f"-arch=sm_{major}{minor}{'a' if major == 9 else ''}", "-std=c++17", "-lineinfo"]
    options += [f"-D{name}={int(value)}" for name, value in constants]
    options += [f"-I{folder}" for folder in _include_folders()]
    torch.cuda.synchronize(device)  # gives this thread the device's context
    return checked(driver.cuModuleLoadData(_compile(file, options)))


def _include_folders() -> list[Path]:
    """CUDA's headers come with torch's packages, or else with the toolkit."""
    package = find_spec("nvidia")
    homes = [*map(Path, (package and package.submodule_search_locations) or ()), Path("/usr/local")]
    return [header.parent for home in homes for header in sorted(home.glob("cu*/include/cuda_fp16.h"))][:1]


def _compile(file: str, options: list[str]) -> bytes:
    headers = sorted(path for path in FOLDER.iterdir() if path.suffix in (".cuh", ".h"))
    texts, names = [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    program = checked(
        nvrtc.nvrtcCreateProgram((FOLDER / file).read_bytes(), file.encode(), len(names), texts, names)
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{file} does not compile:\n{log.decode(errors='replace')}")
        cubin: bytes = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
