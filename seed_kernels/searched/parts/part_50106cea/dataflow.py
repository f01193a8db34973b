"""QR of a few large, dense matrices as one graph of tile tasks (Hopper only).

With R = chol(AᵀA), the unpivoted LU of A + R has the Householder vectors as its L, and the Householder
trailing matrices as its Schur complements. Both factorisations run left-looking on 128×128 FP16 tiles, in
one persistent kernel. Errors grow as (rows at the start / rows left)³, so the work is cut into stages, each
of which takes a new Gram matrix of the Schur complement. The last tile gets plain Householder steps.

A row of random probes rides along in the LU and measures the growth for every column. A matrix that is
worse than a Gaussian one, or has columns that are not spread out, is redone in FP32 by the last kernel.
"""

import heapq
from functools import cache

import torch

from . import launcher

# The model from which the order of the tasks is made. Any values give a valid order.
PRODUCT_NS = 1000  # tune: 800, 1000, 1200, 1500
DIAGONAL_NS = 12000  # tune: 9000, 12000, 15000, 18000
HOP_NS = 3000  # tune: 1500, 3000, 5000
CHAIN_LEAD_NS = 4000  # tune: 0, 4000, 8000, 16000
BULK_LEAD_NS = 0  # tune: -4000, 0, 3000
STAGGER_NS = 0  # tune: 0, 10000, 30000
TILE_NS, SOLVE_NS, OUTPUT_NS = 500, 1500, 1000
# Tasks this near the diagonal publish their own results, which is sooner but stalls them.
URGENT_BAND = 1  # tune: 0, 1, 2, 4

# Tile columns left at each restart. Gaussian matrices use 0.2 to 0.35 of the residual limit.
STAGES = {
    16: [(16, 9, 4, 1), (16, 10, 6, 3, 1), (16, 10, 4, 1), (16, 11, 7, 4, 1)],
    32: [(32, 20, 11, 4, 1), (32, 24, 17, 10, 4, 1), (32, 22, 13, 5, 1), (32, 25, 19, 13, 8, 4, 1)],
}
STAGES_2048 = 0  # tune: 0, 1, 2, 3
STAGES_4096 = 0  # tune: 0, 1, 2, 3
TRACE = 0  # 1 records four times for each task in Plan.trace
TILE = 128
SHARED_BYTES = 6 * 32768
CHOLESKY, R_ROW, LU, U_ROW, L_COLUMN, PROBE, SCHUR = range(7)


def stage_bounds(tiles: int) -> list[int]:
    return [tiles - left for left in STAGES[tiles][STAGES_2048 if tiles == 16 else STAGES_4096]]


def make_tasks(tiles: int):
    """One matrix's tasks in a valid order, as rows of `Task`; its number of tiles; and its last tile."""
    used = 0

    def reserve(count):
        nonlocal used
        used += count
        return used - count

    def square(first):
        size = tiles - first
        base = reserve(size * size) if size > 1 else last
        return lambda j, r: base + (j - first) * size + r - first

    tasks = []

    def add(kind, row, column, out, first=-1, gram=(0, 0, 0), minus=(0, 0, 0), extra=-1, inverse=-1):
        urgent = kind in (CHOLESKY, LU) or (kind != PROBE and abs(row - column) <= URGENT_BAND)
        tasks.append((kind, 0, row, column, first, *gram, *minus, extra, inverse, out, 0, int(urgent)))

    at = square(0)  # at(j, r) is the transpose of the stage's block (r, j)
    last = reserve(1)
    bounds = stage_bounds(tiles)
    for start, end in zip(bounds, bounds[1:]):
        # The first tile of each row of Rᵀ, Uᵀ and L in this stage. L's extra row holds the probes.
        rt, ut, low = ({j: reserve(min(j + 1, end) - start) for j in range(start, tiles + 1)} for _ in range(3))
        height = tiles - start
        for k in range(start, end):
            i = k - start
            r_inverse, u_inverse, l_inverse = reserve(1), reserve(1), reserve(1)
            for j in range(k, tiles):
                add(R_ROW if j > k else CHOLESKY, k, j, rt[j] + i, gram=(at(j, start), at(k, start), height),
                    minus=(rt[j], rt[k], i), inverse=r_inverse)  # fmt: skip
            add(LU, k, k, l_inverse, at(k, k), minus=(low[k], ut[k], i), extra=rt[k] + i, inverse=u_inverse)
            for j in range(k + 1, tiles):
                add(U_ROW, k, j, ut[j] + i, at(j, k), minus=(ut[j], low[k], i), extra=rt[j] + i, inverse=l_inverse)
                add(L_COLUMN, j, k, low[j] + i, at(k, j), minus=(low[j], ut[k], i), inverse=u_inverse)
            add(PROBE, tiles, k, low[tiles] + i, minus=(low[tiles], ut[k], i), inverse=u_inverse)
        following = square(end)
        for j in range(end, tiles):
            for r in range(end, tiles):
                add(SCHUR, r, j, following(j, r), at(j, r), minus=(ut[j], low[r], end - start))
        at = following
    return tasks, -(-used // 256) * 256, last


def schedule(tasks, batch: int, processors: int):
    """A topological order of (task, matrix), from simulated critical-path list scheduling."""
    maker, lengths, leads = {}, [], []
    users = [[] for _ in tasks]  # (user, how long after this task's start it can start and never wait)
    needs, published = [], []
    for index, task in enumerate(tasks):
        kind, _, row, column, first, gx, gy, grams, x, y, count, extra, inverse, out = task[:14]
        diagonal = kind in (CHOLESKY, LU)
        steps = [((first,), TILE_NS)] if first >= 0 else []
        steps += [((gx + i, gy + i), PRODUCT_NS) for i in range(grams)]
        steps += [((x + i, y + i), PRODUCT_NS) for i in range(count)]
        steps += [((extra,), TILE_NS)] if extra >= 0 else []
        steps.append(((), DIAGONAL_NS) if diagonal else ((inverse,), SOLVE_NS))
        clock, sources = 0, {}
        for reads, length in steps:
            for tile in reads:
                if tile in maker:
                    sources.setdefault(maker[tile], clock)
            clock += length
        for source, when in sources.items():
            users[source].append((index, published[source] + HOP_NS - when))
        needs.append(len(sources))
        published.append(clock)
        lengths.append(clock + OUTPUT_NS)
        leads.append(CHAIN_LEAD_NS if abs(row - column) <= 1 and kind < PROBE else BULK_LEAD_NS)
        maker[out] = index
        if diagonal:
            maker[inverse] = index

    path = list(lengths)
    for index in reversed(range(len(tasks))):
        for user, delay in users[index]:
            path[index] = max(path[index], delay + path[user])

    missing = [list(needs) for _ in range(batch)]
    earliest = [[0] * len(tasks) for _ in range(batch)]
    waiting = [(0, index, matrix) for index, need in enumerate(needs) if not need for matrix in range(batch)]
    ready, order, free = [], [], [0] * processors
    while waiting or ready:
        now = heapq.heappop(free)
        while waiting and (waiting[0][0] <= now or not ready):
            _, index, matrix = heapq.heappop(waiting)
            heapq.heappush(ready, (matrix * STAGGER_NS - path[index], index, matrix))
        _, index, matrix = heapq.heappop(ready)
        order.append((index, matrix))
        soonest, lacks = earliest[matrix], missing[matrix]
        begin = max(now, soonest[index])
        heapq.heappush(free, begin + lengths[index])
        for user, delay in users[index]:
            soonest[user] = max(soonest[user], begin + delay)
            lacks[user] -= 1
            if not lacks[user]:
                heapq.heappush(waiting, (soonest[user] - leads[user], user, matrix))
    return order, max(free)


class Plan:
    """The kernels, the task table and the workspace of one shape."""

    def __init__(self, batch: int, n: int, device) -> None:
        self.batch, self.n, self.tiles = batch, n, n // TILE
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        tasks, pool, last = make_tasks(self.tiles)
        constants = dict(N=n, POOL=pool, LAST_TILE=last, TRACE=TRACE)
        self.prepare = launcher.load("dataflow.cu", "prepare_tiles", "PPPPi", **constants)
        self.run = launcher.load("dataflow.cu", "run_tasks", "PPPPPPii", **constants)
        self.finish = launcher.load("dataflow.cu", "finish_columns", "PPPPPPi", **constants)
        self.redo = launcher.load("dataflow.cu", "redo_rejected", "PPPPi", **constants)
        order, self.modelled_ns = schedule(tasks, batch, self.processors)
        rows = [(tasks[index][0], matrix, *tasks[index][2:]) for index, matrix in order]
        self.count = len(rows)
        self.table = torch.tensor(rows, dtype=torch.int32, device=device)
        bounds = stage_bounds(self.tiles)
        starts = [max(bound for bound in bounds if bound <= k) * TILE for k in range(self.tiles)]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
        # The inverses' zero triangles are never written.
        self.pool = torch.zeros(batch * pool, TILE * TILE, dtype=torch.float16, device=device)
        self.state = torch.zeros(64 + batch * (pool + 2 * n), dtype=torch.int32, device=device)  # see State
        self.columns = torch.zeros(batch, 2 + 4 * self.tiles, n, device=device)  # see Columns
        self.trace = torch.zeros(self.count, 4, dtype=torch.int64, device=device)
        self.work = (self.pool.data_ptr(), self.state.data_ptr(), self.columns.data_ptr())

    def launch(self, data: torch.Tensor):
        batch, tiles, source = self.batch, self.tiles, data.data_ptr()
        self.prepare((tiles, tiles, batch), 256, source, *self.work, batch)
        h = torch.empty_like(data)
        self.run(self.processors, 320, h.data_ptr(), *self.work, self.table.data_ptr(), self.trace.data_ptr(),
                 self.count, batch, shared=SHARED_BYTES, together=True)  # fmt: skip
        tau = data.new_empty(batch, self.n)
        outputs = (h.data_ptr(), tau.data_ptr())
        self.finish((batch, tiles + 1, 1), 256, *outputs, *self.work, self.starts.data_ptr(), batch)
        self.redo((self.processors // batch, batch, 1), 512, source, *outputs, self.work[1], batch, together=True)
        return h, tau


@cache
def plan_for(shape, device: torch.device) -> Plan | None:
    """None if the shape or the card does not suit. The plan launches on the device that is current now."""
    batch, n, _ = shape
    if n not in (2048, 4096) or not 0 < batch <= 16 or (device.index or 0) != torch.cuda.current_device():
        return None
    if torch.cuda.get_device_capability(device)[0] != 9:
        return None
    if torch.cuda.get_device_properties(device).multi_processor_count < batch:
        return None
    return Plan(batch, n, device)
