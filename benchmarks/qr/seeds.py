"""Kernels of qr_v2, called in this process and outside the sandbox."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from harness.problems import load_problem
from harness.workspace import packaged

Kernel = Callable[[Tensor], tuple[Tensor, Tensor]]

HOPPER = packaged("seed_kernels") / "hopper"
# The batch at each n. A composition gives these shapes to other parts than the rest.
TIMED_BATCHES = {case.params["n"]: case.params["batch"] for case in load_problem("qr_v2").benchmarks("cuda")}


def kernel_of(folder: Path) -> Kernel:
    """The folder's name becomes that of a package, so two kernels need two names."""
    sys.path.append(str(folder.resolve().parent))
    return importlib.import_module(f"{folder.resolve().name}.kernel").custom_kernel
