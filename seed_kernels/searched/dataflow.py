"""Host side of the left-looking dataflow QR (dataflow.cu), and of the one-warp QR (tiny.cu)."""

from itertools import count

import torch

from . import launcher

# The order of the work. Fewer matrices in flight keep their reflectors in L2; more wait less for each other's panels.
GROUP_512 = 160  # tune: 107, 128, 160, 214
KEEP_512 = 5  # tune: 3, 5, 8, 16
EARLY_1024 = 14  # tune: 10, 14, 18, 32
LATE_GROUP_1024 = 30  # tune: 20, 30
KEEP_1024 = 10  # tune: 6, 10, 14, 32
WARPS_176 = 4  # tune: 4, 8
WARPS_352 = 8  # tune: 4, 8

# See the head of layout.cuh.
SHAPES = {
    176: dict(NW=WARPS_176, CTAS=1, CL=1, SPLIT=2, STEP=2, BUSY=0, LIMIT=48),
    352: dict(NW=WARPS_352, CTAS=1, CL=1, SPLIT=2, STEP=2, BUSY=0, LIMIT=96),
    512: dict(NW=4, CTAS=2, CL=1, SPLIT=1, STEP=3, BUSY=1, LIMIT=128),
    1024: dict(NW=8, CTAS=1, CL=1, SPLIT=0, STEP=2, BUSY=1, LIMIT=128),
    2048: dict(NW=8, CTAS=1, CL=2, SPLIT=0, STEP=7, BUSY=0, LIMIT=256),
    4096: dict(NW=8, CTAS=1, CL=4, SPLIT=0, STEP=7, BUSY=0, LIMIT=256),
}
ORDERS = {
    512: dict(group=GROUP_512, keep=KEEP_512),
    1024: dict(early=EARLY_1024, late_group=LATE_GROUP_1024, keep=KEEP_1024),
}


def plan(batch: int, n: int):
    """The function that factors this shape, or None where only the general path serves."""
    if batch == 0 or n == 0:
        return None
    if n <= 32:
        return tiny(batch, n)
    if n in SHAPES and torch.cuda.get_device_capability()[0] == 9:
        return left_looking(batch, n, SHAPES[n], **ORDERS.get(n, {}))
    return None


def tiny(batch: int, n: int):
    kernel = launcher.load("tiny.cu", "tiny_qr", "PPPi")
    like_tau = torch.empty(batch, n, device="cuda")

    def run(a):
        h, tau = torch.empty_like(a), torch.empty_like(like_tau)
        kernel(batch, 32, a.data_ptr(), h.data_ptr(), tau.data_ptr(), n)
        return h, tau

    return run


def work_order(batch: int, blocks: int, group: int, early: int, late_group: int) -> list[int]:
    """A group of matrices takes its `early` blocks in step, and the others in smaller groups."""
    order = []
    for start in range(0, batch, group):
        matrices = range(start, min(start + group, batch))
        order += [256 * m + j for j in range(min(early, blocks)) for m in matrices]
        for at in range(0, len(matrices), late_group):
            order += [256 * m + j for j in range(early, blocks) for m in matrices[at : at + late_group]]
    return order


def left_looking(batch: int, n: int, shape: dict, group=256, early=256, late_group=256, keep=256):
    warps, cluster, split = shape["NW"], shape["CL"], shape["SPLIT"]
    blocks = -(-n // 32)
    slots = -(-2 * blocks // (warps * cluster))
    record = warps * (slots + (split == 1)) * (2048 if split == 2 else 1024) + 4096
    shared = 2 * record + (warps + 1) * 4096 + 2 * 4608 + 256 + (8192 * cluster if cluster > 1 else 0)
    if shared + 260 * warps * cluster + 256 * warps + 1024 > launcher.most_shared_bytes():
        return None
    kernel = launcher.load("dataflow.cu", "dataflow_qr", "PPPPPPPiii", N=n, **shape)
    redo = launcher.load("redo.cu", "redo_qr", "PPPPii", N=n) if split < 2 else None
    processors = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    room = processors * shape["CTAS"]
    if cluster > 1:
        room = launcher.most_clusters(kernel, 32 * warps, shared, cluster)
    items = batch * blocks
    workers = min(items, room)
    order = work_order(batch, blocks, group, early, late_group) + [-1] * workers
    buffers = (
        torch.empty(items * cluster * record, dtype=torch.uint8, device="cuda"),
        torch.zeros(4096 + (items + batch) * cluster, dtype=torch.int32, device="cuda"),
        torch.tensor(order, dtype=torch.int32).cuda(),
        torch.zeros(batch, 4, dtype=torch.int64, device="cuda"),  # see report.cuh
    )
    reports = buffers[-1].data_ptr()
    fixed = (*(buffer.data_ptr() for buffer in buffers), items, keep)
    like_tau = torch.empty(batch, n, device="cuda")
    epochs = count(1)  # a flag is set when it holds the number of the call, so none needs clearing

    def run(a):
        if a.data_ptr() % 16:
            a = a.clone()
        h, tau = torch.empty_like(a), torch.empty_like(like_tau)
        tensors, epoch = (a.data_ptr(), h.data_ptr(), tau.data_ptr()), next(epochs)
        kernel(workers * cluster, 32 * warps, *tensors, *fixed, epoch, shared=shared, cluster=cluster, together=True)
        if redo:
            redo(processors, 256, *tensors, reports, batch, epoch, together=True)
        return h, tau

    run.buffers = buffers
    return run