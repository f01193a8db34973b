"""A problem folder: one of GPU Mode's as it is, or one that `harness init` wrote."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.core.bundle import Entry
from harness.core.records import Contract, DeviceType
from harness.core.sources import ENTRY_FILE, PROBLEM_ENTRY_FILE, Source
from harness.problems.folder.function import Function
from harness.problems.folder.promoted import guarded_entry
from harness.problems.folder.robustness import further_draws, varied
from harness.problems.folder.task import REFERENCE_FILE, TASK_FILE, Params, read_task, read_text
from harness.problems.protocol import Case, Oracle, Seed
from harness.problems.standalone import standalone_text

SEED_FILE = "submission.py"
# The most that a CPU is given from a folder sized for GPUs: n, and batch × n³.
CPU_SIDE = 128
CPU_WORK = 2**23

REFERENCE_KERNEL = '''\
"""The problem's own reference, the baseline of every speedup."""

from reference import ref_kernel


def custom_kernel(data):
    return ref_kernel(data)
'''
_COMPILED_KERNEL = """\
import torch

from reference import ref_kernel

# Each case gets code for its own shapes. Past the usual limit of 8, the rest would not be compiled.
torch._dynamo.config.recompile_limit = 256
custom_kernel = torch.compile(ref_kernel, dynamic=False)
"""


class FolderProblem:
    checks_version = 3
    keeps_input = False  # an input may hold the output's buffer, or state that the reference updates

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self.locator = str(folder)
        self._task = read_task(folder)

    @property
    def function(self) -> Function | None:
        return self._task.function

    def digest(self, device_type: DeviceType) -> str:
        # The tolerances are somewhere in the code, so any change to it counts.
        cases = [case.params for case in (*self.tests(device_type), *self.benchmarks(device_type))]
        return hashlib.sha256(json.dumps([cases, self._task.files], sort_keys=True).encode()).hexdigest()[:12]

    def tests(self, device_type: DeviceType) -> Sequence[Case]:
        return _cases(self._fitted(self._task.tests, device_type))

    def benchmarks(self, device_type: DeviceType) -> Sequence[Case]:
        return _cases(self._fitted(self._task.benchmarks, device_type))

    def robustness(self, device_type: DeviceType) -> Sequence[Case]:
        timed = self.benchmarks(device_type)
        cases = _cases(case.params for case in (*self.tests(device_type), *timed))
        if self.function and self.function.is_measured:
            return varied(cases, timed, self.function.skipped)
        return further_draws(cases)

    def notices(self, device_type: DeviceType) -> Sequence[str]:
        task, notices = self._task, []
        listed = task.tests + task.benchmarks
        if self._fitted(listed, device_type) != listed:
            notices.append(
                f"{self.name} is sized for a GPU. On the CPU its cases are cut to n ≤ {CPU_SIDE} and "
                f"batch × n³ ≤ {CPU_WORK:,}, which leaves {len(self.tests(device_type))} distinct tests of "
                f"{len(task.tests)} and {len(self.benchmarks(device_type))} timed cases of "
                f"{len(task.benchmarks)}."
            )
        if task.ranking_by != "geom" and len(task.benchmarks) > 1:
            notices.append(
                f"{self.name} has ranking_by {task.ranking_by!r:.20}, but the score here is always the "
                "geometric mean of all timed cases."
            )
        return notices

    def reference(self) -> Source:
        return Source({ENTRY_FILE: REFERENCE_KERNEL})

    def compiled_reference(self) -> Source | None:
        return Source({ENTRY_FILE: _COMPILED_KERNEL})

    def seeds(self) -> Sequence[Seed]:
        seeds = [Seed(REFERENCE_FILE, "reference", "The folder's ref_kernel.", source=self.reference())]
        if (self.folder / SEED_FILE).exists():
            source = Source({ENTRY_FILE: read_text(self.folder / SEED_FILE)})
            if source.id != self.reference().id:
                seeds.append(Seed(SEED_FILE, "submission", f"The folder's {SEED_FILE}.", source=source))
        return seeds

    def support_files(self) -> Mapping[str, str]:
        if self.function and self.function.runs_as_step:
            return {**self._task.files, PROBLEM_ENTRY_FILE: standalone_text("calling.py")}
        return self._task.files

    def input_code(self) -> Sequence[Path]:
        return [Path(__file__).with_name("variations.py")] if self.function else []

    def entry(self, forms: Sequence[str]) -> Entry:
        return guarded_entry(self.function, forms) if self.function and forms else Entry()

    def statement(self) -> tuple[str, Mapping[str, Any]]:
        variables = {
            "name": self.name,
            "description": self._task.description,
            "files": self._task.files,
            "measured": bool(self.function and self.function.is_measured),
            "backward": bool(self.function and self.function.backward),
            "autocast": self.function and self.function.autocast,
            "recorded": bool(self.function and self.function.signature),
        }
        return "problems/folder.md", variables

    def oracle(self, contract: Contract = "strict") -> Oracle:
        from harness.problems.folder.checker_oracle import CheckerOracle
        from harness.problems.folder.function_oracle import FunctionOracle

        function, strict = self.function, contract == "strict"
        if function and function.is_measured and (strict or function.checker == "none"):
            return FunctionOracle(self._task, strict)
        return CheckerOracle(self._task, strict)

    def portable_files(self) -> dict[str, str]:
        """The same problem as one flat folder, for another machine: `files` may point outside this one."""
        task = self._task
        table = {
            "description": task.description,
            "files": [{"name": name, "source": name} for name in task.files],
            "config": {"main": None},
            "tests": task.tests,
            "benchmarks": task.benchmarks,
            "ranking_by": task.ranking_by,
            "gpus": task.sized_for_gpus,
        }
        return {**task.files, TASK_FILE: yaml.safe_dump(table, sort_keys=False)}

    def _fitted(self, listed: tuple[Params, ...], device_type: DeviceType) -> tuple[Params, ...]:
        if device_type != "cpu" or not self._task.sized_for_gpus:
            return listed
        return tuple(map(_cut_down, listed))


def _cut_down(params: Params) -> Params:
    batch, n = params.get("batch"), params.get("n")
    if not (isinstance(batch, int) and isinstance(n, int) and n > 0):
        return params
    n = min(n, CPU_SIDE)
    return {**params, "batch": min(batch, CPU_WORK // n**3), "n": n}


def _cases(listed: Iterable[Params]) -> list[Case]:
    """The harness draws every seed afresh, so entries that differ only in theirs are one case."""
    cases: dict[str, Case] = {}
    for params in listed:
        words = (f"{key}={_spell(value)}" for key, value in params.items() if key != "seed")
        name = " ".join(words) or "default"
        cases.setdefault(name, Case(name, {**params, "seed": 0} if "seed" in params else params))
    return list(cases.values())


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
