"""Runs a KernelBench file's Model, or a candidate in its place, on the problem's weights."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .transfer import build_with
from .weights import ModelSpec, Weights, draw_model, move_as_training_would

# The judge sends only the inputs. After them, it may name another set of weights than the usual one.
USUAL, OTHER = "usual weights", "other weights"
SEEDS = {USUAL: 42, OTHER: 4242}

Kernel = Callable[[Sequence[Any]], Any]


class Bench:
    def __init__(self, names: Mapping[str, Any]) -> None:
        """`names` are the file's globals."""
        self._names = dict(names)
        self.kind: type[nn.Module] = names["Model"]
        self.init_inputs: Callable[[], Sequence[Any]] = names["get_init_inputs"]
        self.drawn = lru_cache(maxsize=len(SEEDS))(self.draw)

    def draw(self, device: torch.device, which: str = USUAL) -> tuple[nn.Module, Weights]:
        model, weights = draw_model(self.kind, ModelSpec(self.init_inputs, device, SEEDS[which]))
        if which == OTHER:
            move_as_training_would(weights)
        return model, weights

    def generate_input(self) -> Any:
        inputs = self._names["get_inputs"]()
        return tuple(inputs) if isinstance(inputs, list) else inputs

    def ref_kernel(self, data: Sequence[Any]) -> Any:
        """Takes what custom_kernel does, or what the judge sends. No call leaves a trace in the model."""
        inputs, which = split(data)
        model, weights = self.drawn(device_of(inputs), which)
        inputs, given = self.given_weights(inputs)
        # A run in float64 widens each tensor here, before any layer compares its dtype with the input's.
        tensors = {
            name: tensor.detach() if isinstance(weights.tensors[name], nn.Parameter) else tensor.clone()
            for name, tensor in (given or weights.tensors).items()
        }
        with torch.no_grad():
            return torch.func.functional_call(model, tensors, tuple(inputs))

    def given_weights(self, data: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Tensor]]:
        """Parts what custom_kernel takes. Weights that its dict leaves out are the usual ones."""
        if isinstance(data[-1], dict):
            usual = self.drawn(device_of(data), USUAL)[1].tensors
            if usual.keys() & data[-1].keys():
                return data[:-1], {name: data[-1].get(name, tensor) for name, tensor in usual.items()}
        return data, {}

    def kernel_of(self, candidate: ModuleType) -> Kernel:
        """For the worker. The first call shows the device, and builds the model."""
        self.admit(candidate)

        @lru_cache(maxsize=1)
        def prepared(device: torch.device, which: str) -> Kernel:
            return self.kernel_with(candidate, self.draw(device, which)[1])

        def kernel(data: Sequence[Any]) -> Any:
            inputs, which = split(data)
            with torch.no_grad():
                return prepared(device_of(inputs), which)(inputs)

        return kernel

    def admit(self, candidate: ModuleType) -> None:
        kind = getattr(candidate, "ModelNew", None)
        if kind is None and not callable(getattr(candidate, "custom_kernel", None)):
            raise TypeError("kernel.py defines neither ModelNew nor custom_kernel(data).")
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TypeError("ModelNew must be a subclass of torch.nn.Module.")
        for name, value in self._names.items():  # KernelBench runs a solution among the problem's globals
            if not (name.startswith("__") or name in ("ModelNew", "custom_kernel") or name in vars(builtins)):
                vars(candidate).setdefault(name, value)

    def kernel_with(self, candidate: ModuleType, weights: Weights) -> Kernel:
        """A function of the inputs alone."""
        if kind := getattr(candidate, "ModelNew", None):
            model = build_with(kind, weights)
            if weights.in_eval_mode:
                model.eval()
            return partial(_call, model)
        last = [{name: each.detach() for name, each in weights.tensors.items()}] if weights.tensors else []
        return lambda inputs: candidate.custom_kernel((*inputs, *last))


def split(data: Sequence[Any]) -> tuple[Sequence[Any], str]:
    return (data[:-1], OTHER) if isinstance(data[-1], str) and data[-1] == OTHER else (data, USUAL)


def device_of(inputs: Sequence[Any]) -> torch.device:
    """Asks the storage, since in a build without the GPU a tensor only claims to be there."""
    leaves = inputs if isinstance(inputs[0], Tensor) else tree_leaves(inputs)
    device: torch.device = next(each for each in leaves if isinstance(each, Tensor)).untyped_storage().device
    return device


def _call(model: nn.Module, inputs: Sequence[Any]) -> Any:
    return model(*inputs)
