import torch


def generate_input(rows, columns, seed):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def ref_kernel(data):
    return data.cumsum(dim=1)


def check_implementation(data, output):
    error = float((output - ref_kernel(data)).abs().max())
    return error <= 1e-4, f"The largest error is {error:.3g}, and the limit is 0.0001."
