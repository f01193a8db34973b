"""Copies out of the user's files only the code that a target runs, as the text of one module."""

import ast
import contextlib
import functools
import inspect
import math
import sys
import textwrap
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from harness.problems.standalone.fingerprints import codes, is_installed, is_torchs, named_values

LONGEST_LITERAL = 2000
_KEPT_DECORATORS = (
    "staticmethod",
    "classmethod",
    "property",
    "no_grad",
    "autocast",
    "custom_fwd",
    "custom_bwd",
)


class Unrecordable(Exception):
    """Says what the target does, and the remedy. It follows the target's name."""


def literal(value: Any) -> str | None:
    """Its source, if it is made of plain values."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.dtype):
        return repr(value)
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if type(value) not in (tuple, list, dict, torch.Size) or len(value) > LONGEST_LITERAL:
        return None
    items = [literal(each) for each in (value.items() if isinstance(value, dict) else value)]
    if None in items:
        return None
    text = "".join(f"{each}, " for each in items)
    return (
        f"dict([{text}])"
        if isinstance(value, dict)
        else f"[{text[:-2]}]"
        if type(value) is list
        else f"({text.strip()})"
    )


@functools.cache
def names_read(kind: type, known: frozenset[str]) -> frozenset[str]:
    """The attribute names that a module's forward can reach, and its methods among `known`."""
    names, seen = set(known) | {"forward"}, set[Any]()
    while unread := {f for owner in kind.__mro__ for _, f in _methods(owner, names)} - seen:
        while unread:
            seen.add(function := unread.pop())
            for code in codes(function.__code__):
                names |= {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
            helpers = (
                inspect.unwrap(each) for each in named_values(function).values() if inspect.isfunction(each)
            )
            unread |= {each for each in helpers if inspect.isfunction(each) and not is_torchs(each)} - seen
    return frozenset(names)


@functools.cache
def passes_itself(kind: type, names: frozenset[str]) -> bool:
    """Whether it hands `self` to a function, which may then read any of its settings."""
    methods = (f for owner in kind.__mro__ if not is_torchs(owner) for _, f in _methods(owner, names))
    with contextlib.suppress(Unrecordable):  # said when it is copied
        return any(
            isinstance(call, ast.Call)
            and ast.unparse(call.func) not in ("super", "getattr", "hasattr")
            and "self" in map(ast.unparse, call.args)
            for method in methods
            for call in ast.walk(_parsed(method))
        )
    return False


class Slice:
    def __init__(self, methods: Collection[str] = ()) -> None:
        """Of a module's class, only these methods are copied."""
        self._methods = methods
        self._bound: dict[str, Any] = {"torch": torch}
        self._imports = {"import torch"}
        self._statements: list[str] = []
        self.variables: dict[str, Any] = {}  # the globals that were copied by value
        self.scopes: dict[str, tuple[dict[str, Any], str]] = {}  # where each lives, and its text in the copy

    def text(self) -> str:
        return "\n\n\n".join(["\n".join(sorted(self._imports, reverse=True)), *self._statements]) + "\n"

    def expression(self, value: Any) -> str:
        """For a plain value, a module's class or a function."""
        if (text := literal(value)) is not None:
            return text
        name = getattr(value, "__name__", "")
        for home in (nn, nn.functional, torch):
            if getattr(home, name, None) is value:
                return f"{home.__name__}.{name}"
        if not name.isidentifier():
            raise Unrecordable("uses a lambda, whose source cannot be copied. Give it a `def`.")
        self.bind(name, value, None if is_torchs(value) else sys.modules.get(value.__module__))
        return str(name)

    def bind(self, name: str, value: Any, user: ModuleType | None, attributes: Collection[str] = ()) -> None:
        """Makes `name` mean this value, as it does in the module `user`."""
        if name in self._bound:
            if _unwrapped(self._bound[name]) is not _unwrapped(value) and literal(value) != (
                literal(self._bound[name]) or ""
            ):
                raise Unrecordable(f"uses two different things that are both named {name}. Rename one.")
            return
        self._bound[name] = value
        own = (
            getattr(value, "__name__", None) if isinstance(value, type) or inspect.isroutine(value) else None
        )
        home = sys.modules.get(getattr(value, "__module__", None) or "") if own else None
        if isinstance(value, ModuleType):
            self._bind_module(name, value, attributes)
        elif (text := literal(value)) is not None and len(text) <= LONGEST_LITERAL:
            self.variables[name] = value
            if user and name in vars(user) and vars(user)[name] is value:
                self.scopes[name] = vars(user), text
            self._statements.append(f"{name} = {text}")
        elif (
            home
            and not is_torchs(value)
            and (home is user or not is_installed(home) or getattr(home, str(own), None) is not value)
            and _has_source(value)
        ):
            self._copy(name, value, home)
        elif home and _unwrapped(getattr(home, str(own), None)) is _unwrapped(value):
            self._imports.add(f"from {home.__name__} import {own}" + f" as {name}" * (name != own))
        elif own and (
            known := next((m for m in (torch, nn.functional) if getattr(m, own, None) is value), None)
        ):
            self._statements.append(f"{name} = {known.__name__}.{own}")
        elif user and is_installed(user) and getattr(user, name, None) is value:
            self._imports.add(f"from {user.__name__} import {name}")
        else:
            raise Unrecordable(
                f"reads the global {name}, a {type(value).__name__}, which cannot be copied into a problem. "
                "Pass it as an argument, or make it a buffer or an attribute of the module."
            )

    def _bind_module(self, name: str, module: ModuleType, attributes: Collection[str]) -> None:
        if is_installed(module):
            self._imports.add(f"import {module.__name__}" + f" as {name}" * (name != module.__name__))
            return
        del self._bound[name]  # another function may name more of it
        self._imports.add("import types")
        if (empty := f"{name} = types.SimpleNamespace()") not in self._statements:
            self._statements.append(empty)
        for attribute in sorted(set(attributes) & vars(module).keys()):
            self.bind(attribute, vars(module)[attribute], module, attributes)
            self._statements.append(f"{name}.{attribute} = {attribute}")

    def _copy(self, name: str, value: Any, home: ModuleType) -> None:
        if name != value.__name__:
            self.bind(value.__name__, value, home)
            self._statements.append(f"{name} = {value.__name__}")
        elif not isinstance(value, type):
            self._statements.append(self._function(inspect.unwrap(value)))
        elif issubclass(value, nn.Module):
            self._statements.append(self._module_class(value))
        else:
            node = _parsed(value)
            self._bind_names(node, vars(home), home)
            self._statements.append(ast.unparse(node))

    def _module_class(self, kind: type) -> str:
        """Its own methods and those of its bases, down to torch's classes."""
        bases = []
        for base in kind.__bases__:
            if issubclass(base, nn.Module):
                bases.append(self.expression(base))
            elif any(_methods(base, self._methods)):
                self._statements.append(self._module_class(base))
                bases.append(base.__name__)
        methods = [self._function(function) for _, function in _methods(kind, self._methods)]
        return f"class {kind.__name__}({', '.join(bases)}):\n" + textwrap.indent(
            "\n\n".join(methods) or "pass", "    "
        )

    def _function(self, function: FunctionType) -> str:
        node, home = _parsed(function), sys.modules.get(function.__module__)
        if not isinstance(node, ast.FunctionDef):
            raise Unrecordable("uses a lambda, whose source cannot be copied. Give it a `def`.")
        node.decorator_list = [
            each
            for each in node.decorator_list
            if ast.unparse(each).partition("(")[0].rpartition(".")[2] in _KEPT_DECORATORS
        ]
        for each in ast.walk(node):
            if isinstance(each, ast.Global):
                raise Unrecordable(
                    f"assigns to the global {each.names[0]}, which no check would see. Return the value "
                    "instead."
                )
            if isinstance(each, ast.arg):
                each.annotation = None
            elif isinstance(each, ast.FunctionDef):
                each.returns = None
        for part in (*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)):
            self._bind_names(part, function.__globals__, home)
        attributes = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
        for name, value in named_values(function).items():
            self.bind(name, value, home, attributes)
        return ast.unparse(node)

    def _bind_names(self, node: ast.AST, scope: dict[str, Any], home: ModuleType | None) -> None:
        nodes = list(ast.walk(node))
        attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
        local = {each.arg for each in nodes if isinstance(each, ast.arg)}
        local |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        for name in sorted({each.id for each in nodes if isinstance(each, ast.Name)} & scope.keys() - local):
            self.bind(name, scope[name], home, attributes)


def _methods(owner: type, names: Collection[str]) -> Iterator[tuple[str, FunctionType]]:
    for name, member in vars(owner).items() if owner not in (nn.Module, object) else ():
        # Indexing, iterating and len() name no method.
        if name in names or name in ("__getitem__", "__iter__", "__len__"):
            function = _unwrapped(getattr(member, "fget", member))
            if inspect.isfunction(function) and name != "__init__":
                yield name, function


def _parsed(item: Any) -> ast.stmt:
    try:
        source = inspect.getsource(item)
        # A string in it may reach further left than its `def`, so it cannot be dedented.
        tree: Any = ast.parse(f"if 1:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
        statement: ast.stmt = tree.body[0]
        return statement
    except (OSError, TypeError, SyntaxError):
        raise Unrecordable(
            f"uses {item.__name__}, whose source cannot be read. Define it in a file."
        ) from None


def _unwrapped(item: Any) -> Any:
    item = item.__func__ if isinstance(item, staticmethod | classmethod) else item
    return inspect.unwrap(item) if inspect.isfunction(item) else item


def _has_source(value: Any) -> bool:
    return isinstance(value, type) or inspect.isfunction(_unwrapped(value))
