"""Blocked Householder QR in plain PyTorch, for a CPU or a GPU.

Each step factors a narrow panel, gathers its reflectors into the WY form I - V T Vᵀ, and applies that
to the columns on its right with matrix products. The products hold nearly all of the arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

PANEL_WIDTH = 32  # tune: 8, 16, 32, 64, 128
# This many columns or fewer are finished as one panel: an update would cost more to set up than it saves.
LAST_PANEL_WIDTH = 32  # tune: 16, 32, 64, 128
# Whether T is multiplied into V before the update, or into VᵀC during it.
FOLD_T_INTO_V = False  # tune: False, True

# On a GPU, torch.geqrf is of use only for a few tall panels. It takes tall ones one matrix at a time, and
# hands a batch of short ones to a cuBLAS routine whose norms underflow on rank-deficient input.
SHORT_PANEL_ROWS = 256
LARGE_BATCH = 16


def custom_kernel(data: Tensor) -> tuple[Tensor, Tensor]:
    batch, n, _ = data.shape
    h = data.clone()
    tau = data.new_empty(batch, n)
    start = 0
    with full_precision_products():
        while start < n:
            stop = n if n - start <= LAST_PANEL_WIDTH else min(start + PANEL_WIDTH, n)
            panel = h[:, start:, start:stop]
            panel[:], tau[:, start:stop] = factor_panel(panel)
            if stop < n:
                update_trailing(h[:, start:, stop:], panel, tau[:, start:stop])
            start = stop
    return h, tau


def factor_panel(panel: Tensor) -> tuple[Tensor, Tensor]:
    batch, rows, _ = panel.shape
    if panel.is_cuda and (batch >= LARGE_BATCH or rows <= SHORT_PANEL_ROWS):
        return factor_by_columns(panel)
    return torch.geqrf(panel)


def factor_by_columns(panel: Tensor) -> tuple[Tensor, Tensor]:
    """Unblocked Householder QR of every matrix at once, in FP64, which holds any FP32 number's square."""
    columns = panel.mT.to(torch.float64, memory_format=torch.contiguous_format)
    taus = []
    for j in range(columns.shape[1]):
        x, rest = columns[:, j : j + 1, j:], columns[:, j + 1 :, j:]
        alpha = x[..., :1]
        # The sign opposite to alpha's keeps alpha - beta from cancelling.
        beta = -torch.linalg.vector_norm(x, dim=2, keepdim=True).copysign(alpha)
        is_zero = beta.abs() < 1e-100  # zero in FP32, and its square may be losing bits
        pivot = (alpha - beta).masked_fill_(is_zero, 1)
        tau = (-pivot / beta).masked_fill_(is_zero, 0)
        x /= pivot
        alpha.fill_(1)  # x is now the reflector v
        rest.addcmul_(rest @ x.mT * tau, x, value=-1)
        alpha.copy_(beta)
        taus.append(tau)
    return columns.mT, torch.cat(taus, dim=1).squeeze(2)


def update_trailing(trailing: Tensor, panel: Tensor, tau: Tensor) -> None:
    """C -= V Tᵀ Vᵀ C, in place."""
    v = panel.tril(-1)
    v.diagonal(dim1=1, dim2=2).fill_(1)
    # T⁻¹ = diag(1/τ) + the strict upper triangle of VᵀV. Multiplied through by τ, this holds for τ = 0 too.
    t = torch.linalg.solve_triangular(
        tau[:, :, None] * (v.mT @ v), torch.diag_embed(tau), upper=True, unitriangular=True
    )
    weights = (v @ t).mT @ trailing if FOLD_T_INTO_V else t.mT @ (v.mT @ trailing)
    trailing.baddbmm_(v, weights, alpha=-1)


@contextmanager
def full_precision_products() -> Iterator[None]:
    """TF32 keeps too few bits for the residual limit, and the caller may have switched it on."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
