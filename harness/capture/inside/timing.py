"""Times a script's steps and notes its losses, with or without the kernels of promoted files."""

import functools
import gc
import importlib.machinery
import importlib.util
import inspect
import itertools
import random
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.capture.inside.calls import Call, Interceptor
from harness.capture.inside.scripts import users_code
from harness.capture.inside.steps import Steps
from harness.problems.measured import trees
from harness.problems.standalone.fingerprints import original_class


class Timing:
    def __init__(self, promoted: dict[str, str | None], steps: int, finish: Callable[[], None]) -> None:
        """`promoted` maps the path of each file to use to its function's name, or to None for `apply`."""
        scratch = str(Path(sys.argv[1]).parent)  # of the order
        self._files = {_imported(path, scratch): function for path, function in promoted.items()}
        self._applied = weakref.WeakSet[nn.Module]()
        self._outermost: set[type] = set()
        self._watches_all = True
        self._compiles = False
        self._scale: Tensor | float = 1.0
        self._losses: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._steps = Steps(steps, finish, self._note_loss)
        replacements = {
            name: getattr(file, name.rpartition(".")[2]) for file, name in self._files.items() if name
        }
        # A promoted file holds copies of the script's functions, under the same names.
        copies = (scratch, *(file._package.__path__[0] for file in self._files))
        self._interceptor = Interceptor(self._handle, replacements, copies)
        self._apply_before_compiling()
        self._note_scales()
        random.seed(0)  # for a script that sets no seed
        np.random.seed(0)
        torch.manual_seed(0)

    def result(self) -> dict[str, Any]:
        return {
            "seconds": [start.until(end) for start, end in itertools.pairwise(self._steps.bounds())],
            "losses": [float(each) for each in self._losses or self._outputs],
            "steps": self._steps.count,
            "has_loss": bool(self._losses),
            "compiles": self._compiles,
            "kernel_calls": [file.kernel_calls() for file in self._files],
        }

    def _handle(self, call: Call) -> Any:
        if not self._steps.is_outermost:
            return call()
        if isinstance(call.callee, nn.Module):
            self._outermost.add(original_class(call.callee))
            self._apply(call.callee)
        if self._watches_all and self._steps.kind == "optimiser":
            self._step_back(self._outermost)
        return self._steps.around(call, lambda: self._note_output(call()))

    def _apply(self, module: nn.Module) -> None:
        if module not in self._applied:
            self._applied.add(module)
            with warnings.catch_warnings(action="ignore"):  # a loss module, say, holds no target
                for file in (file for file, function in self._files.items() if not function):
                    file.apply(module)

    def _step_back(self, watched: Collection[type]) -> None:
        """Puts the kernels in now. Watching inner modules costs time, and a compiler must not trace it."""
        self._watches_all = False
        self._interceptor.watch_only(watched)
        objects = gc.get_objects()
        self._interceptor.look_among(objects)
        for module in [each for each in objects if issubclass(type(each), nn.Module)]:
            self._apply(module)

    def _apply_before_compiling(self) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile_(model: Any = None, **keywords: Any) -> Any:
            self._compiles = True
            compiled = original(model, **keywords)
            if isinstance(model, nn.Module):
                self._outermost = {type(compiled)}
                self._step_back(self._outermost)
            elif model is not None and inspect.isfunction(compiled):
                return self._applying_at_first_call(compiled)
            return compiled

        torch.compile = compile_

    def _applying_at_first_call(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, torch.compile comes before the model is made."""
        was_called = False

        @functools.wraps(compiled)
        def function(*arguments: Any, **keywords: Any) -> Any:
            nonlocal was_called
            if not (torch.compiler.is_compiling() or was_called or self._steps.kind == "optimiser"):
                was_called = True
                self._step_back(self._outermost)
            return self._interceptor.handle(Call("", function, compiled, arguments, keywords))

        return function

    def _note_scales(self) -> None:
        """A GradScaler's factor is no part of the loss, and one overflow more halves it."""
        original: Any = torch.amp.GradScaler.scale

        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            if isinstance(outputs, Tensor):
                self._scale = original(scaler, outputs.new_ones((), dtype=torch.float32))
            return original(scaler, outputs)

        torch.amp.GradScaler.scale = scale  # type: ignore[method-assign, assignment]

    def _note_loss(self, roots: Any, run: Callable[[], Any]) -> Any:
        if self._steps.is_outermost:
            self._losses += [each.detach().double().mean() / self._scale for each in trees.tensors(roots)[:1]]
            self._scale = 1.0
        return run()

    def _note_output(self, output: Any) -> Any:
        """Stands for the loss where there is no backward."""
        if not self._losses:
            floats = [each for each in trees.tensors(output) if trees.is_float(each)]
            self._outputs += [each.detach().reshape(-1)[:4096].double().abs().mean() for each in floats[:1]]
        return output


def _imported(path: str, scratch: str) -> Any:
    loader = importlib.machinery.SourceFileLoader(f"_promoted_file_{len(sys.modules)}", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # This process ends without cleaning up, so the file must unpack itself where that is done for it.
    usual, tempfile.tempdir = tempfile.tempdir, scratch
    with users_code("The promoted file cannot be imported on this machine."):
        loader.exec_module(module)
    tempfile.tempdir = usual
    return module
