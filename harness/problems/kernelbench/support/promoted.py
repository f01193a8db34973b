"""What a promoted file offers: a Model that runs the kernel on the calls that were verified."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, update_wrapper, wraps
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from .bench import USUAL, Bench, Kernel, device_of
from .weights import Weights, sample, tensors_of

_PLAIN = bool, int, float, str, type(None)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


class Promoted:
    def __init__(self, bench: Bench, candidate: ModuleType, forms: Sequence[Any]) -> None:
        bench.admit(candidate)
        self._bench, self._candidate, self._forms = bench, candidate, forms
        self._usual = cache(self._describe)
        # Kept apart from the models, so that those can be copied and pickled.
        self._bound: WeakKeyDictionary[nn.Module, _Bound] = WeakKeyDictionary()
        self._last: tuple[dict[str, Tensor], list[Any], Kernel | None] = {}, [], None

    def model_class(self) -> type[nn.Module]:
        promoted, base = self, self._bench.kind

        class ModelNew(base):  # type: ignore[valid-type, misc]
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **keywords)
                self._built_from = _arguments_text(base, arguments, keywords)

            @wraps(base.forward)  # tracers and trainers read the signature
            def forward(self, *inputs: Any, **keywords: Any) -> Any:
                kernel = None if keywords else promoted._kernel_of(self, inputs)
                return kernel(inputs) if kernel else super().forward(*inputs, **keywords)

        update_wrapper(ModelNew.__init__, base.__init__)
        return ModelNew

    def custom_kernel(self, data: Sequence[Any]) -> Any:
        inputs, given = self._bench.given_weights(data)
        if self._is_verified(inputs) and not _need_gradients(given.values()):
            tensors = given or self._bench.drawn(device_of(inputs), USUAL)[1].tensors
            if (stamp := list(map(_stamp, tensors.values()))) != self._last[1] or not self._last[2]:
                self._last = tensors, stamp, self._kernel_with(tensors, device_of(inputs))
            if kernel := self._last[2]:
                return kernel(inputs)
        return torch.func.functional_call(
            self._bench.drawn(device_of(inputs), USUAL)[0], given, tuple(inputs)
        )

    def _is_verified(self, inputs: Sequence[Any]) -> bool:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return False
        if forward_ad._current_level >= 0:  # no_grad does not stop tangents, which the kernel would drop
            return False
        return form_of(inputs) in self._forms and not torch.is_autocast_enabled(device_of(inputs).type)

    def _kernel_of(self, model: nn.Module, inputs: Sequence[Any]) -> Kernel | None:
        if not self._is_verified(inputs) or _need_gradients(model.parameters()):
            return None
        bound = self._bound.get(model)
        if bound is None or not bound.is_current(model):
            device = device_of(inputs)
            is_usual = _settings(model) == self._usual(device)[2]
            kernel = self._kernel_with(tensors_of(model), device) if is_usual else None
            bound = self._bound[model] = _Bound(model, kernel)
        return bound.kernel

    def _kernel_with(self, tensors: dict[str, Tensor], device: torch.device) -> Kernel | None:
        weights, layout, _ = self._usual(device)
        # Only parameters tell the device: a plain attribute stays on the host when its model moves.
        devices = {each.device for each in tensors.values() if isinstance(each, nn.Parameter)}
        if _layout(tensors) != layout or devices - {device}:
            return None
        with torch.inference_mode(False):  # or the kernel could not be called outside that mode
            kernel = self._bench.kernel_with(self._candidate, replace(weights, tensors=tensors))
        return torch.no_grad()(kernel)

    def _describe(self, device: torch.device) -> tuple[Weights, dict[str, Any], list[Any]]:
        """The model that was verified, without its tensors."""
        model, weights = self._bench.draw(device)
        arguments = weights.recipe.seeded_arguments(device)
        vars(model)["_built_from"] = _arguments_text(self._bench.kind, arguments, {})
        return replace(weights, tensors={}, replaced={}), _layout(weights.tensors), _settings(model)


def form_of(data: Any) -> Any:
    """All of an input that a kernel may have been built around. None for a tensor unlike any in a test."""
    if isinstance(data, tuple | list):
        return tuple(map(form_of, data))
    if isinstance(data, dict):
        return tuple((key, form_of(item)) for key, item in data.items())
    if not isinstance(data, Tensor):
        return repr(data)
    if type(data) not in (Tensor, nn.Parameter) or data.layout != torch.strided or _need_gradients([data]):
        return None
    if data.storage_offset() * data.itemsize % 16 or (
        data.is_cuda and data.get_device() != torch.cuda.current_device()
    ):
        return None
    return data.device.type, str(data.dtype), tuple(data.shape), data.stride()


def _need_gradients(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


class _Bound:
    """A kernel that was built on one model's weights, from which it may have derived others."""

    def __init__(self, model: nn.Module, kernel: Kernel | None) -> None:
        self.kernel = kernel
        self._layers = list(model.modules())[1:]
        self._unnamed = list(_unnamed_tensors(model))
        self._state = self._state_of(model)

    def is_current(self, model: nn.Module) -> bool:
        return self._state_of(model) == self._state

    def _state_of(self, model: nn.Module) -> list[Any]:
        state: list[Any] = [*map(_stamp, self._unnamed), *map(_hooks, self._layers)]
        for layer in (model, *self._layers):
            state += layer._modules.values()
            state += _plain(layer).values()
            state += map(_stamp, (*layer._parameters.values(), *layer._buffers.values()))
        return state


def _stamp(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return id(tensor), tensor.data_ptr(), tensor.is_inference() or tensor._version


def _layout(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}


def _settings(model: nn.Module) -> list[Any]:
    """What each layer holds beside its tensors, such as its mode and its stride."""
    layers = [
        (path and (_kind(layer), _hooks(layer)), _plain(layer)) for path, layer in model.named_modules()
    ]
    return [*layers, *map(sample, _unnamed_tensors(model))]


def _kind(layer: nn.Module) -> type:
    """A parametrized layer has a class of its own."""
    return type(layer).__bases__[0] if nn.utils.parametrize.is_parametrized(layer) else type(layer)


def _plain(layer: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(layer).items() if name not in _BOOKKEEPING and _is_plain(each)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _hooks(layer: nn.Module) -> int:
    """The kernel would run none that its user adds to a layer."""
    return len(layer._forward_hooks) + len(layer._forward_pre_hooks)


def _unnamed_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Those in a plain list, tuple or dict. A solution is never given them, and has only its own draw."""
    named = set(map(id, tensors_of(model).values()))
    for layer in model.modules():
        own = [each for name, each in vars(layer).items() if name not in _BOOKKEEPING]
        for item in tree_leaves([each for each in own if isinstance(each, list | tuple | dict)]):
            held = tensors_of(item).values() if isinstance(item, nn.Module) else [item]
            yield from (each for each in held if isinstance(each, Tensor) and id(each) not in named)


def _arguments_text(kind: type[nn.Module], arguments: Sequence[Any], keywords: dict[str, Any]) -> str:
    """The same however they are passed. The values of a tensor among them count as weights."""
    bound = inspect.signature(kind.__init__).bind(None, *arguments, **keywords)
    bound.apply_defaults()
    return repr(tree_map_only(Tensor, lambda each: (each.dtype, *each.shape), dict(bound.arguments)))
