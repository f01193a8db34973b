"""Launches columns.cu. The host's time is most of a call at these sizes, so little happens here."""

from functools import cache

import torch

from .runtime import Kernel, build

LARGEST = 128


def cubin(size: int) -> bytes:
    return build("columns.cu", SIZE=size)


@cache
def kernel(size: int, device: int) -> Kernel:
    return Kernel(cubin(size), "qr_columns", "PPPi", device, threads=size, shared_bytes=8 * size)


def factor(a: torch.Tensor, h: torch.Tensor, tau: torch.Tensor, batch: int, n: int, device: int) -> None:
    size = 32 if n <= 32 else 64 if n <= 64 else 128
    kernel(size, device).launch(batch, a.data_ptr(), h.data_ptr(), tau.data_ptr(), n)
