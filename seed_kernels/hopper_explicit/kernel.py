"""Batched QR with Q formed, for Hopper GPUs.

The harness fills the folder hopper/ with the files of seed_kernels/hopper, except for limits.cuh.
"""

from functools import cache

import torch
from torch import Tensor

from . import small
from .blocks import split_into_blocks
from .form import form_q
from .halves import WIDTH
from .hopper import kernel as square
from .hopper import strips
from .product import multiply

# The square kernel takes a matrix up to this many times as tall as wide. Beyond that, rows are merged first.
TALLEST = 4  # tune: 3, 4, 6, 8

_is_hopper = cache(square.is_hopper)


def custom_kernel(data: Tensor) -> tuple[Tensor, Tensor]:
    """Factors a batch × m × n FP32 tensor, as torch.linalg.qr does."""
    if data.dtype is not torch.float32:
        raise TypeError(f"QR takes a float32 tensor, not {data.dtype}. Convert it with .float().")
    if data.dim() != 3:
        raise ValueError(f"QR takes a tensor of shape batch × m × n, not {tuple(data.shape)}.")
    if not (data.numel() and _is_hopper(data.get_device())):
        return tuple(torch.linalg.qr(data))
    with torch.cuda.device_of(data):
        return qr(data)


def qr(a: Tensor) -> tuple[Tensor, Tensor]:
    """`a` may have several batch dimensions, of which the results have the product."""
    m, n = a.shape[-2:]
    if m < n:
        return wide(a)
    if m <= small.most_rows(n):
        return small.qr(a)
    height = small.most_rows(n) or _whole_blocks(TALLEST * n)
    if height < m and height <= strips.LARGEST:
        return tall(a, height)
    if m <= strips.LARGEST:
        return by_reflectors(a)
    return tuple(torch.linalg.qr(a.flatten(0, -3)))


def by_reflectors(a: Tensor) -> tuple[Tensor, Tensor]:
    m, n = a.shape[-2:]
    if m > n:  # the square kernel does no arithmetic on a strip of zeros
        a = torch.nn.functional.pad(a, (0, _whole_blocks(m) - n, 0, _whole_blocks(m) - m))
    h, tau = square.custom_kernel(a.flatten(0, -3))
    v, t, r = split_into_blocks(h, tau, m, n)
    return form_q(v, t, m, n), r


def tall(a: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Replaces each chunk of up to `height` rows by its R, and factors what is left.

    The signs depend on the first n rows and on the inner products of the rest, so those rows are kept.
    """
    batch, m, n = a.shape
    chunks = -(-(m - n) // height)
    top = n + (m - n) % chunks
    q_of_chunks, r_of_chunks = qr(a[:, top:].unflatten(1, (chunks, -1)))
    q_of_rest, r = qr(torch.cat((a[:, :top], r_of_chunks.reshape(batch, -1, n)), dim=1))
    q = a.new_empty(batch, n, m).mT
    q[:, :top] = q_of_rest[:, :top]
    below, mixing = (x[:, top:].unflatten(1, (chunks, -1)) for x in (q, q_of_rest))
    multiply(q_of_chunks.unflatten(0, (batch, chunks)), mixing, out=below)
    return q, r


def wide(a: Tensor) -> tuple[Tensor, Tensor]:
    m = a.shape[1]
    q, triangle = qr(a[:, :, :m])
    r = a.new_empty(a.shape)
    r[:, :, :m] = triangle
    multiply(q.mT[:, None], a[:, None, :, m:], out=r[:, None, :, m:])
    return q, r


def _whole_blocks(size: int) -> int:
    return -(-size // WIDTH.value) * WIDTH.value
