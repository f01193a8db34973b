"""Launches strips.cu: picks the cluster size and provides the workspace."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from .runtime import Factor, Kernel, allocate, build, tensor_map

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
        return (97 + 32 * self.slots) * 1024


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
        "128sPPPPPii",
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
    counter_words = 4 + batch * (2 + tiles)
    workspace_layout = ((panel_bytes // 4 + counter_words,), (1,), torch.float32)

    # With cold caches the host's part is a tenth of a call, and inputs tend to recur at the same addresses.
    @lru_cache(maxsize=64)
    def plan(a: int) -> tuple[Callable[..., None], int, bytes]:
        kind = variant(n, a % 16 == 0)
        qr = kernel(kind, device)
        boxes = tensor_map(device, a, (n, n, batch), box=(32, 64, 1)) if kind.alignment > 1 else b""
        return qr.launch, cluster * min(qr.resident_clusters, batch * tiles), boxes

    def factor(a: int, h: int, tau: int) -> None:
        launch, blocks, boxes = plan(a)
        # From torch's allocator on every call, so that calls on different streams share nothing.
        workspace = allocate(*workspace_layout)
        panels = workspace.data_ptr()
        launch(blocks, boxes, a, h, tau, panels, panels + panel_bytes, batch, n)

    return factor
