"""Checks, outputs and launch in one C++ function, for a kernel that is shorter than Python's share of a call."""

import ctypes
import warnings
from functools import cache, partial
from pathlib import Path

import torch

# How many calls' outputs are allocated at once, as far as they fit in SLAB_BYTES.
SLAB_CALLS = 12  # tune: 6, 12, 24
SLAB_BYTES = 4 << 20


@cache
def extension():
    from torch.utils.cpp_extension import load_inline

    source = Path(__file__).with_suffix(".cpp").read_text()
    return load_inline("qr_native_call", source, extra_cflags=["-O2", "-DNDEBUG"], no_implicit_headers=True)


def plan(data, kernel, threads, general):
    """A function that runs `kernel` with a block for each matrix, or None if this machine cannot build it."""
    try:
        bind = extension().bind
        launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value
        handle = kernel.handle()
    except (ImportError, OSError, RuntimeError, TypeError) as error:
        warnings.warn(f"Launching from Python, which is slower: {error}")
        return None
    batch, n, _ = data.shape
    elements = batch * n * (n + 1)
    calls = max(1, min(SLAB_CALLS, SLAB_BYTES // (4 * elements)))
    allocate = partial(torch.empty, calls * elements, dtype=torch.float32, device=data.device)
    return bind(data, launch, handle, threads, allocate, general)