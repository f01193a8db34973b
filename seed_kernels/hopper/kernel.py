"""Batched QR for Hopper GPUs, with the outputs of torch.geqrf."""

import torch

from . import columns, strips
from .runtime import is_hopper


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Factors a batch × n × n FP32 tensor. Returns R above the reflectors' tails, and τ."""
    shape = data.shape
    if data.dtype is not torch.float32:
        raise TypeError(f"QR takes a float32 tensor, not {data.dtype}. Convert it with .float().")
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"QR takes a tensor of shape batch × n × n, not {tuple(shape)}.")
    batch, n, _ = shape
    device = data.get_device()
    if not (data.is_cuda and batch and 0 < n <= strips.LARGEST and is_hopper(device)):
        h, tau = torch.geqrf(data)
        return h, tau
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return custom_kernel(data)
    data = data.contiguous()
    h, tau = torch.empty_like(data), data.new_empty((batch, n))
    (columns if n <= columns.LARGEST else strips).factor(data, h, tau, batch, n, device)
    return h, tau
