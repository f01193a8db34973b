"""Sends a call to the kernel only if it is like those that were verified."""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .custom_op import CustomOp, fits_an_operator, is_aligned, laid_out
from .forms import (
    NEW,
    Form,
    filled,
    in_order_of,
    may_overlap,
    outline,
    shares_memory,
    tensor_outlines,
    with_classes,
    with_strides,
)

UNVERIFIED = object()  # the answer to a call that is left to the original


class Guard:
    def __init__(
        self, name: str, kernel: Callable[[Any], Any], forms: Sequence[str], names: Mapping[str, Any]
    ) -> None:
        """`names` are those of the original's file."""
        self._kernel = kernel
        # Of two forms that fit a call, the one with fewer gradients does less work.
        self._forms = sorted(map(Form.from_json, forms), key=lambda form: sum(form.needs_gradient))
        self._fits_the_operator = [fits_an_operator(form) for form in self._forms]
        self._output_strides = [[like[4] for like in tensor_outlines(form.output)] for form in self._forms]
        self._classes = [
            {path: _named_tuple(kind, fields, names) for path, kind, fields in form.named}
            for form in self._forms
        ]
        self._operator = CustomOp(name, kernel, self._forms)
        self._traced = self._operator.forward
        self._calls = 0

    def call(self, data: Any) -> Any:
        """The kernel's output, or UNVERIFIED."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return UNVERIFIED  # a trace would miss a raw launch, and keep its output as a constant
        tensors: list[Tensor] = []
        number = self._match(data, tensors)
        if number is None:
            return UNVERIFIED
        if torch.compiler.is_compiling():
            if not self._fits_the_operator[number]:
                return UNVERIFIED
            output = filled(self._forms[number].output, iter(self._traced(tensors, number)))
        elif _lie_as_verified(tensors, self._forms[number]):
            output = self._call_directly(tensors, number)  # the operator's dispatch would only cost time
        else:
            return UNVERIFIED
        return with_classes(output, self._classes[number]) if self._classes[number] else output

    def operator(self, data: Any) -> tuple[Any, tuple[list[Tensor], int]]:
        """The operator and its arguments for this call, as torch.library.opcheck takes them."""
        tensors: list[Tensor] = []
        number = self._match(data, tensors)
        if number is None or not self._fits_the_operator[number]:
            raise ValueError("This call goes to the original. The file's header lists the kernel's calls.")
        return self._traced, (tensors, number)

    def kernel_calls(self) -> int:
        """How often the kernel has run in this process."""
        return self._calls + self._operator.calls

    def _match(self, data: Any, tensors: list[Tensor]) -> int | None:
        found = outline(data, tensors)
        on_gpu = [each for each in tensors if each.is_cuda]
        if any(each.device.index != torch.cuda.current_device() for each in on_gpu):
            return None
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return None
        device, autocast = "cuda" if on_gpu else "cpu", None
        if torch.is_autocast_enabled(device):
            autocast = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        needed = [each.requires_grad and torch.is_grad_enabled() for each in tensors]
        for number, form in enumerate(self._forms):
            if (
                form.data == found
                and form.autocast == autocast
                and all(given or not need for need, given in zip(needed, form.needs_gradient, strict=True))
            ):
                return number
        return None

    def _call_directly(self, tensors: list[Tensor], number: int) -> Any:
        form, wanted = self._forms[number], torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        with_gradients, arguments = any(form.needs_gradient), tensors
        if with_gradients:
            if torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, tensors)):
                return UNVERIFIED
            # A call that needs fewer gradients is made into the one that was verified.
            tensors = [
                each if each.requires_grad == needed else each.detach().requires_grad_(needed)
                for each, needed in zip(tensors, form.needs_gradient, strict=True)
            ]
        self._calls += 1
        with torch.set_grad_enabled(with_gradients or torch.is_grad_enabled()):
            output = self._kernel(filled(form.data, iter(tensors)))
        # A raw write leaves autograd unaware. A kernel with a backward may have saved what it wrote, though.
        if form.writes and not with_gradients:
            torch.autograd.graph.increment_version([arguments[place] for place in form.writes])

        outputs: list[Tensor] = []
        found = outline(in_order_of(form.output, output), outputs)
        for place, stride in enumerate(self._output_strides[number]):
            # A later write to the result must reach an argument only if it does with the original.
            if form.sources[place] in form.writes and not form.has_gradient[place]:
                outputs[place] = arguments[form.sources[place]]
                continue
            if form.sources[place] == NEW and shares_memory(outputs[place], tensors):
                outputs[place] = outputs[place].clone()
            if wanted and form.has_gradient[place]:
                outputs[place].register_hook(functools.partial(_verified_gradient, stride))
            elif outputs[place].requires_grad:
                outputs[place] = outputs[place].detach()
            if not form.writes:  # the caller may go on to `view` it, as the original's strides allow
                outputs[place] = with_strides(outputs[place], stride)
        return filled(found, iter(outputs))


def _lie_as_verified(tensors: Sequence[Tensor], form: Form) -> bool:
    """Aligned, with the values that their memory holds, and apart from any that is written to."""
    return all(is_aligned(each) and not (each.is_neg() or each.is_conj()) for each in tensors) and not any(
        may_overlap(tensors[written], each)
        for written in form.writes
        for place, each in enumerate(tensors)
        if place != written
    )


def _named_tuple(name: str, fields: tuple[str, ...], names: Mapping[str, Any]) -> Any:
    for kind in (names.get(name), getattr(torch.return_types, name, None)):
        if getattr(kind, "__match_args__", None) == fields:
            return kind
    return collections.namedtuple(name, fields, rename=True)


def _verified_gradient(stride: Sequence[int], gradient: Tensor | None) -> Tensor | None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "This kernel's second derivative was not verified. For create_graph, use the original."
        )
    return None if gradient is None else laid_out(gradient, stride)


def guarded(guard: Guard, reference: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def custom_kernel(data: Any) -> Any:
        output = guard.call(data)
        return reference(data) if output is UNVERIFIED else output

    return custom_kernel


class ArgumentOrder:
    """Puts a call's arguments in the order of the kernel's data: those by position, then those by keyword."""

    def __init__(self, function: Callable[..., Any], count: int | None, keywords: Sequence[str]) -> None:
        """`count` is how many came by position in the verified calls, where keywords follow them."""
        listed = inspect.signature(function).parameters.values()
        names = [
            each.name for each in listed if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        ]
        self._names = names if count is None else [*(names + [""] * count)[:count], *keywords]
        self._count = count

    def in_order(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...] | None:
        rest = self._names[len(arguments) : len(arguments) + len(keywords)]
        if len(rest) != len(keywords) or any(name not in keywords for name in rest):
            return None
        if self._count is not None and len(arguments) > self._count:
            return None
        return (*arguments, *[keywords[name] for name in rest])


def in_place_of(
    guard: Guard, original: Callable[..., Any], count: int | None = None, keywords: Sequence[str] = ()
) -> Callable[..., Any]:
    """A function with the original's name and signature."""
    parameters = ArgumentOrder(original, count, keywords)

    @functools.wraps(original)
    def function(*arguments: Any, **named: Any) -> Any:
        data = parameters.in_order(arguments, named)
        output = UNVERIFIED if data is None else guard.call(data)
        return original(*arguments, **named) if output is UNVERIFIED else output

    return function
