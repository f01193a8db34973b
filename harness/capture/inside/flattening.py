"""Makes a call of a module or a function into a function of its arguments and attributes."""

import functools
import inspect
import keyword
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.capture.inside.calls import Call
from harness.capture.inside.slicing import Slice, Unrecordable, names_read, passes_itself
from harness.problems.standalone.fingerprints import fingerprint, is_torchs

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_DEEPEST_OBJECT = 3
_LAYER_INDEX = re.compile(r"(layer|block)_?(idx|id|index|num|number)")

_ASSEMBLY = '''

_EMPTY = vars(torch.nn.Module())


def _module(kind, children, /, **attributes):
    """A module around these very tensors, without the time that its constructor takes."""
    module = object.__new__(kind)
    for name, value in {**_EMPTY, "_modules": children, **attributes}.items():
        object.__setattr__(module, name, value)
    return module
'''


@dataclass(frozen=True)
class Holder:
    """A module, or an object such as a configuration, with what the code can read of it."""

    item: Any
    path: str
    data: dict[str, Any]
    constants: dict[str, Any]  # functions, dtypes and devices
    parts: dict[str, "Holder"]
    names: frozenset[str]

    def walk(self) -> Iterator["Holder"]:
        yield self
        for part in self.parts.values():
            yield from part.walk()

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}".lstrip(".")


class FlatCall:
    def __init__(self, call: Call, with_layer_index: bool = True) -> None:
        self.callee = call.callee
        is_module = isinstance(call.callee, nn.Module)
        self._root = _part(call.callee, "", frozenset()) if is_module else None
        self.parts = list(self._root.walk()) if self._root else []
        indices = [(part, name) for part in self.parts for name in part.data if _LAYER_INDEX.fullmatch(name)]
        self.has_layer_index = bool(indices)
        for part, name in () if with_layer_index else indices:
            del part.data[name]
        signature = inspect.signature(call.callee.forward if is_module else call.callee)
        bound = signature.bind(*call.arguments, **call.keywords)
        by_position = [
            name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        self._count, self._keywords = len(bound.args), list(bound.kwargs)
        attributes = {part.path_of(name): each for part in self.parts for name, each in part.data.items()}
        self._attributes = list(attributes)
        self.data = (*bound.args, *bound.kwargs.values(), *attributes.values())
        arguments = [*by_position, *(f"argument{n}" for n in range(len(by_position), self._count))][
            : self._count
        ]
        self.names = [*arguments, *self._keywords, *attributes]
        self.defaults = {name: each.default for name, each in signature.parameters.items()}

    @property
    def structure(self) -> Any:
        """Calls that agree in this are calls of one function."""
        parts = tuple((part.path, type(part.item), tuple(part.constants.items())) for part in self.parts)
        return parts or self.callee, self._count, tuple(self.names)

    def check(self) -> None:
        for name, item in zip(self.names, self.data, strict=True):
            if not is_data(item):
                remedy = "Choose a module or a function inside it that takes only those."
                if isinstance(item, nn.Module):
                    remedy = f"Choose {type(item).__name__} itself, or a function that takes only those."
                elif type(item).__name__.endswith("Cache"):
                    remedy = "Training needs no cache: set use_cache=False. Or choose a module inside it."
                raise Unrecordable(
                    f"gets {name} as a {type(item).__name__}, and a problem's inputs are ordinary tensors "
                    f"and plain values. {remedy}"
                )
        for part in self.parts:
            own = vars(part.item)
            hooks = [
                name for name in _BOOKKEEPING if re.match("_(for|back)ward.*hooks$", name) and own.get(name)
            ]
            if "forward" in own or (part.path and hooks):
                raise Unrecordable(
                    f"has a hook or a replaced forward on {part.path or 'itself'}, which a kernel would "
                    "skip. Remove that, or choose a module inside it."
                )

    def source(self) -> "FlatSource":
        signature: dict[str, Any] = {"count": self._count, "keywords": self._keywords}
        if self._root is None:
            code, name = Slice(), self.callee.__name__
            code.bind(name, self.callee, inspect.getmodule(self.callee))
            given = [f"data[{place}]" for place in range(len(self.names))]
            call = f"function({self._arguments(given) if self._keywords else '*data'})"
            return FlatSource(name, code.text(), call, signature, code.variables, code.scopes)

        names = {name for part in self.parts for name in part.names}
        kinds = [type(part.item) for part in self.parts]
        kinds = [owner for kind in kinds for owner in kind.__mro__ if not is_torchs(owner)]
        methods = sorted(n for n in names if any(_is_method(vars(k).get(n)) for k in kinds))
        code, variables = Slice(methods), _variables(self.names)
        by_path = dict(
            zip(self._attributes, variables[len(variables) - len(self._attributes) :], strict=True)
        )
        module = _assembled(self._root, code, by_path, 1)
        text = f"{code.text()}{_ASSEMBLY}\n\ndef call_module({', '.join(variables)}):\n"
        text += f"    _self = {module}\n    return _self.forward({self._arguments(variables)})\n"
        parts = {part.path: part.item for part in self.parts}
        parts |= {part.path_of(name): each for part in self.parts for name, each in part.constants.items()}
        signature |= {
            "attributes": self._attributes,
            "methods": methods,
            "parts": {path: fingerprint(each, methods) for path, each in parts.items()},
        }
        return FlatSource("call_module", text, "function(*data)", signature, code.variables, code.scopes)

    def _arguments(self, variables: list[str]) -> str:
        named = [
            f"{name}={each}" for name, each in zip(self._keywords, variables[self._count :], strict=False)
        ]
        return ", ".join([*variables[: self._count], *named])


@dataclass(frozen=True)
class FlatSource:
    name: str  # of the function in the text
    text: str
    call: str  # of `function` on `data`
    signature: dict[str, Any]  # as standalone/swap.py and guard.py take it
    variables: dict[str, Any]
    scopes: dict[str, tuple[dict[str, Any], str]]

    @functools.cached_property
    def function(self) -> Any:
        scope = {"__name__": "original"}
        exec(compile(self.text, "original.py", "exec"), scope)
        return eval(f"lambda data: {self.call}", {"function": scope[self.name]})


def is_data(item: Any) -> bool:
    if isinstance(item, Tensor):
        is_ordinary = (
            type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided and not item.is_nested
        )
        return (
            is_ordinary
            and item.device.type in ("cpu", "cuda")
            and not (item.is_complex() or item.is_quantized)
        )
    if type(item) is dict:
        return all(type(key) is str for key in item) and all(map(is_data, item.values()))
    if type(item) in (tuple, list, torch.Size):
        return all(map(is_data, item))
    return item is None or type(item) in (bool, int, float, str)


def _part(item: Any, path: str, known: frozenset[str], depth: int = 0) -> Holder:
    is_module = isinstance(item, nn.Module)
    kind: Any = type(item)
    names = names_read(kind, known) if is_module else known
    if is_module and passes_itself(kind, names):
        names |= {name for name, each in vars(item).items() if isinstance(each, bool | int | float | str)}
    part = Holder(item, path, {}, {}, {}, names)
    held = {
        name: each
        for owner in reversed(kind.__mro__[:-1])
        if owner is not nn.Module
        for name, each in vars(owner).items()
        if is_data(each)
    }
    held |= vars(item)
    if is_module:
        held = {**item._parameters, **item._buffers, **item._modules, **held}
    else:
        properties = (name for name in known if isinstance(getattr(kind, name, None), property))
        held |= {name: getattr(item, name) for name in sorted(properties) if hasattr(item, name)}
    takes_all = isinstance(item, _CONTAINERS) or (is_module and "children" in part.names)
    for name, value in held.items():
        is_child = is_module and name in item._modules
        if (
            name in _BOOKKEEPING
            or name.startswith("__")
            or not (name in part.names or (is_child and takes_all))
        ):
            continue
        if is_data(value) or isinstance(value, Tensor):
            part.data[name] = value
        elif (
            inspect.isfunction(value)
            or inspect.isbuiltin(value)
            or isinstance(value, torch.dtype | torch.device)
        ):
            part.constants[name] = value
        elif is_child or (hasattr(value, "__dict__") and not callable(value) and depth < _DEEPEST_OBJECT):
            part.parts[name] = _part(value, part.path_of(name), part.names, depth + (not is_child))
    return part


def _assembled(part: Holder, code: Slice, variables: dict[str, str], depth: int) -> str:
    members = {name: variables[part.path_of(name)] for name in part.data}
    members |= {name: code.expression(each) for name, each in part.constants.items()}
    inner = {name: _assembled(each, code, variables, depth + 1) for name, each in part.parts.items()}
    children = [name for name in inner if isinstance(part.parts[name].item, nn.Module)]
    members |= {name: text for name, text in inner.items() if name not in children}
    named = [f"{n}={text}" if n.isidentifier() else f"**{{{n!r}: {text}}}" for n, text in members.items()]
    if not isinstance(part.item, nn.Module):
        code.bind("types", types, None)
        return f"types.SimpleNamespace({', '.join(named)})"
    indent = "    " * depth
    lines = "".join(f"\n{indent}    {name!r}: {inner[name]}," for name in children)
    table = f"{{{lines}\n{indent}}}" if children else "{}"
    return f"_module({', '.join([code.expression(type(part.item)), table, *named])})"


def _variables(names: list[str]) -> list[str]:
    variables: list[str] = []
    for name in names:
        variable = re.sub(r"^(?=\d)", "part_", re.sub(r"\W", "_", name))
        while variable in (*variables, "torch", "types", "_module", "_self") or keyword.iskeyword(variable):
            variable += "_"
        variables.append(variable)
    return variables


def _is_method(member: Any) -> bool:
    return inspect.isfunction(member) or isinstance(member, staticmethod | classmethod | property)
