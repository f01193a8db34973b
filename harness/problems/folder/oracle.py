"""A problem folder's own generator and checker."""

import contextlib
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.errors import HarnessError, UsageError
from harness.problems.folder.modules import import_reference
from harness.problems.folder.task import FUNCTIONS, REFERENCE_FILE, Params, Task, malformed
from harness.problems.protocol import Case, Finding, Tree

WIDE_SEEDS = 2**31  # every generator takes these, also after adding a little
NARROW_SEEDS = 2**16  # for a generator that adds its seed to the data, which a wide one would swamp
MAX_MESSAGE = 2000


class FolderOracle:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._path = task.paths[REFERENCE_FILE]
        self._seeds: int | None = None
        self._forms: dict[str, Tree] = {}
        with self._running("Importing it"):
            self._module = import_reference(task)
        for name in FUNCTIONS:
            if not callable(getattr(self._module, name, None)):
                raise malformed(self._path, name, "must be a function.")

    def generate(self, case: Case, seed: int, device: torch.device, calls: int = 1) -> list[Tree]:
        with self._running(f"generate_input({case.name})"):
            self._seeds = self._seeds or self._seed_range(case.params, device)
            seeds = random.Random(seed).sample(range(self._seeds), calls)
            return [self._input(case.params, each, device) for each in seeds]

    def output_like(self, data: Tree) -> Tree:
        key = repr(self._map(lambda tensor: (tensor.shape, tensor.dtype), data, "generate_input"))
        if key not in self._forms:
            with self._running("ref_kernel"):
                output = self._module.ref_kernel(self._copy(data))
            if output is None:
                raise malformed(self._path, "ref_kernel", "returned None. It must return its result.")
            self._forms[key] = self._map(_form_of, output, "ref_kernel")
        return self._forms[key]

    def check(self, inputs: Sequence[Tree], outputs: Sequence[Tree]) -> Finding:
        for call, (data, output) in enumerate(zip(inputs, outputs, strict=True)):
            try:
                error = self._judge(data, output)
            except _Raised as raised:
                # A checker may choke on rubbish. If it chokes on the reference's output too, it is at fault.
                with self._running("ref_kernel"):
                    right = self._module.ref_kernel(self._copy(data))
                self._judge(data, right)
                error = f"The checker could not judge this output: {raised.cause}"
            if error:
                return Finding(error[:MAX_MESSAGE], call)
        return Finding()

    def _judge(self, data: Tree, output: Tree) -> str:
        with self._running("check_implementation"):
            result = self._module.check_implementation(self._copy(data), output)
        match result:
            case str():  # the older form: a message, empty for a pass
                return result
            case bool(good) | (bool(good), None):
                return "" if good else "The output does not match the reference."
            case (bool() | np.bool_() | Tensor() as good, message):
                return "" if good else str(message) or "The output does not match the reference."
        raise malformed(
            self._path, "check_implementation", f"must return (passed, message), not {result!r:.60}."
        )

    def _input(self, params: Params, seed: int, device: torch.device) -> Tree:
        # Some generators draw part of their data from the global sources.
        state = random.getstate()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1), _ZeroedBuffers():
                if device.type == "cuda":
                    torch.cuda.manual_seed(seed)
                data = self._module.generate_input(
                    **({**params, "seed": seed} if "seed" in params else params)
                )
        finally:
            random.setstate(state)
        return self._map(lambda tensor: tensor.detach().to(device), data, "generate_input")

    def _seed_range(self, params: Params, device: torch.device) -> int:
        """Tries one large seed, and looks for it in the data."""
        probe, near = WIDE_SEEDS // 2, []

        def look(tensor: Tensor) -> None:
            if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32) and tensor.numel():
                first = abs(float(tensor[(0,) * tensor.ndim]))
                overflowed = tensor.dtype == torch.float16 and first == torch.inf
                near.append(overflowed or abs(first - probe) < probe / 100)

        self._map(look, self._input(params, probe, device), "generate_input")
        return NARROW_SEEDS if any(near) else WIDE_SEEDS

    def _copy(self, data: Tree) -> Tree:
        """A reference may write its answer into the input, which a kernel must never be shown."""
        return self._map(torch.clone, data, "generate_input")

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
            self._path,
            maker,
            f"returned a {type(tree).__name__}, which cannot pass between the judge and a kernel. "
            "Use tensors, numbers and text, in tuples, lists and dicts.",
        )

    @contextlib.contextmanager
    def _running(self, what: str) -> Iterator[None]:
        """Turns a failure of the folder's code into one message with its file and line."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (HarnessError, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, torch.AcceleratorError) and torch.cuda.is_available():
                raise  # the machine's fault
            own = {str(path) for path in self._task.paths.values()}
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
            place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else self._path
            raise _Raised(f"{place}: {what}", error) from None


class _Raised(UsageError):
    def __init__(self, where: str, error: BaseException) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.cause = f"{type(error).__name__}: {first_line[:300]}"
        message = f"{where} raised {self.cause}"
        if isinstance(error, ModuleNotFoundError):
            message += ". Install it, or list it under `files` in task.yml."
        elif not torch.cuda.is_available() and any(word in first_line.lower() for word in ("cuda", "nvidia")):
            message = (
                f"{where} asks for CUDA, so this problem needs a GPU: use --device cuda where there is one."
            )
        super().__init__("bad_problem", message)


class _ZeroedBuffers(TorchFunctionMode):
    """An uninitialised output buffer would show a kernel the judge's memory, with earlier answers in it."""

    _EMPTY = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._EMPTY:
            torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage()).zero_()
        return result


def _form_of(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
