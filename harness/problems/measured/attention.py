"""Stands for the roundings of a fused attention's backward, which never holds all the probabilities."""

from typing import Any

import torch
from torch import Tensor

from harness.problems.measured.modes import SOFTMAX_BACKWARD, Jitter

_SOFTMAXES = ("softmax", "safe_softmax")


class AttentionJitter(Jitter):
    """Such a backward takes each probability again as exp(score - logsumexp), so a row is off by a rounding
    of its largest score. It takes the row's mean gradient from the rounded output, so that mean is off by a
    rounding of the largest gradient. Unlike autograd's, these errors stay where a softmax saturates.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__.strip("_")
        if name in _SOFTMAXES and result.numel():
            scores, dim = args[:2]
            eps = min(torch.finfo(result.dtype).eps, torch.finfo(torch.float32).eps)
            largest = scores.amax(dim, keepdim=True).abs().float().nan_to_num_(0, 0, 0)
            most = scores.size(dim)  # the whole sum is lost, and equal probabilities each become 1
            return self._with_row_noise(result, result, largest.mul_(eps).expm1_().clamp_(max=most))
        if name == SOFTMAX_BACKWARD and result.numel():
            gradient, probabilities, dim = args[:3]
            largest = gradient.abs().amax(dim, keepdim=True).float()
            return self._with_row_noise(result, probabilities, largest.mul_(self._of_inputs))
        return result

    def _with_row_noise(self, result: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        return (result + weights * (self._noise(sizes) * sizes)).to(result.dtype)
