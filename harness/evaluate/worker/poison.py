"""Makes fresh memory hold NaN, so that a kernel cannot pass on memory that happens to be zero."""

import ctypes
from contextlib import suppress

import torch

from harness.evaluate.buffers import checked, driver

_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # not every C library has it
_M_PERTURB = -6
_ALL_ONES = 0x100  # glibc fills with the complement of the low byte, and takes 0 for "off"
_SMALL_BLOCK = 1 << 20  # torch serves larger requests from another pool
_LARGE_BLOCK = 32 << 20


def poison_host(on: bool) -> None:
    """Every allocation from now on, whether torch, NumPy or C++ makes it."""
    if _mallopt:
        _mallopt(_M_PERTURB, _ALL_ONES if on else 0)


def poison_gpu(pass_bytes: int) -> None:
    """Every free block in torch's cache, which is where the next call's tensors will come from.

    A request takes the start of a block, so a small pass is spared the rest of a large case's blocks.
    """
    stream = torch.cuda.current_stream().cuda_stream
    with suppress(torch.OutOfMemoryError):
        for size in (_SMALL_BLOCK, _LARGE_BLOCK):  # so that neither pool is empty
            torch.empty(size, dtype=torch.uint8, device="cuda")
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == stream and not any(segment["segment_pool_id"]):  # a graph's is its own
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    size = min(block["size"], max(_LARGE_BLOCK, 4 * pass_bytes))
                    checked(driver().cuMemsetD32Async(block["address"], 0xFFFFFFFF, size // 4, stream))
