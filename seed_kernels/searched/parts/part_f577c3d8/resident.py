"""Single-launch kernels that keep a whole matrix on chip: tiny.cu for n = 32, pipeline.cu for 176, relay.cu for 352."""

import torch

from . import launcher

# Workers of pipeline.cu that load their columns before the cluster has set up its barriers.
EARLY_176 = 11  # tune: 1, 2, 4, 11
# Tiles of 16 rows between two branches.
GROUP_352 = 3
# Cycles by which each pair of warps delays its loads.
STAGGER_352 = 1500  # tune: 0, 800, 1500, 2500
# Whether a warp holds its update back while the next panel's owner needs the same scheduler.
YIELD_352 = 1  # tune: 0, 1

SIZES = (32, 176, 352)
PIPELINE_SHARED = 224 * 1024


def plan(data: torch.Tensor, trace: int = 0):
    """A function that factors contiguous tensors of this shape, or None if this card cannot run it."""
    batch, n, _ = data.shape
    if not batch or (n > 32 and torch.cuda.get_device_capability()[0] < 9):
        return None
    extra, workspace = (), None
    if n == 32:
        launches = [(launcher.load("tiny.cu", "tiny_qr", "PPP").bind(batch, 32), 0, 0)]
    elif n == 176:
        if PIPELINE_SHARED > launcher.most_shared_bytes():
            return None
        warps = n // 16 + 1
        fallback = {"N": n, "WARPS": warps, "GROUP": 2, "STAGGER": 0, "YIELD": 1, "TRACE": 0}
        kernel = launcher.load("pipeline.cu", "pipeline_qr", "PPP", SHARED=PIPELINE_SHARED, EARLY=EARLY_176, **fallback)
        launches = [(kernel.bind(2 * batch, warps * 32, PIPELINE_SHARED), 0, 0)]
    else:
        # Each warp has 16 columns, and a matrix takes as many blocks as that needs. They start as a cooperative
        # launch, since 40 clusters of three ran in two waves on an H100.
        warps, tiles = 8, n // 16
        blocks, slot = -(-(tiles - 1) // (warps - 1)), tiles * 1024 + 2688
        shared = 1024 + warps * (slot + 2560)
        most = torch.cuda.get_device_properties(data.device).multi_processor_count // blocks
        if shared > launcher.most_shared_bytes() or not most:
            return None
        kernel = launcher.load(
            "relay.cu", "relay_qr", "PPPPP",
            N=n, WARPS=warps, GROUP=GROUP_352, STAGGER=STAGGER_352, YIELD=YIELD_352, TRACE=trace,
        )  # fmt: skip
        step = min(batch, most)
        workspace = data.new_empty(step * tiles * slot // 4), data.new_zeros(step * tiles * 8)
        extra = tuple(part.data_ptr() for part in workspace)
        launches = [
            (kernel.bind(min(step, batch - at) * blocks, warps * 32, shared, True), at * n * n * 4, at * n * 4)
            for at in range(0, batch, step)
        ]
    like_tau, empty_like = data.new_empty(batch * (1 + trace), n), torch.empty_like

    def run(data: torch.Tensor, address: int, keep_alive=workspace):
        h, tau = empty_like(data), empty_like(like_tau)
        for launch, in_h, in_tau in launches:
            launch(address + in_h, h.data_ptr() + in_h, tau.data_ptr() + in_tau, *extra)
        return h, tau

    return run
