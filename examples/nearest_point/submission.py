"""|q − p|² = |q|² − 2 q·p + |p|², so the work is a matrix product, done a block of queries at a time."""

import torch

# Small blocks pay for many calls; large ones fall out of the cache.
BLOCK = 8  # tune: 8, 16, 32, 64, 128, 256


def custom_kernel(data):
    queries, points = data
    lengths = points.square().sum(dim=1)
    nearest = [torch.addmm(lengths, block, points.T, alpha=-2).amin(dim=1) for block in queries.split(BLOCK)]
    return (torch.cat(nearest) + queries.square().sum(dim=1)).clamp(min=0)
