"""Launches columns.cu. The host's time is most of a call at these sizes, so little happens here."""

from functools import cache

from .runtime import Factor, Kernel, build

LARGEST = 128


def cubin(size: int) -> bytes:
    return build("columns.cu", SIZE=size)


@cache
def kernel(size: int, device: int) -> Kernel:
    return Kernel(cubin(size), "qr_columns", "PPPi", device, threads=size, shared_bytes=8 * size)


def prepare(batch: int, n: int, device: int) -> Factor:
    launch = kernel(32 if n <= 32 else 64 if n <= 64 else 128, device).launch
    return lambda a, h, tau: launch(batch, a, h, tau, n)
