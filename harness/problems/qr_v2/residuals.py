"""How far (H, tau) is from a QR factorisation of A, in FP64, for each matrix of a batch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.problems.qr_v2.cases import EPS, ORTHOGONALITY_FACTOR, RESIDUAL_FACTOR

# Elements per slice of a batch: about 2 GiB of FP64 temporaries on a GPU, and within the caches on a CPU.
_SLICE = {"cuda": 2**26, "cpu": 2**17}
_SMALL_SLICE = 2**23  # on a GPU with less than _AMPLE_BYTES free
_AMPLE_BYTES = 8 << 30
_STRIPS = 4  # thinner ones would leave a GPU's SMs idle
_LEAST_STRIP = {"cuda": 128, "cpu": 64}


def fast_shares(a: Tensor, h: Tensor, tau: Tensor) -> Tensor:
    """Batch × 2: each residual over its limit, with the reflectors applied in FP64 by batched products.

    Outputs that are not finite, or whose reflectors are too far from orthogonal to multiply safely in
    blocks, get NaN. Nothing here waits for the device.
    """
    is_tight = a.is_cuda and a.numel() > _SMALL_SLICE and torch.cuda.mem_get_info(a.device)[0] < _AMPLE_BYTES
    size = max(1, (_SMALL_SLICE if is_tight else _SLICE[a.device.type]) // a.shape[-1] ** 2)
    return torch.cat(list(map(_blocked_shares, a.split(size), h.split(size), tau.split(size))))


def contest_shares(a: Tensor, h: Tensor, tau: Tensor) -> Tensor:
    """The same with Q formed in FP32, as the contest does. Slow, and infinite where anything overflows."""
    finite = h.isfinite().all(dim=(1, 2)) & tau.isfinite().all(dim=1)
    q = torch.linalg.householder_product(h.nan_to_num(0, 0, 0), tau.nan_to_num(0, 0, 0)).double()
    a, n = a.double(), a.shape[-1]
    gram = q.mT @ q
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    shares = _shares(n, norm((q.mT @ a).sub_(h.triu())), norm(a), norm(gram))
    return torch.where(finite[:, None] & ~shares.isnan(), shares, math.inf)


def margin(n: int) -> float:
    """A generous bound on how much of a limit forming Q in FP32 can add or remove."""
    # Random rounding fades with n. On matrices of equal entries it adds up, to about 0.02 at any n.
    return min(0.5, max(0.1, 1 / math.sqrt(n)))


def norm(x: Tensor) -> Tensor:
    """The matrix 1-norm."""
    return _absolute_sums(x, 1).amax(dim=1)


def _shares(n: int, residual: Tensor, size: Tensor, defect: Tensor) -> Tensor:
    residual = torch.where(residual == 0, 0, residual / size)  # a zero matrix allows no error at all
    return torch.stack((residual / (RESIDUAL_FACTOR * n * EPS), defect / (ORTHOGONALITY_FACTOR * n * EPS)), 1)


def _blocked_shares(a: Tensor, h: Tensor, tau: Tensor) -> Tensor:
    """Q is never formed, which saves about a quarter of the arithmetic.

    A block of reflectors is P = I − V T Vᵀ. With Z = V Tᵀ, Pᵀ = I − Z Vᵀ and PᵀP − I = Z W Zᵀ exactly, where
    W is diagonal and holds ‖v‖² − 2 ÷ tau. So QᵀQ − I is the sum of the blocks' Z W Zᵀ, once the later blocks
    have been applied to each Z as they are to A.
    """
    batch, n = tau.shape
    v, t, stretch = _blocks(h, tau)
    _, blocks, _, width = v.shape
    both = v.new_empty((batch, n, n + blocks * width))
    rotated, z = both[:, :, :n].copy_(a), both[:, :, n:].zero_()
    size = norm(rotated)
    for block in range(blocks):
        start = block * width
        panel, target = v[:, block, start:], both[:, start:, : n + start]
        own = z[:, start:, start : start + width]
        if h.is_cuda:
            torch.bmm(panel, t[:, block].mT, out=own)
            target.baddbmm_(own, panel.mT @ target, alpha=-1)
        else:  # there, a product into a view goes matrix by matrix
            target.sub_(own.copy_(panel @ t[:, block].mT) @ (panel.mT @ target))
    del v, panel
    weights = torch.where(tau == 0, 0, (stretch - 2) / tau)
    shares = _shares(n, norm(rotated.sub_(h.triu())), size, _defect(z[:, :, :n], weights))
    safe = ((stretch * (stretch - 2)).abs() < 0.5).all(dim=1, keepdim=True)
    return torch.where(safe, shares, math.nan)


def _blocks(h: Tensor, tau: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """V and T of every block, and each tau · ‖v‖², which is 2 for a reflection and 0 for the identity."""
    batch, n = tau.shape
    width = _block_width(n, h.is_cuda)
    padding = (0, -n % width)  # with identities, so that all blocks' T come from one product and one solve
    v = (pad(h, padding) if n % width else h).tril(-1)
    v.diagonal(dim1=1, dim2=2).fill_(1)
    v = v.unflatten(2, (-1, width)).transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format)
    scale = pad(tau.double(), padding).view(batch, -1, width)

    # T = (I + diag(tau) · striu(VᵀV))⁻¹ · diag(tau), a form that never divides by tau.
    gram = (v.mT @ v).mul_(scale[..., None])
    t = torch.linalg.solve_triangular(gram, torch.diag_embed(scale), upper=True, unitriangular=True)
    return v, t, gram.diagonal(dim1=2, dim2=3).flatten(1)[:, :n].clone()


def _defect(z: Tensor, weights: Tensor) -> Tensor:
    """‖Z W Zᵀ‖₁. Z is lower triangular and the product symmetric, so each strip needs only a part."""
    batch, n = weights.shape
    height = max(_LEAST_STRIP[z.device.type], math.ceil(n / _STRIPS))
    sums = z.new_zeros((batch, n))
    for start in range(0, n, height):
        end = start + height
        strip = (z[:, start:end, :end] * weights[:, None, :end]) @ z[:, start:, :end].mT
        sums[:, start:].add_(_absolute_sums(strip, 1))
        if end < n:
            sums[:, start:end].add_(_absolute_sums(strip[:, :, height:], 2))
    return sums.amax(dim=1)


def _absolute_sums(x: Tensor, dim: int) -> Tensor:
    # On a GPU the fused reduction saves a pass over memory. On a CPU it is not vectorised.
    sums: Tensor = torch.linalg.vector_norm(x, 1, dim=dim) if x.is_cuda else x.abs().sum(dim=dim)
    return sums


def _block_width(n: int, on_gpu: bool) -> int:
    widest = (64 if n <= 256 else 128 if n <= 1024 else 256) if on_gpu else (16 if n <= 64 else 32)
    return math.ceil(n / math.ceil(n / widest))
