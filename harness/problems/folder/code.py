"""Runs a folder's own functions in the judge, and turns whatever goes wrong in them into one message."""

import contextlib
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.errors import HarnessError, UsageError
from harness.problems.folder.modules import import_reference
from harness.problems.folder.task import CHECKER, FUNCTIONS, REFERENCE_FILE, Params, Task, malformed
from harness.problems.measured import trees
from harness.problems.protocol import Case, Tree
from harness.problems.standalone.forms import Form, Named, named_tuples, outline, source

WIDE_SEEDS = 2**31  # every generator takes these, also after adding a little
NARROW_SEEDS = 2**16  # for a generator that adds its seed to the data, which a wide one would swamp
DIRT = 0xFF  # NaN in every float, and -1 in every signed integer


class FolderCode:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.path = task.paths[REFERENCE_FILE]
        self._seeds: int | None = None
        self._drawn_on_host: set[str] = set()  # cases whose generator fails with the GPU as its default
        self._named: list[Named] = []  # of the latest output, which passes on as plain tuples
        with self.running("Importing it"):
            self.module = import_reference(task)
        for name in FUNCTIONS:
            if not (callable(getattr(self.module, name, None)) or (name == CHECKER and task.function)):
                raise malformed(self.path, name, "must be a function.")

    def draw(self, case: Case, seed: int, device: torch.device, calls: int = 1, fill: int = 0) -> list[Tree]:
        """`fill` is the byte that the generator's uninitialised buffers get."""
        with self.running(f"generate_input({case.name})"):
            self._seeds = self._seeds or self._seed_range(case.params, device)
            seeds = random.Random(seed).sample(range(self._seeds), calls)
            return [self._input(case.params, each, device, fill) for each in seeds]

    def ref_kernel(self, data: Tree) -> Tree:
        with self.running("ref_kernel"):
            output = self.module.ref_kernel(data)
        self._named = named_tuples(output)
        return self._map(Tensor.detach, output, "ref_kernel")

    def form(self, data: Tree, output: Tree, left: Tree, writes: tuple[int, ...]) -> Form:
        """Of the latest call, for the guard of a promoted file."""
        dense = trees.map_tensors(torch.empty_like, output)  # a kernel cannot give elements that overlap
        sources = tuple(source(each, trees.tensors(left)) for each in trees.tensors(output))
        needs, has = ((False,) * len(trees.tensors(tree)) for tree in (data, output))
        return Form(
            outline(data, []), outline(dense, []), None, needs, has, writes, sources, tuple(self._named)
        )

    def check(self, data: Tree, output: Tree) -> str:
        """The checker's complaint; empty for a pass."""
        with self.running(CHECKER):
            result = self.module.check_implementation(data, output)
        match result:
            case str():  # the older form: a message, empty for a pass
                return result
            case bool(good) | (bool(good), None):
                return "" if good else "The output does not match the reference."
            case (bool() | np.bool_() | Tensor() as good, message):
                return "" if good else str(message) or "The output does not match the reference."
        raise malformed(self.path, CHECKER, f"must return (passed, message), not {result!r:.60}.")

    def _input(self, params: Params, seed: int, device: torch.device, fill: int = 0) -> Tree:
        # Drawing gigabytes on the host takes a minute, and they would be moved to the GPU anyway.
        if device.type == "cuda" and (key := repr(params)) not in self._drawn_on_host:
            try:
                with device:
                    return self._seeded_input(params, seed, device, fill)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # such as a generator of the CPU's, or a call of numpy()
                self._drawn_on_host.add(key)
        return self._seeded_input(params, seed, device, fill)

    def _seeded_input(self, params: Params, seed: int, device: torch.device, fill: int) -> Tree:
        # Some generators draw part of their data from the global sources.
        state = random.getstate()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1), _FilledBuffers(fill):
                if device.type == "cuda":
                    torch.cuda.manual_seed(seed)
                return self._generate({**params, "seed": seed} if "seed" in params else params, device)
        finally:
            random.setstate(state)

    def _generate(self, params: Params, device: torch.device) -> Tree:
        data = self.module.generate_input(**params)
        return self._map(lambda tensor: tensor.detach().to(device), data, "generate_input")

    def _seed_range(self, params: Params, device: torch.device) -> int:
        """Tries one large seed, and looks for it in the data."""
        probe = WIDE_SEEDS // 2
        for tensor in trees.tensors(self._input(params, probe, device)):
            if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32) and tensor.numel():
                first = abs(float(tensor[(0,) * tensor.ndim]))
                if (tensor.dtype == torch.float16 and first == torch.inf) or abs(first - probe) < probe / 100:
                    return NARROW_SEEDS
        return WIDE_SEEDS

    def _map(self, change: Callable[[Tensor], Any], tree: Tree, maker: str) -> Tree:
        if isinstance(tree, Tensor):
            return change(tree)
        if isinstance(tree, tuple | list):
            items = [self._map(change, item, maker) for item in tree]
            return items if isinstance(tree, list) else tuple(items)
        if isinstance(tree, dict):
            return {key: self._map(change, item, maker) for key, item in tree.items()}
        if tree is None or isinstance(tree, str | int | float):
            return tree
        raise malformed(
            self.path,
            maker,
            f"returned a {type(tree).__name__}, which cannot pass between the judge and a kernel. "
            "Use tensors, numbers and text, in tuples, lists and dicts.",
        )

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Turns a failure of the folder's code into one message with its file and line."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (HarnessError, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, torch.AcceleratorError) and torch.cuda.is_available():
                raise  # the machine's fault
            if "DefaultCPUAllocator" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            own = {str(path) for path in self._task.paths.values()}
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
            place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else self.path
            raise Raised(f"{place}: {what}", error) from None


class Raised(UsageError):
    """The folder's code raised an exception."""

    def __init__(self, where: str, error: BaseException) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.cause = f"{type(error).__name__}: {first_line[:300]}"
        message = f"{where} raised {self.cause}"
        if isinstance(error, ModuleNotFoundError):
            message += ". Install it. A folder's own module must be listed under `files` in its task.yml."
        elif not torch.cuda.is_available() and any(word in first_line.lower() for word in ("cuda", "nvidia")):
            message = (
                f"{where} asks for CUDA, so this problem needs a GPU: use --device cuda where there is one."
            )
        super().__init__("bad_problem", message)


class _FilledBuffers(TorchFunctionMode):
    """An uninitialised output buffer would show a kernel the judge's memory, with earlier answers in it."""

    _EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)

    def __init__(self, fill: int) -> None:
        super().__init__()
        self._fill = fill

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._EMPTY:
            memory = torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage())
            memory.fill_(self._fill)
        return result
