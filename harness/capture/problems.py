"""Makes problem folders from calls that really occur: in a script, or on an example."""

import ast
import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness.capture.process import DEFAULT_TIMEOUT, Script, run_job
from harness.errors import UsageError
from harness.problems import scaffold
from harness.problems.folder import REFERENCE_KERNEL, SEED_FILE
from harness.problems.folder.function import ORIGINAL_FILE
from harness.problems.folder.robustness import SHAPES
from harness.problems.folder.task import REFERENCE_FILE, TASK_FILE, parse, read_text
from harness.problems.standalone import standalone_text

# task.yml does not list it, so no prompt and no export holds the script's path or arguments.
CAPTURE_FILE = "capture.json"
_DRAWING_FILE = "drawing.py"

_REFERENCE = '''\
"""The problem's inputs and baseline, from recorded calls of {target}."""

import torch

from drawing import {drawn}
from original import {function} as function

{constants}
# Verification also scales and shifts the inputs. Add any way that your data rules out, such as "negated".
SKIP = {skipped}

INPUTS = {{
{inputs}}}
# How the promoted file makes the data from a call.
SIGNATURE = {{
{signature}}}


def generate_input(inputs, seed):
    return draw(INPUTS[inputs], seed)


def ref_kernel(data):
    return {call}
'''


@dataclass(frozen=True)
class Captured:
    """What a promotion needs to try the kernel in the script."""

    script: Script
    steps: int
    function: str | None  # the target, unless that is a module
    share: float  # of a step


def capture(
    script: Script,
    steps: int,
    functions: Sequence[str],
    target: str | None,
    folder: Path | None,
    constants: scaffold.Constants,
) -> dict[str, Any]:
    """The ranking, and with a target the problem that was written."""
    if folder:
        scaffold.require_free(folder)
    # Compiled code hides its modules.
    found: dict[str, Any] = script.run(
        "capture", {"TORCHDYNAMO_DISABLE": "1"}, target=target, functions=list(functions), steps=steps
    )
    if not (folder and (recorded := found.pop("problem", None))):
        return found
    share, calls = recorded["share"], dict(zip(recorded["cases"], recorded["calls"], strict=True))
    captured = Captured(script, steps, None if recorded["is_module"] else recorded["target"], share)
    often = "; ".join(f"{count:g} of inputs={case}" for case, count in calls.items())
    files = problem_files(recorded, constants, f"Calls in each step of the user's program: {often}.")
    scaffold.write_folder(folder, {**files, CAPTURE_FILE: json.dumps(asdict(captured), indent=2) + "\n"})
    notices = check(folder, recorded["device"])
    if recorded["backward"] and found["step"] == "call":
        notices.append(
            "The script runs no backward, but it tracks gradients, so kernels need one. If it only infers, "
            "run it under torch.no_grad(), and capture it again."
        )
    if recorded["shapes_vary"]:
        notices.append(
            "Its shapes or plain values change from step to step, and a kernel runs only on those of the "
            "cases. Pad or bucket its inputs, or raise --steps until all occur."
        )
    if recorded["calls_left_out"]:
        notices.append(
            f"Of its calls in a step, the cases leave out {recorded['calls_left_out']:g}. Those have other "
            "shapes or arguments, or are an evaluation's."
        )
    return found | {
        "target": recorded["target"],
        "path": str(folder.absolute()),
        "files": [*files, CAPTURE_FILE],
        "cases": [{"name": f"inputs={case}", "calls": count} for case, count in calls.items()],
        "backward": recorded["backward"],
        "autocast": recorded["autocast"],
        "share": share,
        "speedup_at_most": 1 / (1 - share) if share < 0.999 else None,
        "notices": notices,
    }


def read_capture(folder: Path) -> Captured | None:
    """`folder` is a problem's locator. A built-in problem's is a bare name."""
    if not (folder.is_absolute() and (path := folder / CAPTURE_FILE).is_file()):
        return None
    try:
        table = json.loads(read_text(path))
        return Captured(**{**table, "script": Script(**table["script"])})
    except (ValueError, TypeError, KeyError):
        raise UsageError(
            "bad_problem", f"{path} is not as `harness capture` wrote it. Capture again."
        ) from None


def needs_recording(target: str) -> bool:
    """Whether FILE.py:NAME is a module or makes one, going by its source."""
    path, name = scaffold.split_place(target)
    for node in reversed(parse(read_text(path), path).body):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return not any(isinstance(each, ast.arg) for each in ast.walk(node.args))
        if isinstance(node, ast.ClassDef) and node.name == name:
            return True
        if isinstance(node, ast.Assign | ast.AnnAssign) and any(
            isinstance(each, ast.Name) and each.id == name for each in ast.walk(node)
        ):
            return True
    return False


def create_from_examples(
    target: str, folder: Path, makers: Sequence[str], shapes: Sequence[str], constants: scaffold.Constants
) -> tuple[list[str], str]:
    """Its files, and the type of device that the examples are on."""
    for place in (target, *makers):
        path, _ = scaffold.split_place(place)
        parse(read_text(path), path)
    if not (makers or shapes):
        raise UsageError(
            "bad_function",
            f"Say what {target} is called with: --example FILE.py:MAKER, or --shape for floats.",
        )
    scaffold.require_free(folder)
    order = {
        "job": "examples",
        "target": target,
        "makers": list(makers),
        "shapes": [",".join(scaffold.read_shapes(each)) for each in shapes],
        "dtype": constants.dtype,
        "backward": constants.backward,
        "autocast": constants.autocast,
    }
    recorded = _run_in_time(order, f"Importing and calling {target}")
    files = problem_files(recorded, constants, "")
    scaffold.write_folder(folder, files)
    return list(files), recorded["device"]


def check(folder: Path, device: str | None) -> list[str]:
    """Runs the problem as the judge will at its start, and returns the notices. The folder stays."""
    try:
        order = {"job": "check", "folder": str(folder.absolute()), "device": device}
        return list(_run_in_time(order, "Running it"))
    except UsageError as error:
        raise UsageError(error.code, f"Wrote {folder}, but it does not work yet. {error.message}") from None


def _run_in_time(order: dict[str, Any], what: str) -> Any:
    try:
        return run_job(order, DEFAULT_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise UsageError(
            "script_timeout",
            f"{what} took over {DEFAULT_TIMEOUT:g} s. Use smaller inputs, and keep a file's own work under "
            '`if __name__ == "__main__":`.',
        ) from None


def problem_files(recorded: dict[str, Any], constants: scaffold.Constants, remark: str) -> dict[str, str]:
    lines = replace(constants, **{name: recorded[name] for name in ("dtype", "backward", "autocast")}).lines()
    support = {
        REFERENCE_FILE: _REFERENCE.format(**recorded, constants=lines, skipped=json.dumps(SHAPES)),
        ORIGINAL_FILE: recorded["original"],
        _DRAWING_FILE: standalone_text(_DRAWING_FILE),
    }
    items = ", ".join(re.sub(r"[^\w.]", "_", name) for name in recorded["items"])
    description = f"Compute {recorded['target']}, as {ORIGINAL_FILE} does, on `data` = ({items}).\n\n{remark}"
    task = scaffold.task_text(description, list(support), "inputs", recorded["cases"])
    return {TASK_FILE: task, SEED_FILE: REFERENCE_KERNEL, **support}
