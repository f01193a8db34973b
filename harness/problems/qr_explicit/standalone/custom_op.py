"""A batched QR as a PyTorch operator, which torch.compile keeps whole and autograd differentiates."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

Factor = Callable[[Tensor], tuple[Tensor, Tensor]]


def register(name: str, factor: Factor) -> Factor:
    if not hasattr(torch.ops.kernel_harness, name):  # one file may be imported twice
        schema = "(Tensor a) -> (Tensor, Tensor)"
        operator = torch.library.custom_op(f"kernel_harness::{name}", factor, mutates_args=(), schema=schema)
        operator.register_fake(_shapes)
        operator.register_autograd(_backward, setup_context=_save)
    return cast(Factor, getattr(torch.ops.kernel_harness, name).default)


def _shapes(a: Tensor) -> tuple[Tensor, Tensor]:
    *leading, m, n = a.shape
    k = torch.sym_min(m, n)
    return a.new_empty((*leading, m, k)), a.new_empty((*leading, k, n))


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)


def _backward(ctx: Any, dq: Tensor, dr: Tensor) -> Tensor:
    """As torch's, it needs the first min(m, n) columns of A to be independent."""
    q, r = ctx.saved_tensors
    k, n = r.shape[-2:]
    with torch.autocast(q.device.type, enabled=False):
        # The columns of a wide matrix after the first k do not shape Q: their part of R is QᵀA.
        if n > k:
            d_rest = q @ dr[..., k:]
            dq = dq + q @ (r[..., k:] @ dr[..., k:].mT)
            r, dr = r[..., :k], dr[..., :k]
        lower = (r @ dr.mT - dq.mT @ q).tril()
        da: Tensor = torch.linalg.solve_triangular(
            r.mT, dq + q @ (lower + lower.tril(-1).mT), upper=False, left=False
        )
        return torch.cat((da, d_rest), dim=-1) if n > k else da
