"""Builds a model from a seed, and gives it weights that a kernel cannot ignore."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

SAMPLES = 32

Sample = tuple[Any, ...]


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds


@dataclass(frozen=True)
class ModelSpec:
    """Builds the same model in every process."""

    arguments: Callable[[], Sequence[Any]]  # get_init_inputs
    device: torch.device
    seed: int

    def build(self, kind: type[nn.Module], watch: Callable[[], Any]) -> tuple[nn.Module, Any]:
        """Also returns the context that `watch` made for the constructor to run in."""
        try:
            return self._build(kind, watch(), self.device)  # gigabytes take long to draw on the host
        except Exception:
            if self.device.type == "cpu":
                raise
        return self._build(kind, watch(), torch.device("cpu"))  # as KernelBench does

    def _build(self, kind: type[nn.Module], watcher: Any, device: torch.device) -> tuple[nn.Module, Any]:
        with torch.no_grad(), device:
            arguments = self.seeded_arguments(device)
            with _seeded(self.seed, device), watcher:
                return kind(*arguments), watcher

    def seeded_arguments(self, device: torch.device) -> Sequence[Any]:
        with _seeded(self.seed, device):
            arguments = self.arguments()
        if (isinstance(arguments, dict) and arguments) or not isinstance(arguments, Iterable):
            raise TypeError(
                f"get_init_inputs returned {arguments!r:.60}. It must return a list of Model's arguments, "
                "which may be empty."
            )
        return arguments


@dataclass(frozen=True)
class Weights:
    recipe: ModelSpec
    tensors: dict[str, Tensor]  # by their names in Model
    as_built: dict[str, Sample]  # what Model's constructor left in each
    replaced: dict[str, Tensor]  # the initial values of those that were drawn anew
    in_eval_mode: bool  # all of Model's layers


def draw_model(kind: type[nn.Module], recipe: ModelSpec) -> tuple[nn.Module, Weights]:
    model = recipe.build(kind, _ZeroedBuffers)[0].to(recipe.device)
    tensors, replaced = tensors_of(model), {}
    as_built = {name: sample(tensor) for name, tensor in tensors.items()}
    generator = torch.Generator().manual_seed(recipe.seed + 1)
    stored = model.state_dict().keys()
    for name, tensor in tensors.items():
        if name in stored and _hides_errors(tensor, as_built[name]):
            replaced[name] = initial = tensor.detach().clone()
            noise = (torch.rand(tensor.shape, generator=generator, device="cpu") - 0.5).to(initial)
            terms = tensor[0].numel() if tensor.ndim and len(tensor) > 1 else 1  # that a matrix's row adds up
            of_zeros = noise / terms**0.5
            tensor.detach().copy_(torch.where(initial == 0, of_zeros, initial * (1 + noise)))
    return model, Weights(
        recipe, tensors, as_built, replaced, not any(each.training for each in model.modules())
    )


def move_as_training_would(weights: Weights) -> None:
    """Ends what holds only at the start, such as equal layers, or a weight norm's scale that cancels."""
    with _seeded(weights.recipe.seed + 2, weights.recipe.device):
        for tensor in weights.tensors.values():
            if tensor.requires_grad and tensor.is_leaf and tensor.layout == torch.strided:
                tensor.detach().mul_(torch.empty_like(tensor).uniform_(0.75, 1.25))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters, buffers and plain attributes. A tied one has its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in model.named_modules():
        # weight_norm's hook computes its attribute anew in every call.
        computed = {getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()}
        plain = {name: value for name, value in vars(module).items() if name not in computed}
        for name, value in (module._parameters | module._buffers | plain).items():
            if isinstance(value, Tensor):
                found.setdefault(id(value), (f"{path}.{name}".lstrip("."), value))
    return dict(found.values())


def sample(tensor: Tensor) -> Sample:
    """Enough of its values to tell one draw from another."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return ()
    if tensor.untyped_storage().device.type == "meta":  # in a build without the GPU, `is_meta` is False
        return ()
    return tuple(tensor.detach().flatten()[:: max(1, tensor.numel() // SAMPLES)].tolist())


def _hides_errors(tensor: Tensor, values: Sample) -> bool:
    """A trainable constant or identity matrix, or anything else that is all zeros or all ones."""
    if not tensor.is_floating_point() or not 0 < len(set(values)) <= 2:
        return False
    least, most = tensor.detach().aminmax()
    if least == most:
        return bool(least.isfinite()) if tensor.requires_grad else float(least) in (0, 1)
    return tensor.requires_grad and bool(((tensor == 0) | (tensor == 1)).all())


class _ZeroedBuffers(Mode):
    """A weight that is never initialised would differ between processes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_filling(func, args, kwargs, 0)


def call_filling(func: Any, args: Any, kwargs: Any, byte: int) -> Any:
    """Runs an operation, and fills the memory that it would leave unwritten."""
    result = func(*args, **(kwargs or {}))
    if "empty" in func.overloadpacket.__name__ and result.layout == torch.strided:
        result.untyped_storage().fill_(byte)
    return result


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    numpy = sys.modules.get("numpy")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
            torch.cuda.manual_seed(seed)
        yield
