"""Single launches for matrices that fit in registers: a block for n = 32, and a cluster for n = 176 and 352."""

import torch

from . import launcher, native_call

# Steps in a loop's body at n = 32. Fewer mean less code to fetch, and more branches.
UNROLL_32 = 4  # tune: 1, 2, 4
BLOCKS_176 = 3  # tune: 2, 3
COLUMNS_176 = 8  # tune: 4, 8
# How many neighbouring groups of columns share a block.
RUN_176 = 1  # tune: 1, 2, 4
RUN_352 = 1  # tune: 1, 2, 4
# How a reflector reaches the other blocks. See `publish` in systolic.cu.
SEND = 1  # tune: 0, 1, 2
# Whether the second half of a warp's columns is factored by a loop of half the width.
NARROW = 1  # tune: 0, 1
# From this size on, blocks pass reflectors through L2 and form no cluster.
RELAY_FROM = 176  # tune: 176, 352
# Whether that kernel's updates sum across lanes in fixed point.
FIXED_APPLY = 1  # tune: 0, 1


def cluster_kernel(n):
    """The kernel, its threads, its shared bytes and its cluster's size."""
    blocks, columns, run = (BLOCKS_176, COLUMNS_176, RUN_176) if n == 176 else (3, 8, RUN_352)
    c = dict(N=n, BLOCKS=blocks, C=columns, RUN=run, SEND=SEND, NARROW=NARROW, FIXED_APPLY=1, FIXED_FACTOR=1, TRACE=0, RELAY=0)
    rows = (n + 31) // 32
    wrap = rows if n == 176 else 5
    warps = -(-n // (c["C"] * c["RUN"] * c["BLOCKS"])) * c["RUN"]
    shared = (wrap * rows - wrap * (wrap - 1) // 2) * 4096 + 8 * n + 16 + warps * c["C"] * 136
    if shared > launcher.most_shared_bytes():
        return None
    return launcher.load("systolic.cu", "qr_cluster", "PPP", WRAP=wrap, WARPS=warps, **c), 32 * warps, shared, c["BLOCKS"]


def relay_plan(data, general):
    """Three blocks for each matrix, on any three SMs. Clusters of three can leave SMs idle and need a second wave."""
    batch, n, _ = data.shape
    rows, groups, device = (n + 31) // 32, n // 8, data.get_device()
    wrap, warps = 6, -(-groups // 3) + 1
    shared = (wrap * rows - wrap * (wrap - 1) // 2) * 4096 + 8 * n + 16 + warps * 8 * 136
    if shared > launcher.most_shared_bytes() or 3 * batch > torch.cuda.get_device_properties(device).multi_processor_count:
        return None
    kernel = launcher.load(
        "systolic.cu", "qr_relay", "PPPPP", N=n, BLOCKS=3, C=8, SEND=1, NARROW=NARROW, FIXED_APPLY=FIXED_APPLY,
        FIXED_FACTOR=1, TRACE=0, RELAY=1, WRAP=wrap, WARPS=warps,
    )  # fmt: skip
    mail = data.new_empty(batch, rows * (rows + 1) // 2 * 1024)
    flags = data.new_zeros(batch, 3, groups, dtype=torch.int32)
    like_tau = data.new_empty(batch, n)

    def factor(data):
        address = data.data_ptr()
        if address & 15 or not data.is_contiguous() or not data.get_device() == device == torch.cuda.current_device():
            return general(data)
        h, tau = torch.empty_like(data), torch.empty_like(like_tau)
        kernel(
            3 * batch, 32 * warps, address, h.data_ptr(), tau.data_ptr(), mail.data_ptr(), flags.data_ptr(),
            shared=shared, together=True,
        )  # fmt: skip
        return h, tau

    return factor


def launch_plan(data, general, kernel, threads, shared=0, blocks=1):
    """One launch from Python, with a cluster of `blocks` for each matrix."""
    batch, n, _ = data.shape
    like_tau, device = data.new_empty(batch, n), data.get_device()

    def factor(data):
        address = data.data_ptr()
        if address & 15 or not data.is_contiguous() or not data.get_device() == device == torch.cuda.current_device():
            return general(data)
        h, tau = torch.empty_like(data), torch.empty_like(like_tau)
        kernel(batch * blocks, threads, address, h.data_ptr(), tau.data_ptr(), shared=shared, cluster=blocks)
        return h, tau

    return factor


def plan(data, general):
    """A function that factors tensors of this shape. It leaves to `general` what it cannot take."""
    batch, n, _ = data.shape
    if batch and n == 32:
        kernel = launcher.load("tiny.cu", "qr_tiny", "PPP", UNROLL_STEPS=UNROLL_32)
        return native_call.plan(data, kernel, 128, general) or launch_plan(data, general, kernel, 128)
    if batch and n in (176, 352) and torch.cuda.get_device_capability()[0] >= 9:
        if n >= RELAY_FROM and (relay := relay_plan(data, general)):
            return relay
        if found := cluster_kernel(n):
            return launch_plan(data, general, *found)
    return general
