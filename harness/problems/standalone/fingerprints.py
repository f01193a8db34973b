"""Tells whether the code in a model is still the code that a kernel was verified against."""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def original_class(item: Any) -> Any:
    """Its class before any kernel was swapped in."""
    return getattr(type(item), "_original_class", type(item))


def fingerprint(item: Any, methods: Sequence[str]) -> str:
    """Of a module, with those of these methods that it has, or of a function, a dtype or another object."""
    if isinstance(item, torch.dtype | torch.device):
        return str(item)
    if inspect.isroutine(item):
        name, texts = item.__name__, list(_Reader(methods).function(item))
    else:
        name, texts = original_class(item).__name__, list(getattr(item, "_modules", ()))
        for owner in original_class(item).__mro__:
            for member in (vars(owner)[method] for method in methods if method in vars(owner)):
                texts += _Reader(methods).function(member)
    return f"{name} {hashlib.sha256(repr(texts).encode()).hexdigest()[:12]}"


def is_torchs(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).partition(".")[0] == "torch"


def is_installed(module: ModuleType) -> bool:
    """Whether it is a library's, and not one of the user's own files."""
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__ != "__main__" and not any(
            not str(each).startswith(_INSTALLED) for each in getattr(module, "__path__", ())
        )
    return file.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def named_values(function: FunctionType) -> dict[str, Any]:
    """The globals and the enclosing function's variables that it reads."""
    instructions = (each for code in codes(function.__code__) for each in dis.get_instructions(code))
    names = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {
        **{name: function.__globals__[name] for name in names if name in function.__globals__},
        **{name: cell.cell_contents for name, cell in cells if name != "__class__"},
    }


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


class _Reader:
    """Spells out all that a capture would copy: source, constants, and the user's code that it names."""

    def __init__(self, methods: Sequence[str]) -> None:
        self._methods = methods
        self._seen: set[Any] = set()

    def function(self, function: Any) -> Iterator[str]:
        function = inspect.unwrap(getattr(function, "fget", function))
        if not inspect.isfunction(function) or is_torchs(function) or not self._is_new(function):
            return
        try:
            yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
            yield function.__code__.co_code.hex()
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        named = [("a default", each) for each in defaults if each is not None]
        for name, value in [*named, *sorted(named_values(function).items())]:
            yield from self._value(name, value, function)

    def _value(self, name: str, value: Any, user: FunctionType) -> Iterator[str]:
        if _is_plain(value):
            if not name.startswith("__"):
                yield f"{name} = {value!r}"
        elif isinstance(value, ModuleType):
            if not is_installed(value) and self._is_new((value, user)):
                attributes = {each for code in codes(user.__code__) for each in code.co_names}
                for attribute in sorted(attributes & vars(value).keys()):
                    yield from self._value(attribute, vars(value)[attribute], user)
        elif inspect.isroutine(value):
            yield f"{name} is {value.__name__}"
            if name in user.__code__.co_freevars or _is_near(value, user):
                yield from self.function(value)
        elif isinstance(value, type):
            for owner in value.__mro__:
                if _is_near(owner, user) and self._is_new(owner):
                    yield from self._class(owner, user)

    def _class(self, kind: type, user: FunctionType) -> Iterator[str]:
        for name, member in sorted(vars(kind).items()):
            if name in self._methods or not issubclass(kind, torch.nn.Module):
                yield from self._value(name, member, user) if _is_plain(member) else self.function(member)

    def _is_new(self, item: Any) -> bool:
        is_new = item not in self._seen
        self._seen.add(item)
        return is_new


def _is_near(item: Any, user: FunctionType) -> bool:
    """Whether it is from the same file as that function, or from one of the user's."""
    name = getattr(item, "__module__", None) or ""
    return name == user.__module__ or (name in sys.modules and not is_installed(sys.modules[name]))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict, torch.Size):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype | torch.device)
