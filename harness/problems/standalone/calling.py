"""Calls a kernel as a training step does. A kernel imports this file as `problem_entry`."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


class with_backward:
    """A differentiable custom_kernel, made of two functions that know nothing of autograd.

    `forward(data)` returns `(output, saved)`, where `saved` is a tuple of new tensors.
    `backward(data, saved, gradient)` gets the gradient in the structure of the output. It returns one item
    for each item of `data`: the gradient of a tensor that has `requires_grad`, and None for all else.
    Data that fails `only_if`, a test of shapes, strides, dtypes and plain values, goes to `otherwise`.
    """

    def __init__(
        self,
        forward: Callable[[Any], Any],
        backward: Callable[[Any, Any, Any], Any],
        only_if: Callable[[Any], bool] | None = None,
        otherwise: Callable[[Any], Any] | None = None,
    ) -> None:
        if (only_if is None) != (otherwise is None):
            raise TypeError("with_backward takes only_if and otherwise together.")
        self.forward, self.backward, self._only_if, self._otherwise = forward, backward, only_if, otherwise

    def handles(self, data: Any) -> bool:
        return self._only_if is None or bool(self._only_if(data))

    def __call__(self, data: Any) -> Any:
        if self._otherwise and not self.handles(data):
            return self._otherwise(data)
        items, structure = tree_flatten(data)
        call = _Call(self, structure)
        outputs = _Differentiable.apply(call, *items)
        return tree_unflatten(outputs, call.output_structure)

    def gradients(self, data: Any, saved: Sequence[Tensor], gradient: Any) -> list[Any]:
        """One for each leaf of `data`."""
        found = self.backward(data, tuple(saved), gradient)
        if not isinstance(found, tuple | list) or len(found) != len(data):
            raise TypeError(f"backward must return a tuple of {len(data)}, one for each item of data.")
        return [
            leaf
            for item, given in zip(data, found, strict=True)
            for leaf in ([None] * len(tree_leaves(item)) if given is None else tree_leaves(given))
        ]


class _Call:
    def __init__(self, kernel: with_backward, structure: Any) -> None:
        self.kernel, self.structure = kernel, structure
        self.output_structure: Any = None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *items: Any) -> tuple[Any, ...]:
        buffers = [
            (place, item._version)
            for place, item in enumerate(items)
            if isinstance(item, Tensor) and not item.requires_grad and not item.is_inference()
        ]
        output, saved = call.kernel.forward(tree_unflatten(items, call.structure))
        outputs, call.output_structure = tree_flatten(output)
        ctx.call = call
        ctx.plain = [None if isinstance(item, Tensor) else item for item in items]
        kept = [item if isinstance(item, Tensor) else None for item in items]
        for place, version in buffers:
            if items[place]._version != version:  # a second call would update it again before the backward
                kept[place] = items[place].clone()
        ctx.save_for_backward(*kept, *saved)
        # Autograd forbids the caller to change a view in place, as ReLU(inplace=True) would.
        return tuple(
            each.detach() if isinstance(each, Tensor) and each._is_view() else each for each in outputs
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        call, kept = ctx.call, _saved_tensors(ctx)
        items = [plain if tensor is None else tensor for plain, tensor in zip(ctx.plain, kept, strict=False)]
        data, gradient = (
            tree_unflatten(items, call.structure),
            tree_unflatten(gradients, call.output_structure),
        )
        return None, *call.kernel.gradients(data, kept[len(items) :], gradient)


def _saved_tensors(ctx: Any) -> Any:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(
            "The kernel's backward needs its arguments and what it saved, and one of them was changed in "
            "place after the call. Write `x = x + layer(x)` in place of `x += layer(x)`, or inplace=False."
        ) from error


def run(function: Callable[[Any], Any], step: dict[str, Any]) -> dict[str, Any]:
    """One forward and one backward.

    `step` has the `data`, the `autocast` dtype, the places of the leaves whose gradients are `wanted` by
    name, and the `gradient` for each leaf of the output, or None. With `again`, another call comes before
    the backward, as another layer's does, and the backward runs twice, as it does for a second loss.
    """
    items, structure = tree_flatten(step["data"])
    places = list(step["wanted"].values())

    def forward(items: list[Any]) -> tuple[Any, list[Tensor]]:
        for place in places:
            items[place] = items[place].detach().requires_grad_()
        device = next(item.device.type for item in items if isinstance(item, Tensor))
        dtype = step["autocast"] and getattr(torch, step["autocast"])
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            return function(tree_unflatten(items, structure)), [items[place] for place in places]

    output, wanted = forward(items)
    gradients: Sequence[Tensor] = ()
    if places:
        pairs = [
            pair for pair in zip(tree_leaves(output), step["gradient"], strict=False) if pair[1] is not None
        ]
        if not all(isinstance(each, Tensor) and each.requires_grad for each, _ in pairs):
            raise TypeError(
                "The output has no backward. Use `with_backward` from problem_entry, or a "
                "torch.autograd.Function."
            )
        outputs, upstream = zip(*pairs, strict=True)
        if step["again"]:
            torch.autograd.grad(outputs, wanted, upstream, retain_graph=True, allow_unused=True)
            forward([_other(item) for item in items])
        gradients = torch.autograd.grad(outputs, wanted, upstream, materialize_grads=True)
    return {
        "result": tree_map_only(Tensor, Tensor.detach, output),
        **{name: gradient.detach() for name, gradient in zip(step["wanted"], gradients, strict=True)},
    }


def kernel_of(module: ModuleType) -> Callable[[Any], Any]:
    return functools.partial(run, module.custom_kernel)


def _other(item: Any) -> Any:
    """Other values that are as legal, in the same layout."""
    if not isinstance(item, Tensor) or not item.numel():
        return item
    span = 1 + sum((size - 1) * step for size, step in zip(item.shape, item.stride(), strict=True))
    memory = item.detach().as_strided((span,), (1,))
    is_wide_float = item.is_floating_point() and item.itemsize > 1
    return (memory * 0.5 if is_wide_float else memory.clone()).as_strided(item.shape, item.stride())
