"""Records the calls of a target, and makes sure that a copy of its code does all that it does."""

import contextlib
import io
import os
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.capture.inside.calls import Call
from harness.capture.inside.flattening import FlatCall, FlatSource, is_data
from harness.capture.inside.resembling import resembling
from harness.capture.inside.slicing import Unrecordable, literal
from harness.capture.inside.timeline import RECORDING, Timeline, nodes
from harness.problems.measured import trees
from harness.problems.standalone.forms import outline

MOST_RECORDED = 200
SAME_RESULT = (
    0.25  # of the root of its dtype's eps: without gradients, the copy may take another of torch's paths
)
_CHANGES_STATE = (
    "changes {}, a side effect that no check would see and that a kernel would drop. Move that out of it, "
    "update a buffer in place, or choose a module or a function inside it."
)
_WRITTEN: list[list[str]] = []  # the files that a running copy has opened for writing


@dataclass(eq=False)
class Group:
    """Calls that one problem can hold."""

    name: str
    autocast: str | None = None
    backward: bool = False
    device: str = "cpu"
    names: list[str] = field(default_factory=list)  # of the data's items
    source: FlatSource | None = None


@dataclass(eq=False)
class Recorded:
    """Calls of one form, or those of a group that were refused for one reason."""

    group: Group
    data: Any = None  # with a drawing.Like for each tensor
    refusal: str = ""


class Recorder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._groups: dict[Hashable, Group] = {}
        self._reads_layer_index: dict[type, bool] = {}
        self.recorded: dict[Hashable, Recorded] = {}
        self.is_busy = False  # running a copy, whose calls are not the script's
        sys.addaudithook(_note_writes)

    def record(self, call: Call, run: Callable[[tuple[Hashable, ...]], Any]) -> Any:
        """`run` makes the call, and gives its time to these further owners."""
        with self._aside():
            flat, tensors = self._flattened(call), list[Tensor]()
            form = outline(flat.data, tensors)
            needs = tuple(each.requires_grad and torch.is_grad_enabled() for each in tensors)
            group = self._group(call.name, flat, tensors, any(needs))
            key, copy = (group, form, needs), None
            known = self.recorded.get(key)
            try:
                flat.check()
                group.source = group.source or flat.source()
                _require_same_globals(group.source)
                if known is None and len(self.recorded) < MOST_RECORDED:
                    known = self.recorded[key] = Recorded(group, _resembling(flat))
                    copy = _copy(flat.data)
            except Unrecordable as refusal:
                known = self._refused(group, refusal)
            before = _state(flat, group)
            versions = [each._version for each, needed in zip(tensors, needs, strict=True) if needed]

        output = run((known,) if known else ())

        with self._aside():
            try:
                _require_same_state(before, _state(flat, group))
                if versions != [each._version for each, needed in zip(tensors, needs, strict=True) if needed]:
                    raise Unrecordable(
                        "changes in place a tensor that needs a gradient. Make it return a new one, as "
                        "with inplace=False."
                    )
                if copy is not None and group.source:
                    _require_same_result(group.source, copy, output)
                    _require_dense_gradients(output, tensors)
                if group.backward and not any(each.requires_grad for each in trees.tensors(output)):
                    raise Unrecordable(
                        "gets a tensor that needs a gradient, but returns none that has one. Detach that "
                        "argument, or make the call itself under torch.no_grad()."
                    )
            except Unrecordable as refusal:
                if known:
                    known.refusal = known.refusal or str(refusal)
        return output

    def _flattened(self, call: Call) -> FlatCall:
        """Without a layer's index if the code runs without it, or each layer would be a case of its own."""
        flat, kind = FlatCall(call, with_layer_index=False), type(call.callee)
        if flat.has_layer_index and kind not in self._reads_layer_index:
            self._reads_layer_index[kind] = True
            with contextlib.suppress(Exception), torch.no_grad():
                flat.source().function(_copy(flat.data))
                self._reads_layer_index[kind] = False
        return FlatCall(call) if self._reads_layer_index.get(kind) else flat

    def _group(self, name: str, flat: FlatCall, tensors: list[Tensor], backward: bool) -> Group:
        device = "cuda" if any(each.is_cuda for each in tensors) else "cpu"
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        autocast = dtype if torch.is_autocast_enabled(device) else None
        key = flat.structure, autocast, backward, device
        return self._groups.setdefault(key, Group(name, autocast, backward, device, flat.names))

    def _refused(self, group: Group, refusal: Unrecordable) -> Recorded:
        return self.recorded.setdefault((group, str(refusal)), Recorded(group, refusal=str(refusal)))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with self._timeline.owned_by(RECORDING):
            self.is_busy = True
            try:
                yield
            finally:
                self.is_busy = False


def _resembling(flat: FlatCall) -> Any:
    if not (tensors := trees.tensors(flat.data)):
        raise Unrecordable("takes no tensor. Choose a module or a function that does.")
    labels = [each for each in tensors if each.dtype == torch.int64 and each.ndim]
    ignored = {**flat.defaults, **dict(zip(flat.names, flat.data, strict=True))}.get("ignore_index")
    ignored = ignored if type(ignored) is int and len(labels) == 1 else None
    return tree_map_only(
        Tensor,
        lambda each: resembling(
            each,
            each.requires_grad and torch.is_grad_enabled(),
            ignored if labels and each is labels[0] else None,
        ),
        _plain(flat.data),
    )


def _copy(data: Any) -> Any:
    return trees.map_tensors(lambda each: trees.copy(each.detach()), data)


def _plain(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _plain(each) for key, each in item.items()}
    if isinstance(item, tuple | list):
        return (list if isinstance(item, list) else tuple)(map(_plain, item))
    return item


def _state(flat: FlatCall, group: Group) -> dict[str, Any]:
    """All that the call could change, but for the contents of tensors, which the judge checks."""
    held = dict(zip(flat.names, flat.data, strict=True))
    held |= {
        f"the global {name}": each for name, each in (group.source.variables if group.source else {}).items()
    }
    for part in flat.parts:
        own = {**vars(part.item), **(part.item._buffers if isinstance(part.item, nn.Module) else {})}
        held |= {f"self.{part.path_of(name)}": each for name, each in own.items() if name in part.names}
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if group.device == "cuda" else [])]
    states = (
        [each.numpy().tobytes() for each in generators],
        random.getstate(),
        [np.asarray(each).tobytes() for each in np.random.get_state()],
    )
    return {"": states, **{name: (each, _token(each)) for name, each in held.items()}}


def _token(item: Any) -> Any:
    if isinstance(item, dict):
        return [(key, _token(each)) for key, each in item.items()]
    if isinstance(item, tuple | list | set):
        return [_token(each) for each in item]
    return literal(item) or (id(item), len(item) if hasattr(item, "append") else 0)


def _require_same_globals(source: FlatSource) -> None:
    for name, (scope, copied) in source.scopes.items():
        if literal(scope.get(name)) != copied:
            raise Unrecordable(
                f"reads the global {name}, which the script changes between calls, and a kernel would keep "
                "its first value. Pass it as a tensor, or make it a buffer."
            )


def _require_same_state(before: dict[str, Any], after: dict[str, Any]) -> None:
    if before.pop("") != after.pop(""):
        raise Unrecordable(
            "draws random numbers, as dropout does, so no two runs of it agree. Set the dropout to 0, pass "
            "the noise in as an argument, or choose a module or a function inside it."
        )
    for name in sorted(before.keys() | after.keys(), key=lambda name: not name.startswith("self.")):
        if before.get(name, (None, None))[1] != after.get(name, (None, None))[1]:
            raise Unrecordable(_CHANGES_STATE.format(name))


def _require_same_result(source: FlatSource, data: Any, output: Any) -> None:
    if not is_data(output):
        raise Unrecordable(
            f"returns a {type(output).__name__} that is not made of tensors, tuples, lists and dicts. "
            "Choose a module or a function inside it."
        )
    remedy = "Choose a module or a function inside it, or give `harness init` a function that does the same."
    printed = io.StringIO()
    try:
        with torch.no_grad(), contextlib.redirect_stdout(printed), _refusing_files():
            again = source.function(data)
    except Unrecordable:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise Unrecordable(f"cannot be copied out of the script: the copy raised {cause}. {remedy}") from None
    if printed.getvalue():
        raise Unrecordable("prints, a side effect that a kernel would drop. Move that out of it.")
    ours, theirs = trees.tensors(again), trees.tensors(output)
    if len(ours) != len(theirs) or not all(map(_is_close, ours, theirs)):
        raise Unrecordable(
            "gives another result than a copy of its code does, so it depends on more than its arguments and "
            f"attributes, such as a hook or a decorator. {remedy}"
        )


def _require_dense_gradients(output: Any, inputs: list[Tensor]) -> None:
    flags = ("_saved_sparse", "_saved_sparse_grad")
    if any(getattr(node, flag, False) for node in nodes(output, inputs) for flag in flags):
        raise Unrecordable("has a sparse gradient, which cannot be checked. Set sparse=False.")


@contextlib.contextmanager
def _refusing_files() -> Iterator[None]:
    _WRITTEN.append([])
    try:
        yield
    finally:
        written = _WRITTEN.pop()
    if written:
        raise Unrecordable(_CHANGES_STATE.format(f"the file {written[0]}"))


def _note_writes(event: str, arguments: tuple[Any, ...]) -> None:
    is_write = _WRITTEN and event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write and "__pycache__" not in str(arguments[0]):
        _WRITTEN[-1].append(str(arguments[0]))


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    difference = size = 0.0
    for pair in trees.pieces(ours.detach(), theirs.detach()):  # logits in float64 may not fit on the device
        one, other = (each.double().nan_to_num(0, 0, 0) for each in pair)
        difference += float((one - other).abs().sum())
        size += float(other.abs().sum())
    return bool(difference <= SAME_RESULT * torch.finfo(ours.dtype).eps ** 0.5 * size)
