"""Blocked Householder QR in Triton, for any NVIDIA GPU.

Three kernels run for each panel of columns:

1. `factor_panel` finds the panel's reflectors V, one program per matrix. Each column waits for the one
   before it, so this is bound by latency.
2. `form_triangle` finds the T for which the reflectors' product is I - V T Vᵀ.
3. `update_trailing` applies that product to the columns on the right, on tensor cores. It holds nearly
   all of the arithmetic and the memory traffic.

The first step reads the input and writes the output, so the input is never copied.
"""

import torch
import triton
import triton.language as tl

# A wider panel means fewer passes over the trailing matrix, and more work outside the tensor cores.
PANEL_WIDTH = 32  # tune: 16, 32, 64
# A panel is factored in strips of at most this many elements, which must fit in one SM's registers.
STRIP_ELEMENTS = 16384  # tune: 4096, 8192, 16384, 32768
# Fewer per thread means more warps: less arithmetic in each, and dearer reductions across them.
ELEMENTS_PER_THREAD = 64  # tune: 16, 32, 64, 128
UPDATE_COLUMNS = 64  # tune: 32, 64, 128
UPDATE_ROWS = 64  # tune: 32, 64, 128
UPDATE_WARPS = 4  # tune: 2, 4, 8
UPDATE_STAGES = 3  # tune: 1, 2, 3, 4

# One TF32 product misses the residual limit on banded and row-scaled matrices. Three products of
# operands that are split into a rounded head and its remainder are nearly as exact as FP32.
PRECISION = "tf32x3"
MAX_PANEL_WARPS = 16


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    batch, n, _ = data.shape
    source = data.contiguous()
    h = torch.empty_like(source)
    tau = data.new_empty(batch, n)
    v = data.new_empty(batch, PANEL_WIDTH, n)  # a reflector per row, with its zeros and its 1 written out
    t = data.new_empty(batch, PANEL_WIDTH, PANEL_WIDTH)
    with torch.cuda.device_of(data):
        for start in range(0, n, PANEL_WIDTH):
            # Heights are rounded up to a power of two, so a handful of compiled variants serves every n.
            height = max(1 << (n - start - 1).bit_length(), 32)
            strip = min(max(STRIP_ELEMENTS // height, 1), PANEL_WIDTH)
            warps = min(max(height * strip // (32 * ELEMENTS_PER_THREAD), 1), MAX_PANEL_WARPS)
            factor_panel[(batch,)](source, h, tau, v, n, start, PANEL_WIDTH, height, strip, num_warps=warps)
            trailing = n - start - PANEL_WIDTH
            if trailing > 0:
                form_triangle[(batch,)](v, tau, t, n, start, PANEL_WIDTH, 64, PRECISION)
                blocks = (trailing + UPDATE_COLUMNS - 1) // UPDATE_COLUMNS
                update_trailing[(batch * blocks,)](
                    source, h, v, t, n, start, PANEL_WIDTH, UPDATE_ROWS, UPDATE_COLUMNS, PRECISION,
                    num_warps=UPDATE_WARPS, num_stages=UPDATE_STAGES,
                )  # fmt: skip
            source = h
    return h, tau


@triton.jit
def factor_panel(
    source, h, taus, vs, n, start, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, STRIP: tl.constexpr
):
    """Factors WIDTH columns from (start, start) down, holding one strip at a time in registers."""
    matrix = tl.program_id(0).to(tl.int64)
    corner = matrix * n * n + start * n + start
    taus += matrix * n + start
    vs += matrix * WIDTH * n + start
    size = n - start
    rows = tl.arange(0, HEIGHT)

    for first in range(0, tl.minimum(WIDTH, size), STRIP):
        columns = first + tl.arange(0, STRIP)
        offsets = corner + rows[:, None] * n + columns[None, :]
        inside = (rows[:, None] < size) & (columns[None, :] < size)
        tile = tl.load(source + offsets, inside, other=0.0)
        # Scaling a column scales R's column and leaves the reflectors alone. With its largest entry near
        # 1, no square overflows, and those that vanish do not matter.
        shrink, restore = powers_of_two(tl.max(tl.abs(tile), axis=0))
        tile *= shrink[None, :]

        if STRIP < WIDTH:
            for j in range(first):  # catch up with the earlier strips
                v = tl.load(vs + j * n + rows, rows < size, other=0.0)
                tile -= v[:, None] * (tl.load(taus + j) * tl.sum(v[:, None] * tile, axis=0))[None, :]

        for j in range(first, tl.minimum(first + STRIP, size)):
            # Registers cannot be indexed at run time, so a masked sum picks the column.
            x = tl.sum(tl.where(columns[None, :] == j, tile, 0.0), axis=1)
            v, tau, beta = reflector(x, rows, j)
            weights = tl.where(columns > j, tau * tl.sum(v[:, None] * tile, axis=0), 0.0)
            finished = tl.where(rows < j, x, tl.where(rows == j, beta, v))
            tile = tl.where(columns[None, :] == j, finished[:, None], tile - v[:, None] * weights[None, :])
            tl.store(taus + j, tau)

        below = rows[:, None] > columns[None, :]
        tl.store(h + offsets, tl.where(below, tile, tile * restore[None, :]), inside)
        unit = tl.where(rows[:, None] == columns[None, :], 1.0, 0.0)
        tl.store(vs + columns[None, :] * n + rows[:, None], tl.where(below, tile, unit), inside)
        tl.debug_barrier()  # the next strip reads what other threads have just stored


@triton.jit
def powers_of_two(x):
    """2⁻ᵉ and 2ᵉ for x's exponent e, kept to where both are normal numbers. They multiply exactly."""
    exponent = tl.minimum(tl.maximum(x.to(tl.int32, bitcast=True) >> 23, 1), 253)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(
        tl.float32, bitcast=True
    )


@triton.jit
def reflector(x, rows, j):
    """The v, τ and β for which I - τ v vᵀ turns x[j:] into (β, 0, ..., 0), with v[j] = 1."""
    tail = tl.where(rows > j, x, 0.0)
    alpha, tail_squared = tl.sum(tl.where(rows == j, x, 0.0)), tl.sum(tail * tail)
    # A smaller tail is far below the column's rounding error, and its squares are losing bits.
    reflects = tail_squared > 1e-30
    norm = tl.sqrt(alpha * alpha + tail_squared)
    beta = tl.where(alpha < 0, norm, -norm)  # the sign that keeps alpha - beta from cancelling
    pivot = tl.where(reflects, alpha - beta, 1.0)
    tau = tl.where(reflects, -pivot / tl.where(reflects, beta, 1.0), 0.0)
    v = tl.where(rows == j, 1.0, tail * (1.0 / pivot))
    return v, tau, tl.where(reflects, beta, alpha)


@triton.jit
def form_triangle(vs, taus, ts, n, start, WIDTH: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr):
    """T = (diag(1/τ) + the strict upper triangle of VᵀV)⁻¹, without ever dividing by τ."""
    matrix = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, WIDTH)[:, None]
    j = tl.arange(0, WIDTH)[None, :]
    gram = tl.zeros((WIDTH, WIDTH), tl.float32)
    for top in range(start, n, ROWS):
        rows = top + tl.arange(0, ROWS)[None, :]
        vt = tl.load(vs + matrix * WIDTH * n + i * n + rows, rows < n, other=0.0)
        gram = tl.dot(vt, tl.trans(vt), gram, input_precision=PRECISION)

    # Each round joins neighbouring diagonal blocks T₁ and T₂ by the block -T₁ V₁ᵀV₂ T₂ between them.
    t = tl.where(i == j, tl.load(taus + matrix * n + start + j), 0.0)
    half = 1
    while half < WIDTH:
        between = tl.where((i < j) & ((i ^ j) >= half) & ((i ^ j) < 2 * half), gram, 0.0)
        t -= tl.dot(tl.dot(t, between, input_precision=PRECISION), t, input_precision=PRECISION)
        half *= 2
    tl.store(ts + matrix * WIDTH * WIDTH + i * WIDTH + j, t)


@triton.jit
def update_trailing(
    source, h, vs, ts, n, start,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """C -= V Tᵀ Vᵀ C for one block of columns, in two sweeps down its rows."""
    # Neighbouring programs share a matrix, so they find its V in the L2 cache.
    blocks = tl.cdiv(n - start - WIDTH, COLUMNS)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    columns = start + WIDTH + tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = tl.arange(0, WIDTH)
    source += matrix * n * n
    h += matrix * n * n
    vs += matrix * WIDTH * n

    # The weights are kept transposed: Hopper's widest product wants at least 64 rows on the left.
    weights = tl.zeros((COLUMNS, WIDTH), tl.float32)
    for top in range(start, n, ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        c = tl.load(source + rows * n + columns, (rows < n) & (columns < n), other=0.0)
        v = tl.load(vs + k[None, :] * n + rows, rows < n, other=0.0)
        weights = tl.dot(tl.trans(c), v, weights, input_precision=PRECISION)
    t = tl.load(ts + matrix * WIDTH * WIDTH + k[:, None] * WIDTH + k[None, :])
    weights = tl.dot(weights, t, input_precision=PRECISION)

    for top in range(start, n, ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        inside = (rows < n) & (columns < n)
        c = tl.load(source + rows * n + columns, inside, other=0.0)
        v = tl.load(vs + k[None, :] * n + rows, rows < n, other=0.0)
        tl.store(h + rows * n + columns, c - tl.dot(v, tl.trans(weights), input_precision=PRECISION), inside)
