"""The kernel as a PyTorch operator, which torch.compile keeps whole."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .digest import folder_digest
from .forms import (
    Form,
    Outline,
    autocasting,
    filled,
    in_order_of,
    leaves,
    outline,
    tensor_outlines,
    with_strides,
)

ALIGNMENT = 16
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


class CustomOp:
    """`forward(tensors, number)` returns the output's tensors and then the saved ones, for the numbered form.

    A kernel from `with_backward` says what it saves. Any other is run again in the backward.
    """

    def __init__(self, package: str, kernel: Any, forms: Sequence[Form]) -> None:
        name = _operator_name(Path(sys.modules[package].__path__[0]))
        self._kernel, self._forms = kernel, forms
        self._saved: dict[int, list[Outline]] = {}
        self.calls = 0
        self.forward = torch.library.custom_op(
            f"kernel_harness::{name}",
            self._forward,
            mutates_args=(),
            schema="(Tensor[] tensors, int number) -> Tensor[]",
        )
        self.backward = torch.library.custom_op(
            f"kernel_harness::{name}_backward",
            self._backward,
            mutates_args=(),
            schema="(Tensor[] tensors, Tensor[] saved, Tensor[] gradients, int number) -> Tensor[]",
        )
        self.forward.register_fake(self._forward_shapes)
        self.backward.register_fake(self._backward_shapes)
        self.forward.register_autograd(self._differentiate, setup_context=self._keep)

    def _forward(self, tensors: Sequence[Tensor], number: int) -> list[Tensor]:
        self.calls += 1
        form = self._forms[number]
        outputs, saved = self._run(_as_verified(tensors, form), form)
        outputs = _laid_out([each.detach() for each in outputs], tensor_outlines(form.output))
        return _unshared([*outputs, *(each.detach() for each in saved)], tensors)

    def _backward(
        self, tensors: Sequence[Tensor], saved: Sequence[Tensor], gradients: Sequence[Tensor], number: int
    ) -> list[Tensor]:
        form = self._forms[number]
        inputs, upstream = _as_verified(tensors, form), _laid_out(gradients, tensor_outlines(form.output))
        wanted = [each for each in inputs if each.requires_grad]
        if self._saves(data := filled(form.data, iter(inputs))):
            with torch.no_grad():
                kept = _laid_out(saved, self._saved_outlines(number, tensors[0].device))
                found = self._kernel.gradients(data, kept, filled(form.output, iter(upstream)))
            needed = [getattr(leaf, "requires_grad", False) for leaf in tree_leaves(data)]
            found = _chosen(found, needed)
        else:
            with _recording():
                outputs = _chosen(self._run(inputs, form)[0], form.has_gradient)
                upstream = _chosen(upstream, form.has_gradient)
                found = torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)
        results = [
            each.new_zeros(each.shape) if gradient is None else gradient.detach().to(each.dtype).contiguous()
            for each, gradient in zip(wanted, found, strict=True)
        ]
        return _unshared(results, [*tensors, *saved, *gradients])

    def _run(self, inputs: Sequence[Tensor], form: Form) -> tuple[list[Tensor], Sequence[Tensor]]:
        data = filled(form.data, iter(inputs))
        with autocasting(inputs[0].device, form.autocast):
            if self._saves(data):
                with torch.no_grad():
                    output, saved = self._kernel.forward(data)
            else:
                with _recording():
                    output, saved = self._kernel(data), ()
        return [
            leaf for leaf in tree_leaves(in_order_of(form.output, output)) if isinstance(leaf, Tensor)
        ], saved

    def _saved_outlines(self, number: int, device: torch.device) -> list[Outline]:
        """Only a real call shows what a kernel saves. Zeros are legal as indices and as masks."""
        form = self._forms[number]
        if number not in self._saved:
            with _disable_current_modes():
                zeros = _as_verified(
                    [_empty(each, device).fill_(0) for each in tensor_outlines(form.data)], form
                )
                saved = self._run(zeros, form)[1] if self._saves(filled(form.data, iter(zeros))) else ()
                self._saved[number] = [outline(each, []) for each in saved]
        return self._saved[number]

    def _saves(self, data: Any) -> bool:
        return type(self._kernel).__name__ == "with_backward" and bool(self._kernel.handles(data))

    def _forward_shapes(self, tensors: Sequence[Tensor], number: int) -> list[Tensor]:
        device = tensors[0].device
        outlines = tensor_outlines(self._forms[number].output) + self._saved_outlines(number, device)
        return [_empty(each, device) for each in outlines]

    def _backward_shapes(
        self, tensors: Sequence[Tensor], saved: Any, gradients: Any, number: int
    ) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in _chosen(tensors, self._forms[number].needs_gradient)]

    def _keep(self, ctx: Any, inputs: tuple[list[Tensor], int], output: list[Tensor]) -> None:
        tensors, ctx.number = inputs
        has_gradient = self._forms[ctx.number].has_gradient
        saved = output[len(has_gradient) :]
        ctx.mark_non_differentiable(*saved, *_chosen(output, [not each for each in has_gradient]))
        ctx.set_materialize_grads(False)  # or each saved tensor would get zeros of its size
        ctx.save_for_backward(*tensors, *saved)

    def _differentiate(self, ctx: Any, gradients: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
        form, kept = self._forms[ctx.number], list(ctx.saved_tensors)
        count = len(form.needs_gradient)
        upstream = [
            _empty(like, kept[0].device).zero_() if gradient is None else gradient
            for like, gradient in zip(tensor_outlines(form.output), gradients, strict=False)
        ]
        found = iter(self.backward(kept[:count], kept[count:], upstream, ctx.number))
        return [next(found) if needed else None for needed in form.needs_gradient], None


def fits_an_operator(form: Form) -> bool:
    """An operator of this kind leaves its input alone, and returns only tensors."""
    kinds = {leaf[0] for leaf in leaves(form.output)}
    return not form.writes and bool(form.needs_gradient) and kinds - {"NoneType"} == {"tensor"}


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.storage_offset() * tensor.itemsize % ALIGNMENT


def laid_out(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return with_strides(tensor if is_aligned(tensor) else tensor.clone(), stride)


def _operator_name(folder: Path) -> str:
    name = f"kernel_{folder_digest(folder)}"
    while hasattr(torch.ops.kernel_harness, name):  # one file may be imported twice
        name += "_again"
    return name


def _laid_out(tensors: Sequence[Tensor], outlines: Sequence[Outline]) -> list[Tensor]:
    return [laid_out(tensor, like[4]) for tensor, like in zip(tensors, outlines, strict=True)]


def _as_verified(tensors: Sequence[Tensor], form: Form) -> list[Tensor]:
    """The compiler may lay a tensor out otherwise than the program that it traced."""
    inputs = _laid_out([each.detach() for each in tensors], tensor_outlines(form.data))
    return [each.requires_grad_(needed) for each, needed in zip(inputs, form.needs_gradient, strict=True)]


def _unshared(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results may share no memory, with its inputs or with each other."""
    taken = {each.untyped_storage().data_ptr() for each in inputs}
    own = []
    for each in results:
        address = each.untyped_storage().data_ptr()
        own.append(
            with_strides(each.clone(), each.stride()) if address in taken or each.storage_offset() else each
        )
        taken.add(address)
    return own


def _empty(like: Outline, device: torch.device) -> Tensor:
    _, kind, dtype, shape, stride = like
    place = device if kind == device.type else kind
    return torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device=place)


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> Any:
    return [item for item, flag in zip(items, flags, strict=False) if flag]


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """An operator's body runs below autograd, and the kernel was verified with autograd on."""
    internal: Any = torch._C
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for name in _AUTOGRAD_KEYS:
            stack.enter_context(
                internal._SetExcludeDispatchKeyGuard(getattr(internal.DispatchKey, name), False)
            )
        yield
