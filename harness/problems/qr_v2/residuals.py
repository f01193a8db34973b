"""How far (H, tau) is from a QR factorisation of A, in FP64, for each matrix of a batch."""

import math

import torch
from torch import Tensor

from harness.problems.qr_v2.cases import EPS, ORTHOGONALITY_FACTOR, RESIDUAL_FACTOR

# Elements per slice of a batch: about 2 GiB of FP64 temporaries on a GPU, and within the caches on a CPU.
_SLICE = {"cuda": 2**26, "cpu": 2**17}
_SMALL_SLICE = 2**23  # on a GPU with less than _AMPLE_BYTES free
_AMPLE_BYTES = 8 << 30
_STRIPS = 4  # thinner ones would leave a GPU's SMs idle
_LEAST_STRIP = {"cuda": 128, "cpu": 64}


def fast_shares(a: Tensor, h: Tensor, tau: Tensor) -> Tensor:
    """Batch × 2: each residual over its limit, with Q formed in FP64 by batched products.

    Outputs that are not finite, or whose reflectors are too far from orthogonal to multiply safely in
    blocks, get NaN. Nothing here waits for the device.
    """
    is_tight = a.is_cuda and a.numel() > _SMALL_SLICE and torch.cuda.mem_get_info(a.device)[0] < _AMPLE_BYTES
    size = max(1, (_SMALL_SLICE if is_tight else _SLICE[a.device.type]) // a.shape[-1] ** 2)
    results = []
    for a_slice, h_slice, tau_slice in zip(a.split(size), h.split(size), tau.split(size), strict=True):
        q, safe = _form_q(h_slice, tau_slice)
        results.append(torch.where(safe[:, None], _shares(a_slice, h_slice, q), math.nan))
    return torch.cat(results)


def contest_shares(a: Tensor, h: Tensor, tau: Tensor) -> Tensor:
    """The same with Q formed in FP32, as the contest does. Slow, and infinite where anything overflows."""
    finite = h.isfinite().all(dim=(1, 2)) & tau.isfinite().all(dim=1)
    q = torch.linalg.householder_product(h.nan_to_num(0, 0, 0), tau.nan_to_num(0, 0, 0))
    shares = _shares(a, h, q.double())
    return torch.where(finite[:, None] & ~shares.isnan(), shares, math.inf)


def margin(n: int) -> float:
    """A generous bound on how much of a limit forming Q in FP32 can add or remove."""
    # Random rounding fades with n. On matrices of equal entries it adds up, to about 0.02 at any n.
    return min(0.5, max(0.1, 1 / math.sqrt(n)))


def norm(x: Tensor) -> Tensor:
    """The matrix 1-norm. It may overwrite `x`."""
    return _absolute_sums(x, 1).amax(dim=1)


def _shares(a: Tensor, h: Tensor, q: Tensor) -> Tensor:
    unit = a.shape[-1] * EPS
    a = a.double()
    residual = norm(h.triu().double().baddbmm_(q.mT, a, alpha=-1))
    residual = torch.where(residual == 0, 0, residual / norm(a))  # a zero matrix allows no error at all
    return torch.stack((residual / (RESIDUAL_FACTOR * unit), _defect(q) / (ORTHOGONALITY_FACTOR * unit)), 1)


def _defect(q: Tensor) -> Tensor:
    """‖QᵀQ − I‖₁. The product is symmetric, so each strip of its rows starts at the diagonal."""
    batch, _, n = q.shape
    height = max(_LEAST_STRIP[q.device.type], math.ceil(n / _STRIPS))
    sums = q.new_zeros((batch, n))
    for start in range(0, n, height):
        strip = q[:, :, start : start + height].mT @ q[:, :, start:]
        strip.diagonal(dim1=1, dim2=2).sub_(1)
        sums[:, start:].add_(_absolute_sums(strip, 1))
        if start + height < n:
            sums[:, start : start + height].add_(_absolute_sums(strip[:, :, height:], 2))
    return sums.amax(dim=1)


def _absolute_sums(x: Tensor, dim: int) -> Tensor:
    # On a GPU the fused reduction saves a pass over memory. On a CPU it is not vectorised.
    sums: Tensor = torch.linalg.vector_norm(x, 1, dim=dim) if x.is_cuda else x.abs_().sum(dim=dim)
    return sums


def _block_width(n: int, on_gpu: bool) -> int:
    widest = (64 if n <= 512 else 128 if n <= 1024 else 256) if on_gpu else (16 if n <= 64 else 32)
    return math.ceil(n / math.ceil(n / widest))


def _form_q(h: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """The product of the reflectors, a block I − V T Vᵀ at a time, and whether it can be trusted."""
    batch, n = tau.shape
    width = _block_width(n, h.is_cuda)
    blocks = math.ceil(n / width)

    # One reflector a row, padded with identities, so that all blocks' T come from one product and one solve.
    rows = h.new_empty((batch, blocks * width, n), dtype=torch.float64)
    rows[:, :n] = h.mT
    rows.triu_(1).diagonal(dim1=1, dim2=2).fill_(1)
    vt = rows.view(batch, blocks, width, n)
    scale = torch.nn.functional.pad(tau.double(), (0, blocks * width - n)).view(batch, blocks, width)

    # T = (I + diag(tau) · striu(VᵀV))⁻¹ · diag(tau), a form that never divides by tau.
    gram = vt @ vt.mT
    t = torch.linalg.solve_triangular(
        scale[..., None] * gram, torch.diag_embed(scale), upper=True, unitriangular=True
    )
    stretch = scale * gram.diagonal(dim1=2, dim2=3)  # 2 for a reflection, 0 for the identity
    safe = ((stretch * (stretch - 2)).abs() < 0.5).all(dim=(1, 2))

    q = torch.eye(n, dtype=torch.float64, device=h.device).repeat(batch, 1, 1)
    for block in reversed(range(blocks)):
        start = block * width
        panel, corner = vt[:, block, :, start:], q[:, start:, start:]
        weights = t[:, block] @ (panel @ corner)
        if h.is_cuda:
            corner.baddbmm_(panel.mT, weights, alpha=-1)
        else:  # there, baddbmm_ into a view goes matrix by matrix
            corner.sub_(panel.mT @ weights)
    return q, safe
