"""The library's QR: cuSOLVER or cuBLAS on a GPU, LAPACK on a CPU."""

import torch


def custom_kernel(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    h, tau = torch.geqrf(data)
    return h, tau
