"""A KernelBench file as it is: `Model`, `get_inputs` and `get_init_inputs`."""

import ast
import hashlib
import os
import symtable
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from harness.core.bundle import Entry
from harness.core.records import Contract, DeviceType
from harness.core.sources import ENTRY_CLASS, ENTRY_FILE, ENTRY_FUNCTION, PROBLEM_ENTRY_FILE, Source
from harness.errors import UsageError
from harness.problems.folder.function import Function, skipped_variations
from harness.problems.folder.robustness import VALUES
from harness.problems.folder.task import REFERENCE_FILE, TASK_FILE, Task, parse, read_text
from harness.problems.protocol import Case, Oracle, Seed

STORED_FILE = "kernelbench.py"  # alone in a folder of the problem's name, in an archive or on another machine
NAMES = ("Model", "get_inputs", "get_init_inputs")
CASE = Case("get_inputs", {})
CENTRED, OTHER_WEIGHTS = "centred", "other weights"
VARIATIONS = (CENTRED, *VALUES, OTHER_WEIGHTS)

_WEIGHTS_VERSION = 1  # rises when the weights are drawn in another way, which starts a new ranking
_SUPPORT = "kernelbench_support"  # the name of support/ where there is no harness

# Follows the file's own text, so that its line numbers hold.
_AS_REFERENCE = """

from {package}.bench import Bench as _Bench

BENCH = _Bench(globals())
generate_input, ref_kernel = BENCH.generate_input, BENCH.ref_kernel
"""
_PROBLEM_ENTRY = "from reference import BENCH\n\nkernel_of = BENCH.kernel_of\n"
_REFERENCE_KERNEL = '''\
"""The problem's own Model, the baseline of every speedup."""

from reference import Model


class ModelNew(Model):
    pass
'''
_COMPILED_KERNEL = """\
from reference import Model


class ModelNew(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.compile(dynamic=False)
"""
_PROMOTED = """\
from {package}.promoted import Promoted
from reference import BENCH

from . import kernel

# The device, dtype, shape and strides of each input, as they were verified.
_promoted = Promoted(BENCH, kernel, {forms!r})
ModelNew, custom_kernel = _promoted.model_class(), _promoted.custom_kernel
"""
_PROMOTED_NOTE = (
    "ModelNew is a Model that runs the kernel on its own weights. It does so only under torch.no_grad(), "
    "with the arguments of get_init_inputs(), in the mode that Model starts in, and on inputs of the device, "
    "dtypes, shapes and strides that were verified. Any other call goes to Model's own forward."
)


class KernelBenchProblem:
    checks_version = 3
    keeps_input = False  # Model may update an input in place

    def __init__(self, path: Path) -> None:
        """`path` is the file, or the folder that it was stored in."""
        self.locator = str(path)
        self.name, self.path = (path.name, path / STORED_FILE) if path.is_dir() else (path.stem, path)
        self._text = read_text(self.path)
        tree = parse(self._text, self.path)
        _require_names(self._text, tree, self.path)
        self._skipped = skipped_variations(tree, self.path.name, VARIATIONS)

    def digest(self, device_type: DeviceType) -> str:
        return hashlib.sha256(f"{_WEIGHTS_VERSION}\0{self._text}".encode()).hexdigest()[:12]

    def tests(self, device_type: DeviceType) -> Sequence[Case]:
        return [CASE]

    def benchmarks(self, device_type: DeviceType) -> Sequence[Case]:
        return [CASE]

    def robustness(self, device_type: DeviceType) -> Sequence[Case]:
        """No other strides or shapes: KernelBench promises a solution those of get_inputs."""
        names = (name for name in VARIATIONS if name not in self._skipped)
        return [replace(CASE, name=f"{CASE.name} ({name})", variation=name) for name in names]

    def notices(self, device_type: DeviceType) -> Sequence[str]:
        return ()

    def reference(self) -> Source:
        return Source({ENTRY_FILE: _REFERENCE_KERNEL})

    def compiled_reference(self) -> Source | None:
        return Source({ENTRY_FILE: _COMPILED_KERNEL})

    def seeds(self) -> Sequence[Seed]:
        return [Seed(REFERENCE_FILE, "reference", "The file's Model.", source=self.reference())]

    def support_files(self) -> Mapping[str, str]:
        modules = (each for each in (files(__name__) / "support").iterdir() if each.name.endswith(".py"))
        return {
            REFERENCE_FILE: self._text + _AS_REFERENCE.format(package=_SUPPORT),
            PROBLEM_ENTRY_FILE: _PROBLEM_ENTRY,
            **{f"{_SUPPORT}/{each.name}": each.read_text(encoding="utf-8") for each in modules},
        }

    def input_code(self) -> Sequence[Path]:
        return [Path(__file__).parents[1] / "folder" / "variations.py"]

    def entry(self, forms: Sequence[str]) -> Entry:
        # They may come from another machine, so only literals get through.
        text = _PROMOTED.format(package=_SUPPORT, forms=[ast.literal_eval(form) for form in forms])
        return Entry("_promoted.py", (ENTRY_CLASS, ENTRY_FUNCTION), {"_promoted.py": text}, [_PROMOTED_NOTE])

    def statement(self) -> tuple[str, Mapping[str, Any]]:
        return "problems/kernelbench.md", {"name": self.name, "text": self._text}

    def oracle(self, contract: Contract = "strict") -> Oracle:
        from harness.problems.kernelbench.oracle import KernelBenchOracle

        return KernelBenchOracle(self.task(), contract == "strict")

    def task(self) -> Task:
        """The file as the judge's folder of one module."""
        return Task(
            description="",
            files={REFERENCE_FILE: self._text + _AS_REFERENCE.format(package=f"{__name__}.support")},
            paths={REFERENCE_FILE: self.path},
            tests=(CASE.params,),
            benchmarks=(CASE.params,),
            ranking_by="geom",
            sized_for_gpus=False,
            function=Function("Model", "none", False, self._skipped),
        )

    def portable_files(self) -> dict[str, str]:
        return {STORED_FILE: self._text}


def is_stored_file(folder: Path) -> bool:
    return os.path.isfile(folder / STORED_FILE) and not os.path.exists(folder / TASK_FILE)  # noqa: PTH110, PTH113


def _require_names(text: str, tree: ast.Module, path: Path) -> None:
    if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
        return
    symbols = symtable.symtable(text, str(path), "exec").get_symbols()
    defined = {symbol.get_name() for symbol in symbols if symbol.is_local()}
    if missing := [name for name in NAMES if name not in defined]:
        remedy = (
            "It is a solution: pass it as the candidate, and its problem's file as --problem."
            if ENTRY_CLASS in defined
            else "For a function of your own, `harness init` makes a problem."
        )
        raise UsageError(
            "bad_problem",
            f"{path} does not define {' or '.join(missing)}. A KernelBench file has {', '.join(NAMES)}. "
            + remedy,
        )
