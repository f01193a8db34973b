"""Batched Householder QR. One launch for each call:

- n <= 32: small.cu, a warp for each matrix.
- n <= 4096 on sm_90 and later: blocked.cu, a persistent left-looking kernel.
- Anything else, and cards with too little shared memory: general.py, in Triton.
"""

import itertools

import torch

from . import launcher

# Matrices in flight at n <= 512. Fewer keep their reflectors in L2, and more wait less for each other.
GROUP = 128  # tune: 107, 128, 160, 214
# 0 runs the groups one after another. Otherwise matrices start in turn, and this many groups' worth start at once.
RAMP = 0
# The reflectors of this many panels are preferred in L2, at n = 512, at n = 1024 and above.
KEEP_512 = 6  # tune: 2, 4, 6, 16
KEEP_1024 = 6  # tune: 2, 4, 6, 8, 32
KEEP_LARGE = 128  # tune: 16, 32, 128
AHEAD = 1  # tune: 0, 1
# The chain is unrolled up to this n. That is faster, unless the instruction cache overflows.
UNROLL_TO = 384  # tune: 0, 384, 512, 4096
# Partial sums are exchanged in FP16 from this n on.
HALVES_FROM = 1024
TRACE = 0  # 1 sums each phase's cycles (in units of 16) into the plan's `counters`

# Largest n: warps, tiles of 16 rows for each warp, blocks in a cluster, blocks on an SM.
LAYOUTS = {
    192: (4, 3, 1, 1),
    384: (8, 3, 1, 1),
    512: (4, 8, 1, 2),
    1024: (8, 8, 1, 1),
    2048: (8, 8, 2, 1),
    4096: (8, 8, 4, 1),
}

_plans = {}


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    key = (data.shape, data.get_device())
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= 24:
            _plans.clear()
        plan = _plans[key] = _plan(data)
    return plan(data.contiguous())


def _plan(data):
    batch, n, _ = data.shape
    if batch == 0 or n == 0:
        return lambda a: (torch.empty_like(a), a.new_empty(batch, n))
    if n <= 32:
        return _small(data, batch, n)
    if n <= max(LAYOUTS) and torch.cuda.get_device_capability()[0] >= 9:
        top = min(top for top in LAYOUTS if n <= top)
        warps, tiles, cluster, blocks = LAYOUTS[top]
        shared = warps * (tiles * 2048 + 4096 + (cluster - 1) * 2048) + 16896
        if shared * blocks <= launcher.most_shared_bytes():
            size = top if top >= 512 else (n + 3) // 4 * 4
            run = _blocked(data, batch, size, top, shared)
            return run if n == size else _padded(run, n, size)
    from . import general

    return general.custom_kernel


def _small(data, batch, n):
    launch = launcher.prepared(launcher.load("small.cu", "small_qr", "PPPi"), batch, 32)
    empty_like, like_tau = torch.empty_like, data.new_empty(batch, n)

    def run(a):
        h, tau = empty_like(a), empty_like(like_tau)
        launch(a.data_ptr(), h.data_ptr(), tau.data_ptr(), n)
        return h, tau

    return run


def _padded(run, n, size):
    def padded(a):
        h, tau = run(torch.nn.functional.pad(a, (0, size - n, 0, size - n)))
        return h[:, :n, :n].contiguous(), tau[:, :n].contiguous()

    return padded


def _schedule(batch, panels):
    """The order of the items, each 128 * matrix + panel. A matrix's panels always come in order."""
    timed = []
    together = min(RAMP * GROUP, batch - 1)
    for matrix in range(batch):
        if RAMP and batch > 2 * GROUP:
            begin = matrix / GROUP if matrix > together else 0
            end = 1 + (matrix if batch - 1 - matrix > together else batch - 1) / GROUP
        else:
            begin = matrix // GROUP
            end = begin + 1
        timed += [(begin + (end - begin) * (j + 0.5) / panels, 128 * matrix + j) for j in range(panels)]
    return [item for _, item in sorted(timed)]


def _blocked(data, batch, n, top, shared):
    warps, tiles, cluster, blocks = LAYOUTS[top]
    kernel = launcher.load(
        "blocked.cu", "blocked_qr", "PPPPPPPPiiii",
        WARPS=warps, TILES=tiles, CLUSTER=cluster, BLOCKS=blocks, SIZE=top if top >= 512 else 0,
        UNROLL=top <= UNROLL_TO, HALF_PARTS=top >= HALVES_FROM, AHEAD=AHEAD, TRACE=TRACE,
    )  # fmt: skip
    panels = (n + 31) // 32
    items = batch * panels
    sms = torch.cuda.get_device_properties(data.device).multi_processor_count
    launch = launcher.prepared(kernel, min(items, sms * blocks // cluster), 32 * warps, shared, cluster, together=True)
    buffers = (
        data.new_empty(items * cluster * (warps * tiles * 2048 + 3072), dtype=torch.uint8),  # V and T
        data.new_zeros(items * cluster, dtype=torch.int32),  # flags
        data.new_empty(batch * cluster),  # norms
        data.new_zeros(64, dtype=torch.int32),  # counters
        torch.tensor(_schedule(batch, panels), dtype=torch.int32).to(data.device),
    )
    keep = {512: KEEP_512, 1024: KEEP_1024}.get(top, KEEP_LARGE if top > 1024 else panels)
    fixed = (*(buffer.data_ptr() for buffer in buffers), n, items, keep)
    calls = itertools.count()  # a flag counts only if it carries this call's number
    empty_like, like_tau = torch.empty_like, data.new_empty(batch, n)

    def run(a):
        if a.data_ptr() & 15:
            a = a.clone()
        h, tau = empty_like(a), empty_like(like_tau)
        launch(a.data_ptr(), h.data_ptr(), tau.data_ptr(), *fixed, next(calls) % 0x1FFFFFFF + 1)
        return h, tau

    run.buffers, run.counters = buffers, buffers[3]
    return run