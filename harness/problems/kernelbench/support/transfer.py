"""Builds a ModelNew that has Model's weights, whatever it calls them and however it makes them.

It is built twice. The first time shows which of its tensors stands for which weight. The second time, each
gets its values while the constructor runs, so that what the constructor derives from them is right too.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .lineage import Lineage, overwrites
from .weights import Mode, Sample, Weights, call_filling, sample, tensors_of

_NAN_BYTE = 0xFF  # what was left in memory could pass for initial values in one build and not in the other


@dataclass
class _Held:
    """A tensor of ModelNew's, or of a layer that its constructor makes and drops."""

    owner: nn.Module
    name: str
    tensor: Tensor
    shape: torch.Size  # at first
    history: list[Sample] = field(default_factory=list)  # since it was last initialised
    sources: set[int] = field(default_factory=set)  # the numbers of those that it was computed from


@dataclass(frozen=True)
class _Pair:
    weight: Tensor
    as_built: Sample | None  # set if the tensor gets Model's initial values by itself


def build_with(kind: type[nn.Module], weights: Weights) -> nn.Module:
    recipe = weights.recipe
    if not weights.tensors or recipe.device.type == "meta":
        return recipe.build(kind, contextlib.nullcontext)[0].to(recipe.device)
    pairs = _pair(weights, _survey(kind, weights))
    model, watcher = recipe.build(kind, partial(_Watcher, partial(_give, pairs)))
    for number, held in enumerate(watcher.finish(model)):
        if (pair := pairs.get(number)) and _is_copy(held.tensor, pair.weight):
            held.tensor.data = pair.weight.detach()  # saves memory, and follows updates in place
    return model.to(recipe.device)


def _survey(kind: type[nn.Module], weights: Weights) -> list[_Held]:
    model, watcher = weights.recipe.build(kind, partial(_Watcher, _note))
    found: list[_Held] = watcher.finish(model)
    paths = {module: path for path, module in model.named_modules()}
    for held in found:
        held.name = f"{paths.get(held.owner, '?')}.{held.name}".lstrip(".")
    return found


def _note(number: int, held: _Held, is_initialised: bool) -> None:
    values = sample(held.tensor)
    is_unwritten = all(value != value for value in values)  # NaN, which must not count as a draw
    held.history = [*([] if is_initialised else held.history), () if is_unwritten else values]


def _give(pairs: Mapping[int, _Pair], number: int, held: _Held, is_initialised: bool) -> None:
    """One that had Model's values and was then changed, as by a folded scale, is changed in the same way."""
    if (pair := pairs.get(number)) and pair.as_built in (None, sample(held.tensor)):
        target, source = held.tensor.detach().squeeze(), pair.weight.detach().squeeze()
        if target.shape == source.shape:
            target.copy_(source)
        elif pair.as_built is None and source.ndim == 2 and target.shape == source.T.shape:
            target.copy_(source.T)


def _is_copy(tensor: Tensor, weight: Tensor) -> bool:
    forms = [
        (each.device, each.dtype, each.shape, each.stride(), each.is_inference()) for each in (tensor, weight)
    ]
    return forms[0] == forms[1] and torch.equal(tensor, weight)


class _Watcher(Mode):
    """Reports each tensor when a module takes it, and after each write to it."""

    def __init__(self, report: Callable[[int, _Held, bool], None]) -> None:
        super().__init__()
        self._report = report
        self._held: list[_Held] = []
        self._by_id: dict[int, int] = {}
        self._by_memory: dict[int, int] = {}  # for writes through `.data` or a view
        self._lineage = Lineage()
        self._is_reporting = False

    def __enter__(self) -> Any:
        self._hooks = (
            modules.register_module_parameter_registration_hook(self._take),
            modules.register_module_buffer_registration_hook(self._take),
        )
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> Any:
        for hook in self._hooks:
            hook.remove()
        return super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_filling(func, args, kwargs, _NAN_BYTE)
        if self._is_reporting:
            return result
        read = self._lineage.read_by(func, args)
        self._lineage.add(result, read)
        if func._schema.is_mutable and isinstance(result, Tensor):
            number = self._by_id.get(id(result), self._by_memory.get(_address(result)))
            if number is not None:
                self._tell(number, overwrites(func) and number not in read)  # w.copy_(w * s) is a change
        return result

    def finish(self, model: nn.Module) -> list[_Held]:
        """Nothing announces a plain attribute, or an assignment to `.data`."""
        for number in range(len(self._held)):
            self._tell(number, False)
        for name, tensor in tensors_of(model).items():
            self._take(model, name, tensor)
        for number, held in enumerate(self._held):
            held.sources = {each for each in self._lineage.of(held.tensor) if each < number}
        return self._held

    def _take(self, owner: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and id(tensor) not in self._by_id and not nn.parameter.is_lazy(tensor):
            self._by_id[id(tensor)] = self._by_memory[_address(tensor)] = len(self._held)
            self._lineage.add(tensor, {len(self._held)})
            self._held.append(_Held(owner, name, tensor, tensor.shape))
            self._tell(len(self._held) - 1, True)

    def _tell(self, number: int, is_initialised: bool) -> None:
        self._is_reporting = True
        try:
            self._report(number, self._held[number], is_initialised)
        finally:
            self._is_reporting = False


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _pair(weights: Weights, found: list[_Held]) -> dict[int, _Pair]:
    """By the numbers of ModelNew's tensors. A weight may stay alone: it may be unused, or cancel."""
    names, free, pairs = dict.fromkeys(weights.tensors), dict(enumerate(found)), {}
    for matches in (_by_name, _by_longer_name, _by_values, _by_shape):
        for name, number in list(matches(weights, list(names), free)):
            if name in names and number in free:
                del names[name]
                number = _origin(weights, name, number, free)
                held, as_built = free.pop(number), weights.as_built[name]
                by_itself = as_built in held.history and not _follows_others(held, as_built, found)
                pairs[number] = _Pair(weights.tensors[name], as_built if by_itself else None)
    return pairs | dict(_stacked([weights.tensors[name] for name in names], free))


def _stacked(left: list[Tensor], free: Mapping[int, _Held]) -> Iterator[tuple[int, _Pair]]:
    """One parameter may stand for several in a row, such as a query's, a key's and a value's."""
    left = [each for each in left if isinstance(each, nn.Parameter) and each.ndim]
    for number, held in free.items():
        if isinstance(held.tensor, nn.Parameter) and held.shape and not held.sources:
            alike = [each for each in left if each.shape[1:] == held.shape[1:]]
            ends = list(accumulate(map(len, alike)))
            if held.shape[0] in ends[1:]:
                parts = alike[: ends.index(held.shape[0]) + 1]
                left = [each for each in left if not any(each is part for part in parts)]
                yield number, _Pair(torch.cat(parts), None)


def _follows_others(held: _Held, values: Sample, found: list[_Held]) -> bool:
    """As a weight norm's scale does, which then starts otherwise once those have Model's weights."""
    is_computed = bool(held.sources) and not any(values in found[each].history for each in held.sources)
    return is_computed and _is_drawn(values) and held.history[-1] == values


def _origin(weights: Weights, name: str, number: int, free: Mapping[int, _Held]) -> int:
    """A folded layer may take the name of the dropped one that it came from. That one needs the weight."""
    held, values = free[number], weights.as_built[name]
    is_copy = values in held.history and len(held.sources) == 1
    if _is_drawn(values) and not is_copy and list(weights.as_built.values()).count(values) == 1:
        for source in sorted(held.sources & free.keys()):
            dropped = free[source]
            if (
                dropped.name.startswith("?")
                and values in dropped.history
                and _fits(dropped, weights.tensors[name])
            ):
                return source
    return number


_Matches = Iterator[tuple[str, int]]  # the best first


def _by_name(weights: Weights, names: list[str], free: Mapping[int, _Held]) -> _Matches:
    """A bare `bias` may be another layer's than Model's `bias`, if it was drawn as that one was."""
    renamed = set(names) - {held.name for held in free.values()}
    others = set(filter(_is_drawn, (weights.as_built[name] for name in renamed)))
    for number, held in free.items():
        is_other = "." not in held.name and others.intersection(held.history)
        if held.name in weights.tensors and _fits(held, weights.tensors[held.name]) and not is_other:
            yield held.name, number


def _by_longer_name(weights: Weights, names: list[str], free: Mapping[int, _Held]) -> _Matches:
    """fc_weight and net.fc.weight stand for fc.weight."""
    ours = {number: _words(held.name) for number, held in free.items() if not held.name.startswith("?")}
    for name in sorted(names, key=len, reverse=True):
        words = _words(name)
        for number, own in ours.items():
            if len(words) > 1 and own[-len(words) :] == words and _fits(free[number], weights.tensors[name]):
                yield name, number


def _by_values(weights: Weights, names: list[str], free: Mapping[int, _Held]) -> _Matches:
    """The same seed has given it the same draw."""
    twins: dict[Sample, list[str]] = {}
    for name in names:
        if _is_drawn(weights.as_built[name]):
            twins.setdefault(weights.as_built[name], []).append(name)
    for values, same in twins.items():
        weight = weights.tensors[same[0]]
        numbers = [number for number, held in free.items() if values in held.history and _fits(held, weight)]
        # Copies of one layer, as in nn.TransformerEncoder, come after the layer that they were made from.
        yield from zip(same, numbers[-len(same) :] if len(same) > 1 else numbers, strict=False)


def _by_shape(weights: Weights, names: list[str], free: Mapping[int, _Held]) -> _Matches:
    """Those that start alike come first, then those of like names, and then the order of creation."""
    ranked = []
    originals = {held.history[-1]: number for number, held in reversed(list(free.items()))}
    for place, name in enumerate(names):
        weight, values = weights.tensors[name], weights.as_built[name]
        for number, held in free.items():
            own, fits = held.history[-1], _fits(held, weight)
            is_copy = _is_drawn(own) and originals[own] != number
            if is_copy or not (fits or (weight.ndim == 2 and held.shape == weight.shape[::-1])):
                continue
            same_role = _words(name)[-1:] == _words(held.name)[-1:]
            # Other buffers, such as a workspace or a mask, have nothing to do with each other.
            if same_role or (isinstance(weight, nn.Parameter) and isinstance(held.tensor, nn.Parameter)):
                alike = values in held.history or (_is_drawn(values) and _is_drawn(own))
                shared = len(set(_words(name)) & set(_words(held.name)))
                ranked.append((not fits, not alike, -shared, place, number, name))
    return ((name, number) for *_, number, name in sorted(ranked))


def _fits(held: _Held, weight: Tensor) -> bool:
    ours, theirs = ([size for size in shape if size != 1] for shape in (held.shape, weight.shape))
    return ours == theirs and held.tensor.is_floating_point() == weight.is_floating_point()


def _is_drawn(values: Sample) -> bool:
    return len(set(values)) > 2 or not set(values) <= {0, 1}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
