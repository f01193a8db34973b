"""Launches columns.cu. The host's time is most of a call at these sizes, so little happens here."""

from functools import cache

from .runtime import Factor, Kernel, build

LARGEST = 128


def cubin(size: int) -> bytes:
    return build("columns.cu", SIZE=size, THREADS=threads(size))


def threads(size: int) -> int:
    return 128 if size < 32 else size


@cache
def kernel(size: int, device: int) -> Kernel:
    return Kernel(
        cubin(size), "qr_columns", "PPPqi", device, threads=threads(size), shared_bytes=0, overlaps=True
    )


def prepare(batch: int, n: int, device: int) -> Factor:
    size = max(4, 1 << (n - 1).bit_length())
    launch, blocks = kernel(size, device).launch, -(-batch * size // threads(size))
    return lambda a, h, tau: launch(blocks, a, h, tau, batch, n)
