"""Tensors in tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from harness.problems.protocol import Tree

PIECE = 1 << 22  # elements that are worked on at once, which bounds a check's own memory

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def map_tensors(change: Callable[[Tensor], Any], tree: Tree) -> Tree:
    return tree_map_only(Tensor, change, tree)


def tensors(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def named(root: str, tree: Tree) -> dict[str, Any]:
    """Its leaves, by names such as output[0]."""
    return {root + keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def shapes(tree: Tree) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors(tree)]


def size(tree: Tree) -> int:
    return sum(tensor.nbytes for tensor in tensors(tree))


def is_float(tensor: Tensor) -> bool:
    """Formats of 8 bits and fewer have too few values for a tolerance, and count as integers do."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def without_data(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def copy(tensor: Tensor) -> Tensor:
    """With its strides, which `clone` gives up where there are gaps."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def pieces(*alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(PIECE) for tensor in alike), strict=True)


def bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.resolve_neg().view(_INTEGERS[real.itemsize])


def identical(first: Tree, second: Tree) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    ours, theirs = tree_leaves(first), tree_leaves(second)
    return len(ours) == len(theirs) and all(map(_identical, ours, theirs))


def _identical(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and repr(first) == repr(second)
    return first is second or (
        (first.shape, first.dtype) == (second.shape, second.dtype)
        and torch.equal(bits(first), bits(second.to(first.device)))
    )


def can_be_nan(tensor: Tensor) -> bool:
    """Packed 4-bit floats have no NaN."""
    return tensor.is_floating_point() and not str(tensor.dtype).startswith("torch.float4")


def count(test: Callable[[Tensor], Tensor], tree: Tree) -> int:
    """The floating-point elements that pass `test`."""
    return sum(
        int(test(piece if is_float(piece) else piece.float()).sum())
        for tensor in filter(can_be_nan, tensors(tree))
        for (piece,) in pieces(tensor)
    )
