"""The functions that a user calls."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from .custom_op import Factor

# torch.export traces with fake tensors. Other subclasses, such as sharded ones, know only torch's operators.
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor)
_Result = torch.return_types.linalg_qr  # type: ignore[attr-defined]


class DropIn:
    def __init__(self, operator: Factor, device_type: str) -> None:
        self._operator, self._device_type = operator, device_type

    def qr(self, A: Tensor, mode: str = "reduced", *, out: Any = None) -> Any:
        """As torch.linalg.qr."""
        if out is not None:
            return torch.linalg.qr(A, mode, out=out)
        if not self._takes(A, mode):
            return torch.linalg.qr(A, mode)
        q, r = self._operator(A)
        return _Result((A.new_empty(0) if mode == "r" else q, r))

    def qr_list(self, matrices: Iterable[Tensor], mode: str = "reduced") -> list[Any]:
        """As [qr(A, mode) for A in matrices], with one call for all that have the same shape."""
        matrices = list(matrices)
        results: list[Any] = [None] * len(matrices)
        for places in self._alike(matrices, mode):
            if len(places) == 1:
                results[places[0]] = self.qr(matrices[places[0]], mode)
                continue
            q, r = self.qr(torch.stack([matrices[place] for place in places]), mode)
            qs = [q] * len(places) if mode == "r" else _apart(q)
            for place, factors in zip(places, zip(qs, _apart(r), strict=True), strict=True):
                results[place] = _Result(factors)
        return results

    def _takes(self, a: Tensor, mode: str) -> bool:
        return (
            mode in ("reduced", "r")
            and type(a) in _PLAIN
            and a.dtype == torch.float32
            and a.device.type == self._device_type
            and a.layout == torch.strided
            and not a.is_nested
            and a.dim() >= 2
            and a.numel() > 0
            # The operator has no rules for torch.func or for forward-mode derivatives.
            and not torch._C._are_functorch_transforms_active()
            and forward_ad.unpack_dual(a).tangent is None
        )

    def _alike(self, matrices: list[Tensor], mode: str) -> list[list[int]]:
        """Groups by comparing, since torch.compile cannot hash a size that varies."""
        kinds: list[Any] = []
        groups: list[list[int]] = []
        for place, a in enumerate(matrices):
            if not isinstance(a, Tensor):
                raise TypeError(f"qr_list takes tensors, but item {place} is a {type(a).__name__}.")
            if a.dim() < 2:
                raise ValueError(f"qr_list takes matrices, but item {place} has the shape {tuple(a.shape)}.")
            # What goes to torch stays alone: a stack could change its type, or fail where torch does not.
            kind = (tuple(a.shape), a.device, a.requires_grad) if self._takes(a, mode) else (place,)
            for known, group in zip(kinds, groups, strict=True):
                if known == kind:
                    group.append(place)
                    break
            else:
                kinds.append(kind)
                groups.append([place])
        return groups


def _apart(batch: Tensor) -> list[Tensor]:
    """Autograd forbids editing one of several views, and takes an edit of one for an edit of all."""
    is_tracked = batch.requires_grad or torch.compiler.is_compiling()
    return [each.clone() if is_tracked else each.data for each in batch.unbind()]
