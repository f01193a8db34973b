"""Families of legal matrices that break shortcuts, across condition, rank, structure and scale.

A family gives tensors that broadcast to count × n × n, for any n from 1, with no factorisation.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch
from torch import Tensor

from harness.problems.qr_v2 import kinds
from harness.problems.qr_v2.cases import EPS, KINDS
from harness.problems.qr_v2.draws import Draws


class Kit:
    """What the families are built from. `i` and `j` are the row and column indices, in FP64."""

    def __init__(self, draws: Draws, count: int, n: int) -> None:
        self.draws, self.count, self.n = draws, count, n
        self.j = torch.arange(n, dtype=torch.float64, device=draws.device)
        self.i = self.j[:, None]

    @cached_property
    def eye(self) -> Tensor:
        return torch.eye(self.n, device=self.draws.device)

    @cached_property
    def cosines(self) -> Tensor:
        """The orthogonal matrix of the DCT-IV."""
        return torch.cos((self.i + 0.5) * (self.j + 0.5) * (math.pi / self.n)) * math.sqrt(2 / self.n)

    def normal(self, rows: int = 0, columns: int = 0) -> Tensor:
        return self.draws.normal(self.count, rows or self.n, columns or self.n)

    def uniform(self, rows: int = 0, columns: int = 0) -> Tensor:
        return self.draws.uniform(self.count, rows or self.n, columns or self.n)

    def scales(self, low: float, high: float, rows: int = 1, columns: int = 1) -> Tensor:
        return self.draws.powers_of_ten(low, high, self.count, rows, columns)

    def graded(self, first: float, last: float) -> Tensor:
        return self.draws.logspace(first, last, self.n)

    def index(self) -> Tensor:
        """One random row or column number for each matrix."""
        return (self.uniform(1, 1).double() * self.n).floor()

    def one_entry(self) -> Tensor:
        return (self.i == self.index()) & (self.j == self.index())

    def orthogonal(self) -> Tensor:
        left, right = (self.draws.signs(self.count, self.n, 1) * self.cosines for _ in range(2))
        return left @ right

    def with_spectrum(self, singular_values: Tensor) -> Tensor:
        return (self.orthogonal() * singular_values) @ self.orthogonal().mT

    def of_rank(self, rank: int) -> Tensor:
        return self.normal(columns=max(rank, 1)).double() @ self.normal(rows=max(rank, 1)).double()

    def columns(self, chosen: Tensor) -> Tensor:
        """Random matrices whose column j is their column chosen[j]."""
        return self.normal()[:, :, chosen.long()]


def _geometric(digits: float, k: Kit) -> Tensor:
    return k.with_spectrum(k.graded(0, -digits))


def _uniformly_scaled(exponent: int, k: Kit) -> Tensor:
    return k.normal() * 10.0**exponent


def _kind(kind: str, k: Kit) -> Tensor:
    return kinds.matrices(k.draws, k.count, k.n, kind, KINDS[kind])


def _gram(factor: Tensor) -> Tensor:
    return factor.double() @ factor.double().mT


def _plus_transpose(sign: int, k: Kit) -> Tensor:
    a = k.normal()
    return a + sign * a.mT


def _kahan(k: Kit, cosine: float = 0.36) -> Tensor:
    return (1 - cosine**2) ** (k.i / 2) * (k.eye - cosine * (k.j > k.i))


def _hadamard(k: Kit) -> Tensor:
    """Sylvester's, cut to size: the sign is the parity of the bits that i and j share."""
    bits = k.i.int() & k.j.int()
    for shift in (8, 4, 2, 1):
        bits ^= bits >> shift
    return 1 - 2 * (bits & 1)


def _hidden_dependence(k: Kit) -> Tensor:
    """Runs of 32 columns are nearly dependent, though no pivot of their triangular factor is small."""
    within = (k.j > k.i) & (k.i // 32 == k.j // 32)
    return k.orthogonal() @ (k.eye - k.uniform(1, 1) * within).double()


def _one_near_copy(k: Kit) -> Tensor:
    a = k.normal()
    return torch.where(k.j == k.index(), a.roll(1, 2) + k.scales(-7, -1) * a, a)


def _sums_of_neighbours(k: Kit) -> Tensor:
    a = (4 * k.normal()).round()  # whole numbers, so that the dependence is exact
    return torch.where(k.j % 3 == 2, a.roll(1, 2) + a.roll(2, 2), a)


Family = Callable[[Kit], Tensor]

_SPECTRA: dict[str, Family] = {
    "normal": lambda k: k.normal(),
    "orthogonal": lambda k: k.orthogonal(),
    "condition-2": partial(_geometric, math.log10(2)),
    **{f"condition-1e{digits}": partial(_geometric, digits) for digits in (2, 3, 4, 5, 7, 12)},
    "condition-any": lambda k: k.with_spectrum(k.scales(0, 8) ** -(k.j / k.n)),
    "one-small-singular-value": lambda k: k.with_spectrum(torch.where(k.j == 0, 10 * EPS, 1.0)),
    "one-large-singular-value": lambda k: k.with_spectrum(torch.where(k.j == 0, 1.0, k.scales(-7, -1))),
    "few-large-singular-values": lambda k: k.with_spectrum(torch.where(k.j < 20, 1.0, k.scales(-7, -1))),
    "arithmetic-spectrum": lambda k: k.with_spectrum(k.draws.linspace(1, 10 * EPS, k.n)),
    "gram": lambda k: _gram(k.normal() * k.graded(0, -3)),
    "gram-of-low-rank": lambda k: _gram(k.normal(columns=k.n // 8 + 1)) + 1e-6 * k.eye,
    "hidden-dependence": _hidden_dependence,
    "random-walk-columns": lambda k: k.normal().cumsum(2),
}

_RANKS: dict[str, Family] = {
    "zero": lambda k: 0 * k.eye,
    "signed-zeros": lambda k: 0 * k.normal(),
    "ones": lambda k: torch.ones_like(k.eye),
    "one-entry": lambda k: k.one_entry(),
    "rank-1": lambda k: k.of_rank(1),
    "rank-5": lambda k: k.of_rank(5),
    "rank-half": lambda k: k.of_rank(k.n // 2),
    "first-column-zero": lambda k: k.normal() * (k.j > 0),
    "one-column-zero": lambda k: k.normal() * (k.j != k.index()),
    "leading-columns-zero": lambda k: k.normal() * (k.j >= k.index()),
    "trailing-columns-zero": lambda k: k.normal() * (k.j <= k.index()),
    "middle-columns-zero": lambda k: k.normal() * ((k.j < k.n // 4) | (k.j >= k.n - 1)),
    "some-columns-zero": lambda k: k.normal() * (k.uniform(rows=1) < 0.5),
    "leading-rows-zero": lambda k: k.normal() * (k.i >= k.index()),
    "trailing-rows-zero": lambda k: k.normal() * (k.i <= k.index()),
    "equal-columns": lambda k: k.normal(columns=1),
    "equal-rows": lambda k: k.normal(rows=1),
    "repeated-columns": lambda k: k.columns(k.j // 2),
    "repeated-panels": lambda k: k.columns(k.j % max(1, min(32, k.n // 2))),
    "repeated-rows": lambda k: k.columns(k.j // 2).mT,
    "nearly-repeated-columns": lambda k: k.columns(k.j // 2) + k.scales(-7, -1) * k.normal(),
    "one-nearly-repeated-column": _one_near_copy,
    "sums-of-neighbours": _sums_of_neighbours,
}

_STRUCTURES: dict[str, Family] = {
    **{kind: partial(_kind, kind) for kind in KINDS if kind not in ("dense", "mixed")},
    "identity": lambda k: k.eye,
    "negative-identity": lambda k: -k.eye,
    "nearly-identity": lambda k: k.eye + k.scales(-25, -2) * k.normal(),
    "reversal": lambda k: k.eye.flip(0),
    "permutation": lambda k: k.uniform(rows=1).argsort(dim=2, stable=True) == k.i,
    "shift": lambda k: k.i == k.j + 1,
    "lower": lambda k: k.normal().tril(),
    "strictly-upper": lambda k: k.normal().triu(1),
    "nearly-upper": lambda k: k.normal().triu() + k.scales(-25, -2) * k.normal(),
    "upper-but-one-entry": lambda k: k.normal().triu() + k.n * k.one_entry(),
    "band-and-corner": lambda k: k.normal() * (((k.i - k.j).abs() <= 2) | (k.i - k.j == k.n - 1)),
    "hessenberg": lambda k: k.normal().triu(-1),
    "block-diagonal": lambda k: k.normal() * (k.i // 24 == k.j // 24),
    "zero-diagonal": lambda k: k.normal() * (k.i != k.j),
    "block-antidiagonal": lambda k: k.normal() * ((k.i < k.n // 2) != (k.j < k.n // 2)),
    "one-reflector": lambda k: k.eye - 2 * _gram(torch.nn.functional.normalize(k.normal(columns=1), dim=1)),
    "arrow": lambda k: k.normal() * ((k.i == k.j) | (k.i * k.j == 0)),
    "sparse": lambda k: k.normal() * (k.uniform() < 2 / k.n),
    "symmetric": partial(_plus_transpose, 1),
    "skew-symmetric": partial(_plus_transpose, -1),
    "circulant": lambda k: k.normal(rows=1)[:, 0, ((k.i - k.j) % k.n).long()],
    "zeros-and-ones": lambda k: k.uniform() < 0.5,
    "large-mean": lambda k: k.normal() + k.scales(0, 5),
}

_CLASSICS: dict[str, Family] = {
    "kahan": _kahan,
    "kahan-transposed": lambda k: _kahan(k).mT,
    "kahan-rotated": lambda k: k.orthogonal() @ _kahan(k),
    "hilbert": lambda k: 1 / (k.i + k.j + 1),
    "vandermonde": lambda k: (2 * k.uniform(columns=1).double() - 1) ** k.j,
    "chebyshev-vandermonde": lambda k: torch.cos(k.j * torch.acos(k.i / k.n)),
    "cauchy": lambda k: 1 / (k.i - k.j + 0.5),
    "lehmer": lambda k: (torch.minimum(k.i, k.j) + 1) / (torch.maximum(k.i, k.j) + 1),
    "min-ij": lambda k: torch.minimum(k.i, k.j) + 1,
    "frank": lambda k: (k.n - torch.maximum(k.i, k.j)).triu(-1),
    "grcar": lambda k: torch.where(k.i > k.j, -1, 1).triu(-1).tril(3),
    "wilkinson-growth": lambda k: torch.where(k.j == k.n - 1, 1, k.eye - 1.0 * (k.i > k.j)),
    "lauchli": lambda k: (k.i == 0) + k.scales(-8, -2) * (k.i == k.j + 1),
    "hadamard": _hadamard,
    "laplacian": lambda k: 2 * k.eye - 1.0 * ((k.i - k.j).abs() == 1),
    "kac-murdock-szego": lambda k: (1 - k.scales(-4, -1).double()) ** (k.i - k.j).abs(),
    "gaussian-kernel": lambda k: torch.exp(-((k.i - k.j) / (k.n * k.scales(-2, 0))).square()),
}

_SCALES: dict[str, Family] = {
    # Squares leave FP32 near 1e±19, and the entries themselves leave FP16 near 1e±5.
    **{f"times-1e{power}": partial(_uniformly_scaled, power) for power in (-30, -21, -7, 5, 19, 30)},
    "columns-falling": lambda k: k.normal() * k.graded(30, -30),
    "columns-rising": lambda k: k.normal() * k.graded(-30, 30),
    "columns-fading": lambda k: k.normal() * k.graded(0, -44),
    "columns-any-scale": lambda k: k.normal() * k.scales(-30, 30, columns=k.n),
    "rows-falling": lambda k: k.normal() * k.graded(30, -30)[:, None],
    "rows-rising": lambda k: k.normal() * k.graded(-30, 30)[:, None],
    "rows-any-scale": lambda k: k.normal() * k.scales(-30, 30, rows=k.n),
    "graded-both-ways": lambda k: k.normal() * k.graded(0, -8) * k.graded(0, -8)[:, None],
    "entries-any-scale": lambda k: k.normal() * k.scales(-30, 30, k.n, k.n),
    "diagonal-any-scale": lambda k: k.eye * k.normal(rows=1) * k.scales(-30, 30, columns=k.n),
    "leading-columns-tiny": lambda k: k.normal() * torch.where(k.j < k.index(), k.scales(-30, -5), 1),
    "one-huge-entry": lambda k: k.normal() + k.scales(3, 30) * k.one_entry(),
    "one-huge-column": lambda k: k.normal() * torch.where(k.j == k.index(), k.scales(3, 30), 1),
    "one-huge-row": lambda k: k.normal() * torch.where(k.i == k.index(), k.scales(3, 30), 1),
    "one-tiny-column": lambda k: k.normal() * torch.where(k.j == k.index(), k.scales(-30, -15), 1),
    "one-subnormal-column": lambda k: k.normal() * torch.where((k.j == k.index()) & (k.j > 0), 1e-41, 1),
    "heavy-tails": lambda k: torch.tan(3.1415 * (k.uniform() - 0.5)),
}

FAMILIES = _SPECTRA | _RANKS | _STRUCTURES | _CLASSICS | _SCALES


def _diagonals(k: Kit, first: int, last: int) -> Tensor:
    return 1.0 * ((k.j - k.i >= first) & (k.j - k.i <= last))


def _faint(k: Kit) -> Tensor:
    """Terms whose squares a tensor core drops beside a square of 1."""
    return k.scales(-4, -3.4) * k.normal().sign()


def _peak_with_tails(k: Kit) -> Tensor:
    offset = 0.6 + 0.1 * k.uniform(1, 1)
    return 1 / (k.i - k.j + offset) + 1 / (k.j - k.i + offset)


def _smooth_with_heavy_start(k: Kit) -> Tensor:
    return (1 - k.scales(-2, -1.3)) ** (k.i - k.j).abs() * torch.where(k.j < 54, k.scales(1, 1.3), 1)


# Mildly conditioned, but their rounding errors all point one way. They break panels that are factored from
# a Gram matrix and trusted on their condition alone.
ALIGNED: dict[str, Family] = {
    "faint-tridiagonal": lambda k: _diagonals(k, -1, 1) + _faint(k),
    "faint-bidiagonal": lambda k: _diagonals(k, -1, 0) + _faint(k),
    "faint-shift": lambda k: (k.i == (k.j + 1) % k.n) + _faint(k),
    "faint-antidiagonals": lambda k: _diagonals(k, 0, 1).flip(0) + _faint(k),
    "faint-distant-diagonals": lambda k: _diagonals(k, 0, 1).roll(max(1, min(96, k.n // 4)), 0) + _faint(k),
    "peak-with-tails": _peak_with_tails,
    "bidiagonal-times-cauchy": lambda k: (
        _diagonals(k, 0, 1) @ (1 / (k.i - k.j + 0.8 + 0.1 * k.uniform(1, 1))).float()
    ),
    "smooth-with-heavy-start": _smooth_with_heavy_start,
}


def matrices(draws: Draws, count: int, n: int, family: str, rescaled: bool = False) -> Tensor:
    """`rescaled` moves the largest entry of each matrix to somewhere between 1e-30 and 1e30."""
    return from_kit(Kit(draws, count, n), family, rescaled)


def from_kit(kit: Kit, family: str, rescaled: bool) -> Tensor:
    a = (FAMILIES.get(family) or ALIGNED[family])(kit).float().expand(kit.count, kit.n, kit.n)
    if rescaled:
        largest = a.abs().amax(dim=(1, 2), keepdim=True)
        a = a / torch.where(largest > 0, largest, 1) * kit.scales(-30, 30)
    return a


def selection(
    draws: Draws, batch: int, part: int, parts: int, families: Iterable[str] = FAMILIES
) -> list[str]:
    """The family of each matrix of one batch: all of that part, or as many as there is room for."""
    names = list(families)[part::parts]
    chosen = names * (batch // len(names)) + draws.host.sample(names, batch % len(names))
    draws.host.shuffle(chosen)
    return chosen
