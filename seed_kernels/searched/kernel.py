"""Batched Householder QR: picks a design by shape and card."""

import torch

from . import blocked, dataflow

_plans = {}


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    key = data.shape, data.get_device()
    run = _plans.get(key)
    if run is None:
        run = _plans[key] = dataflow.plan(*data.shape[:2]) or blocked.custom_kernel
    return run(data.contiguous())