from functools import cache

import torch

from . import work


@cache
def capture(shape):
    before, graph = torch.empty(shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work.spend(before.device)
        after = before.clone()
    return before, graph, after


def custom_kernel(data):
    before, graph, after = capture(data.shape)
    before.copy_(data)
    graph.replay()
    return torch.geqrf(after)
