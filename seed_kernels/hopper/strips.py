"""Launches strips.cu: picks the cluster size and provides the workspace."""

from functools import cache

import torch

from .runtime import Kernel, build

# Steps of the chain between two shortenings of its loop: less arithmetic against more code to fetch.
CHAIN_STRIDE = 16  # tune: 8, 16, 32
# Matrices in flight per resident cluster, in quarters: fewer keep V in L2, more spare the waiting.
GROUP_QUARTERS = 6  # tune: 2, 3, 4, 6, 10, 20

# The squared growth that the chain accepts is this times n/√(rows left). It guards accuracy: not tunable.
GROWTH_PER_ROW = 0.5

ROWS_PER_BLOCK = 512
LARGEST = 8 * ROWS_PER_BLOCK  # eight blocks is the largest portable cluster
SHARED_BYTES = 216 * 1024
SPLIT_TILE_BYTES = 2 * 64 * 64 * 2


def cubin(cluster: int, paired: bool) -> bytes:
    return build(
        "strips.cu",
        CLUSTER=cluster,
        PAIRED=int(paired),
        SHARED_BYTES=SHARED_BYTES,
        CHAIN_STRIDE=CHAIN_STRIDE,
        GROWTH_PER_ROW=GROWTH_PER_ROW,
    )


@cache
def kernel(cluster: int, paired: bool, device: int) -> Kernel:
    return Kernel(
        cubin(cluster, paired),
        "qr_strips",
        "PPPPPiii",
        device,
        threads=256,
        shared_bytes=SHARED_BYTES,
        cluster=cluster,
    )


def cluster_size(n: int) -> int:
    return 1 << ((n - 1) // ROWS_PER_BLOCK).bit_length()


def factor(a: torch.Tensor, h: torch.Tensor, tau: torch.Tensor, batch: int, n: int, device: int) -> None:
    tiles, cluster = -(-n // 64), cluster_size(n)
    source = a.data_ptr()
    qr = kernel(cluster, n % 2 == 0 and source % 8 == 0, device)
    panel_bytes = batch * (tiles - 1) * (tiles + 1) * SPLIT_TILE_BYTES
    counter_words = 2 + batch * (2 + tiles)
    # From torch's allocator on every call, so that calls on different streams share nothing.
    workspace = a.new_empty((panel_bytes // 4 + counter_words,))
    panels = workspace.data_ptr()
    counters = panels + panel_bytes
    groups = max(1, 4 * batch // (GROUP_QUARTERS * qr.resident_clusters))
    qr.zero_words(counters, counter_words)
    blocks = cluster * min(qr.resident_clusters, batch * tiles)
    qr.launch(blocks, source, h.data_ptr(), tau.data_ptr(), panels, counters, batch, n, -(-batch // groups))
