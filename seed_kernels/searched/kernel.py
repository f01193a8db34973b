"""Batched Householder QR.

n <= 32: one warp for each matrix (small.cu). n <= 4096: one persistent left-looking kernel (left.cu).
Anything else, and cards that lack the shared memory or the clusters: blocked.py.
"""

from functools import lru_cache

import torch

from . import blocked, launcher

# A block of 32 columns is spread over cluster x warps x slots tiles of 16 rows.
WARPS_1024 = 8  # tune: 8, 16
CLUSTER_2048 = 2  # tune: 2, 4
CLUSTER_4096 = 4  # tune: 4, 8
# About this many matrices are under way at once. Fewer keep V in the L2 cache, more wait less for panels.
IN_FLIGHT = 128  # tune: 96, 128, 160, 192, 256, 320
# This many matrices start together, and as many end together.
EDGE = 64  # tune: 64, 96, 128, 192, 320
# The input is prefetched for this many blocks of columns at once, with one request for so many bytes.
AHEAD = 1  # tune: 1, 2
PREFETCH_BYTES = 64  # tune: 64, 128
# Whether the rests of V are the first to leave the L2 cache in a large batch.
COLD_RESTS = 1  # tune: 0, 1
# Whether V comes by bulk copies where the card has them, which do not queue ahead of the reads of shared memory.
BULK_COPIES = 1  # tune: 0, 1

TIMERS = 0  # 1 sums each phase's cycles into plan(...).buffers[1][1:13]; see TICK in left.cu

SEVERAL_DEVICES = torch.cuda.device_count() > 1


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    index = data.get_device()
    if SEVERAL_DEVICES and index >= 0 and index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return custom_kernel(data)
    return plan(data.shape, index)(data.contiguous())


@lru_cache(maxsize=32)
def plan(shape, index):
    """The function that factors this shape, with everything settled that does not depend on the values."""
    batch, n, _ = shape
    if batch == 0 or n == 0:
        return lambda data: (torch.empty_like(data), data.new_empty(batch, n))
    if n > 4096:
        return blocked.custom_kernel
    if n <= 32:
        return plan_small(batch, n)
    if n % 4:
        return plan_padded(batch, n, index)
    return plan_left(batch, n)


def plan_small(batch, n):
    launch = launcher.load("small.cu", "small_qr", "PPPi").bind(batch, 32)
    like_tau, empty_like = torch.empty(batch, n, dtype=torch.float32, device="cuda"), torch.empty_like

    def run(data):
        h, tau = empty_like(data), empty_like(like_tau)
        launch(data.data_ptr(), h.data_ptr(), tau.data_ptr(), n)
        return h, tau

    return run


def plan_padded(batch, n, index):
    """Rows and columns of zeros change nothing in the factors, and align the rows."""
    extra = -n % 4
    inner = plan((batch, n + extra, n + extra), index)

    def run(data):
        h, tau = inner(torch.nn.functional.pad(data, (0, extra, 0, extra)))
        return h[:, :n, :n].contiguous(), tau[:, :n].contiguous()

    return run


def layout(n):
    """Rows held, warps in a thread block, thread blocks in a cluster, and thread blocks on an SM."""
    if n <= 512:
        return (n + 127) // 128 * 128, 8, 1, 2
    if n <= 1024:
        return 1024, WARPS_1024, 1, 1
    if n <= 2048:
        return 2048, 8, CLUSTER_2048, 1
    return 4096, 8, CLUSTER_4096, 1


def task_order(batch, panels):
    """Tasks as 256 * matrix + panel. Each comes after all those that it waits for."""
    last = max(batch - 1 - 2 * EDGE, 0)
    starts = [min(max(matrix - EDGE, 0), last) * panels for matrix in range(batch)]
    keyed = sorted((start + j * IN_FLIGHT, 256 * m + j) for m, start in enumerate(starts) for j in range(panels))
    return [task for _, task in keyed]


def plan_left(batch, n):
    rows, warps, cluster, per_sm = layout(n)
    slots = rows // (16 * warps * cluster)
    shared = 2048 * warps * slots + 4096 * warps + 12288 + 520 * warps + 256
    shared += 8192 * cluster if cluster > 1 else 0
    if shared > launcher.most_shared_bytes() or (cluster > 1 and torch.cuda.get_device_capability()[0] < 9):
        return blocked.custom_kernel
    large = batch * n * n > 1 << 25  # far beyond the L2 cache
    kernel = launcher.load(
        "left.cu", "left_qr", "PPPPPPPiii", WARPS=warps, SLOTS=slots, CLUSTER=cluster, PER_SM=per_sm,
        SHARED=shared, TIMERS=TIMERS, AHEAD=AHEAD if large else 1, PREFETCH_BYTES=PREFETCH_BYTES,
        COLD_RESTS=COLD_RESTS and large, BULK_COPIES=BULK_COPIES,
    )  # fmt: skip
    panels = (n + 31) // 32
    tasks = batch * panels
    workers = min(kernel.resident(32 * warps, shared, cluster), tasks)
    if workers < 1:
        return blocked.custom_kernel
    buffers = (
        torch.empty(tasks * (rows * 128 + cluster * warps * 512), dtype=torch.uint8, device="cuda"),  # V and T
        torch.zeros(32 + tasks * cluster, dtype=torch.int32, device="cuda"),  # the ticket counter, and flags
        torch.zeros(batch, dtype=torch.int64, device="cuda"),  # the norm of each first block
        torch.tensor(task_order(batch, panels), dtype=torch.int32, device="cuda"),
    )
    pointers = [buffer.data_ptr() for buffer in buffers]
    launch = kernel.bind(workers * cluster, 32 * warps, shared, cluster, together=True)
    like_tau = torch.empty(batch, n, dtype=torch.float32, device="cuda")
    epoch = 0  # flags carry the number of the call, so they need no clearing

    def run(data):
        nonlocal epoch
        epoch = epoch % 1_000_000_000 + 1
        if data.data_ptr() % 16:
            data = data.clone()
        h, tau = torch.empty_like(data), torch.empty_like(like_tau)
        launch(data.data_ptr(), h.data_ptr(), tau.data_ptr(), *pointers, n, tasks, epoch)
        return h, tau

    run.buffers = buffers
    return run