"""Single-launch kernels that keep a whole matrix in registers: tiny.cu for n = 32, relay.cu for 176 and 352."""

import torch

from . import launcher

# Warps in a block, each with 16 columns. A matrix takes as many blocks as that needs. They start as a cooperative
# launch, since 40 clusters of three ran in two waves on an H100.
WARPS_176 = 11  # tune: 6, 11
# Tiles of 16 rows between two branches.
GROUP_176 = 2  # tune: 2, 5
GROUP_352 = 3
# Cycles by which each pair of warps delays its loads.
STAGGER_176 = 0  # tune: 0, 500, 1000
STAGGER_352 = 1500  # tune: 0, 800, 1500, 2500
# Whether a warp holds its update back while the next panel's owner needs the same scheduler.
YIELD_176 = 1  # tune: 0, 1
YIELD_352 = 1  # tune: 0, 1

SIZES = (32, 176, 352)


def plan(data: torch.Tensor, trace: int = 0):
    """A function that factors contiguous tensors of this shape, or None if this card cannot run it."""
    batch, n, _ = data.shape
    if not batch:
        return None
    extra, workspace = (), None
    if n == 32:
        launches = [(launcher.load("tiny.cu", "tiny_qr", "PPP").bind(batch, 32), 0, 0)]
    else:
        warps, group, stagger, yields = (
            (WARPS_176, GROUP_176, STAGGER_176, YIELD_176) if n == 176 else (8, GROUP_352, STAGGER_352, YIELD_352)
        )
        tiles = n // 16
        blocks, slot = -(-(tiles - 1) // (warps - 1)), tiles * 1024 + 2688
        # Over half of an SM's shared memory, so that no two blocks share one.
        shared = max(1024 + warps * (slot + 2560), 120 * 1024)
        most = torch.cuda.get_device_properties(data.device).multi_processor_count // blocks
        if torch.cuda.get_device_capability()[0] < 9 or shared > launcher.most_shared_bytes() or not most:
            return None
        kernel = launcher.load(
            "relay.cu", "relay_qr", "PPPPP", N=n, WARPS=warps, GROUP=group, STAGGER=stagger, YIELD=yields, TRACE=trace
        )
        step, extra = batch, (0, 0)
        if blocks > 1:
            step = min(batch, most)
            workspace = data.new_empty(step * tiles * slot // 4 + 32), data.new_zeros(step * tiles * 8)
            extra = tuple(part.data_ptr() for part in workspace)
        launches = [
            (kernel.bind(min(step, batch - at) * blocks, warps * 32, shared, blocks > 1), at * n * n * 4, at * n * 4)
            for at in range(0, batch, step)
        ]
    like_tau, empty_like = data.new_empty(batch * (1 + trace), n), torch.empty_like

    def run(data: torch.Tensor, address: int, keep_alive=workspace):
        h, tau = empty_like(data), empty_like(like_tau)
        for launch, in_h, in_tau in launches:
            launch(address + in_h, h.data_ptr() + in_h, tau.data_ptr() + in_tau, *extra)
        return h, tau

    return run