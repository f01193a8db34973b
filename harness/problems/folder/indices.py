"""Makes drawn indices uneven, with no values but their own, so that they stay in range."""

import random

import torch
from torch import Tensor

from harness.problems.measured import trees
from harness.problems.protocol import Tree
from harness.problems.standalone.forms import with_strides

CROWDED = 3  # the places whose values fill an unsorted tensor
LONG = 16  # a shorter dimension may list things of different kinds, each with its own range


def uneven(data: Tree, seed: int) -> Tree:
    """Some bins and segments become empty, and others far fuller than even draws make them."""
    sizes = {size for tensor in trees.tensors(data) for size in tensor.shape}
    chosen = random.Random(seed)

    def change(tensor: Tensor) -> Tensor:
        if tensor.dtype not in (torch.int32, torch.int64) or not (tensor.ndim and tensor.numel()):
            return tensor
        if int(tensor.max()) <= 1 or int(tensor.sum()) in sizes:  # a mask, or the lengths of a tensor's parts
            return tensor
        dim, length = tensor.ndim - 1, tensor.shape[-1]
        if length > 2 and bool((tensor.diff() >= 0).all()):  # offsets and positions keep their order and ends
            kept = chosen.choices(range(length), k=1 + length // 4)
            places = [0, *sorted(chosen.choices(kept, k=length - 2)), length - 1]
        else:
            dim = tensor.shape.index(length := max(tensor.shape))
            repeats = bool((tensor.sort(dim).values.diff(dim=dim) == 0).any())
            if length < LONG or not repeats:
                return tensor
            places = chosen.choices(chosen.choices(range(length), k=CROWDED), k=length)
        changed = tensor.index_select(dim, torch.tensor(places, device=tensor.device))
        return with_strides(changed, tensor.stride())

    return trees.map_tensors(change, data)
