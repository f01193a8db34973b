"""All of a call that a kernel may have been built around: structure, values, dtypes, shapes and strides."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outline = tuple[Any, ...]  # a tree without its tensors' data; the first item names the kind of node
Path = tuple[Any, ...]  # the keys that lead to a node
Named = tuple[Path, str, tuple[str, ...]]  # with the name of its class, and its fields

NEW, VIEW = -1, -2  # an output in memory of its own, and one in an argument's


class Form(NamedTuple):
    """One kind of call that was verified."""

    data: Outline
    output: Outline
    autocast: str | None
    needs_gradient: tuple[bool, ...]  # for each tensor of the data
    has_gradient: tuple[bool, ...]  # for each tensor of the output
    writes: tuple[int, ...]  # the places among the data's tensors of those that it changes
    sources: tuple[int, ...]  # of each tensor of the output: the place of the argument it is, NEW or VIEW
    named: tuple[Named, ...]  # the output's named tuples

    @staticmethod
    def from_json(text: str) -> "Form":
        return Form(*_as_tuples(json.loads(text)))


def outline(tree: Any, tensors: list[Tensor]) -> Outline:
    """Also appends the tree's tensors to `tensors`."""
    if isinstance(tree, Tensor):
        if type(tree) not in (Tensor, torch.nn.Parameter) or tree.layout != torch.strided or tree.is_nested:
            return ("other",)
        tensors.append(tree)
        dtype = str(tree.dtype).removeprefix("torch.")
        return "tensor", tree.device.type, dtype, tuple(tree.shape), tree.stride()
    if isinstance(tree, tuple | list):
        return "list" if isinstance(tree, list) else "tuple", tuple([outline(each, tensors) for each in tree])
    if isinstance(tree, dict):
        return "dict", tuple([outline(each, tensors) for each in tree.values()]), tuple(tree)
    for kind in (bool, int, float, str, type(None)):
        if isinstance(tree, kind):
            return kind.__name__, tree
    return ("other",)


def filled(node: Outline, tensors: Iterator[Any]) -> Any:
    """The tree that has this outline and these tensors."""
    if node[0] == "tensor":
        return next(tensors)
    if node[0] not in ("tuple", "list", "dict"):
        return node[1]
    items = [filled(each, tensors) for each in node[1]]
    if node[0] == "dict":
        return dict(zip(node[2], items, strict=True))
    return items if node[0] == "list" else tuple(items)


def in_order_of(node: Outline, tree: Any) -> Any:
    """The tree with the outline's containers, and with its dicts in the outline's order."""
    if node[0] == "dict":
        return {key: in_order_of(each, tree[key]) for each, key in zip(node[1], node[2], strict=True)}
    if node[0] in ("tuple", "list"):
        items = [in_order_of(each, item) for each, item in zip(node[1], tree, strict=True)]
        return items if node[0] == "list" else tuple(items)
    return tree


def named_tuples(tree: Any, path: Path = ()) -> list[Named]:
    """Such as the values and indices of topk."""
    if not isinstance(tree, tuple | list | dict):
        return []
    fields = getattr(tree, "__match_args__", ())
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    inner = [found for key, each in items for found in named_tuples(each, (*path, key))]
    return [*inner, (path, type(tree).__name__, fields)] if fields else inner


def with_classes(tree: Any, classes: Mapping[Path, Any], path: Path = ()) -> Any:
    """The tree with its named tuples again."""
    if isinstance(tree, dict):
        return {key: with_classes(each, classes, (*path, key)) for key, each in tree.items()}
    if not isinstance(tree, tuple | list):
        return tree
    items = [with_classes(each, classes, (*path, key)) for key, each in enumerate(tree)]
    kind = classes.get(path, type(tree))
    return kind(*items) if hasattr(kind, "_make") else kind(items)


def source(output: Tensor, arguments: Sequence[Tensor]) -> int:
    same = (
        place for place, each in enumerate(arguments) if each.dtype == output.dtype and output.is_set_to(each)
    )
    return next(same, VIEW) if shares_memory(output, arguments) else NEW


def shares_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return bool(address) and any(each.untyped_storage().data_ptr() == address for each in others)


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """False for parts of one buffer that follow each other or alternate, as keys and values may."""

    def reach(tensor: Tensor, period: int) -> int:
        steps = (step * tensor.itemsize for step in tensor.stride())
        spans = [(size - 1) * step for size, step in zip(tensor.shape, steps, strict=True) if step % period]
        return tensor.itemsize + sum(spans)

    if not shares_memory(first, [second]):
        return False
    distance = second.data_ptr() - first.data_ptr()
    return not any(
        reach(first, period) <= distance % period <= period - reach(second, period)
        for period in (1 << 64, *(step * first.itemsize for step in first.stride() if step))
    )


def leaves(node: Outline) -> list[Outline]:
    if node[0] in ("tuple", "list", "dict"):
        return [leaf for each in node[1] for leaf in leaves(each)]
    return [node]


def tensor_outlines(node: Outline) -> list[Outline]:
    return [leaf for leaf in leaves(node) if leaf[0] == "tensor"]


def with_strides(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    """The same values, copied only if they lie otherwise. A stride of 0 repeats the first slice."""
    steps = zip(tensor.shape, tensor.stride(), stride, strict=True)
    if tensor.stride() == stride or all(size < 2 or given == due for size, given, due in steps):
        return tensor
    distinct = tensor[tuple(slice(None if step else 1) for step in stride)]
    copy = distinct.new_empty_strided(distinct.shape, stride).copy_(distinct)
    return copy.as_strided(tensor.shape, stride)


def autocasting(device: torch.device, dtype: str | None) -> torch.autocast:
    return torch.autocast(device.type, getattr(torch, dtype) if dtype else None, enabled=bool(dtype))


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item
