"""The three functions that make a problem: its inputs, its baseline and its check."""

import torch

TOLERANCE = 1e-4


def generate_input(queries, points, dims, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    return tuple(torch.randn(count, dims, generator=generator, device=device) for count in (queries, points))


def ref_kernel(data):
    queries, points = data
    return (queries[:, None] - points).square().sum(dim=2).amin(dim=1)


def check_implementation(data, output):
    exact = torch.cdist(*(tensor.double() for tensor in data)).amin(dim=1).square()
    error = float(((output - exact).abs() / (1 + exact)).max())
    return error <= TOLERANCE, f"The largest error is {error:.3g} of 1 + distance; the limit is {TOLERANCE}."
