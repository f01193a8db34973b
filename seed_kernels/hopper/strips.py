"""Launches strips.cu: picks the cluster size and provides the workspace."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch

from .runtime import Factor, Kernel, allocate, build

# Matrices in flight per resident cluster, in quarters: fewer keep V in L2, more spare the waiting.
GROUP_QUARTERS = 16  # tune: 4, 6, 8, 16

ROWS_PER_BLOCK = 512
LARGEST = 8 * ROWS_PER_BLOCK  # eight blocks is the largest portable cluster
TILE_BYTES = 64 * 64 * 2

_BUILDING = threading.Lock()


class Variant(NamedTuple):
    cluster: int  # blocks that share a strip
    slots: int  # tiles of 64 rows per warpgroup; four take 128 of a thread's 255 registers
    alignment: int  # in elements, of every row of A

    @property
    def shared_bytes(self) -> int:
        return (94 + 32 * self.slots) * 1024


@cache
def variant(n: int, aligned: bool = True) -> Variant:
    """Few variants, since each takes seconds to compile."""
    cluster = 1 << ((n - 1) // ROWS_PER_BLOCK).bit_length()
    if not aligned or n % 4:
        return Variant(cluster, 4, 1)
    if n <= 384:
        return Variant(1, -(-n // 128), 4)
    return Variant(cluster, 4, 1 if n % 64 else 64)


def cubin(kind: Variant) -> bytes:
    return build(
        "strips.cu",
        CLUSTER=kind.cluster,
        SLOTS=kind.slots,
        ALIGNMENT=kind.alignment,
        SHARED_BYTES=kind.shared_bytes,
    )


@cache
def kernel(kind: Variant, device: int) -> Kernel:
    return Kernel(
        cubin(kind),
        "qr_strips",
        "PPPPPiii",
        device,
        threads=256,
        shared_bytes=kind.shared_bytes,
        cluster=kind.cluster,
    )


@cache
def build_all() -> None:
    """With cores to spare, all variants together take little longer than one."""
    kinds = {variant(n, aligned) for n in range(192, LARGEST + 1, 64) for aligned in (True, False)}
    if 2 * len(os.sched_getaffinity(0)) >= len(kinds):
        with ThreadPoolExecutor(len(kinds)) as pool:
            list(pool.map(cubin, kinds))


def prepare(batch: int, n: int, device: int) -> Factor:
    with _BUILDING:
        build_all()
    cubin(variant(n))
    tiles, cluster = -(-n // 64), variant(n).cluster
    panel_bytes = batch * (tiles - 1) * (2 + 2 * cluster * -(-tiles // cluster)) * TILE_BYTES
    counter_words = 2 + batch * (2 + tiles)

    def factor(a: int, h: int, tau: int) -> None:
        qr = kernel(variant(n, a % 16 == 0), device)
        # From torch's allocator on every call, so that calls on different streams share nothing.
        workspace = allocate((panel_bytes // 4 + counter_words,), (1,), torch.float32)
        panels = workspace.data_ptr()
        counters = panels + panel_bytes
        groups = max(1, 4 * batch // (GROUP_QUARTERS * qr.resident_clusters))
        qr.zero_words(counters, counter_words)
        blocks = cluster * min(qr.resident_clusters, batch * tiles)
        qr.launch(blocks, a, h, tau, panels, counters, batch, n, -(-batch // groups))

    return factor
