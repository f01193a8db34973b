"""Passes the calls of all modules, and of functions that are named, through a handler."""

import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Call:
    name: str
    callee: Any  # a module or a function
    run: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self) -> Any:
        return self.run(*self.arguments, **self.keywords)


Handler = Callable[[Call], Any]

# A function's code can be replaced only by code with as many cells.
_REDIRECT = """\
def outer({cells}):
    def inner(*_arguments, _redirected, **_keywords):
        return _redirected(*_arguments, **_keywords)
        {cells}
    return inner
"""


class Interceptor:
    """Sees the main thread and the backward. A data loader's workers and threads are left alone."""

    def __init__(
        self,
        handler: Handler,
        functions: Mapping[str, Callable[..., Any] | None],
        foreign: tuple[str, ...] = (),
    ) -> None:
        """Each of `functions` may come with one to call in its place. None lies in a `foreign` folder."""
        self._foreign = foreign
        self._handler, self._is_on, self._replacements = handler, True, functions
        self._unfound = set(functions)
        self._short_names = {name.rpartition(".")[2] for name in self._unfound}
        self.found: set[str] = set()
        self._call_module = nn.Module._call_impl
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_on", False))
        self._watched: Collection[Any] = ()
        self.watch_only([nn.Module])
        if self._unfound:
            sys.setprofile(self._look_for_functions)

    def watch_only(self, kinds: Collection[Any]) -> None:
        original = self._call_module

        def call_module(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            run = original.__get__(module)
            return self.handle(Call(type(module).__name__, module, run, arguments, keywords))

        for kind in self._watched:
            del kind._call_impl
        nn.Module._call_impl = original  # type: ignore[method-assign]
        self._watched = tuple(kinds)
        for kind in kinds:
            kind._call_impl = call_module

    def stop_looking_for(self, name: str) -> None:
        self._unfound.discard(name)
        if not self._unfound and sys.getprofile() == self._look_for_functions:
            sys.setprofile(None)

    def handle(self, call: Call) -> Any:
        if torch.compiler.is_compiling():
            return call()
        in_backward = torch._C._current_graph_task_id() != -1
        is_watched = self._is_on and (in_backward or threading.current_thread() is threading.main_thread())
        return self._handler(call) if is_watched else call()

    def _look_for_functions(self, frame: FrameType, event: str, argument: Any) -> None:
        """A function exists only once the script has run its `def`. This first call of it goes unseen."""
        if event == "call" and frame.f_code.co_name in self._short_names:
            self.look_among(gc.get_referrers(frame.f_code))

    def look_among(self, objects: list[Any]) -> None:
        named = [
            each
            for each in objects
            if type(each) is FunctionType
            and each.__code__.co_name in self._short_names
            and each.__code__.co_flags & inspect.CO_NEWLOCALS  # the body of a class runs as a function too
            and not each.__code__.co_filename.startswith(self._foreign)
        ]
        for name in list(self._unfound):
            for function in named:
                if f".{function.__globals__.get('__name__')}.{function.__code__.co_qualname}".endswith(
                    f".{name}"
                ):
                    self._redirect(name, function)
                    self.found.add(name)
                    self.stop_looking_for(name)

    def _redirect(self, name: str, function: FunctionType) -> None:
        """Changes the function object itself, since the script may hold it under any name or in a table."""
        code = function.__code__
        copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        run, is_running = self._replacements[name] or copy, threading.local()

        def redirected(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling():
                return run(*arguments, **keywords)
            if vars(is_running).get("now"):  # a replacement may fall back on the function itself
                return copy(*arguments, **keywords)
            is_running.now = True
            try:
                return self.handle(Call(name, copy, run, arguments, keywords))
            finally:
                is_running.now = False

        scope: dict[str, Any] = {}
        exec(_REDIRECT.format(cells=", ".join(code.co_freevars)), scope)
        function.__code__ = scope["outer"](*code.co_freevars).__code__
        function.__defaults__, function.__kwdefaults__ = None, {"_redirected": redirected}
        function.__wrapped__ = copy  # type: ignore[attr-defined]
