"""The input kinds of the tests and the timed cases."""

import math
import random

import torch
from torch import Tensor

from harness.problems.qr_v2.cases import EPS
from harness.problems.qr_v2.draws import Draws

_HARD_KINDS = ("rankdef", "nearrank", "clustered", "band", "rowscale", "nearcollinear")


def matrices(draws: Draws, count: int, n: int, kind: str, cond: int) -> Tensor:
    """Of any kind but `mixed`."""
    if kind == "diagonal":
        return torch.diag_embed(draws.signs(count, n) * draws.logspace(0, -max(cond, 2), n))
    a = draws.normal(count, n, n)
    rank = max(1, 3 * n // 4)
    match kind:
        case "rowscale":
            return a.mul_(draws.logspace(0, -max(cond, 4), n)[:, None])
        case "clustered":
            scales = a.new_ones(n)
            scales[n // 2 :] = 4 * EPS
            if n >= 8:
                scales[n // 2 - 2 : n // 2 + 2] = math.sqrt(EPS)
            return a.mul_(scales)
        case "upper":
            a.triu_().diagonal(dim1=1, dim2=2).add_(draws.linspace(1, 0.25, n))
        case "band":
            width = max(2, min(32, n // 32))
            a.triu_(-width).tril_(width).diagonal(dim1=1, dim2=2).add_(draws.linspace(1, 0.5, n))
        case "rankdef":
            a[:, :, rank:] = 0
        case "nearrank":
            a[:, :, rank:].mul_(1e-5).add_(a[:, :, : n - rank])
        case "nearcollinear":
            a.mul_(1e-4).add_(draws.normal(count, n, 1))
        case _ if kind != "dense":
            raise ValueError(f"unknown input kind {kind!r}")
    return a.mul_(draws.logspace(0, -cond, n)) if cond else a


def mixture(host: random.Random, batch: int) -> list[str]:
    """The kind of each matrix of one `mixed` batch: half are dense, and both sorts are present."""
    kinds = ["dense" if host.random() < 0.5 else host.choice(_HARD_KINDS) for _ in range(batch)]
    if batch > 1 and kinds.count("dense") in (0, batch):
        kinds[host.randrange(batch)] = host.choice(_HARD_KINDS) if kinds[0] == "dense" else "dense"
    return kinds
