"""Recognises a folder that `harness init` wrote, from its source alone."""

import ast
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.errors import UsageError
from harness.problems.folder.robustness import SHRINKING, VARIATIONS

ORIGINAL_FILE = "original.py"
# For the one of rtol and atol that is not given. Older folders hold these where neither was.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The lower precisions that a kernel may be allowed inside: the size of a rounding, and the smallest step.
PRECISIONS = {"tf32": (2.0**-10, 0.0), "float16": (2.0**-10, 2.0**-24), "bfloat16": (2.0**-7, 0.0)}
AUTOCASTS = ("bfloat16", "float16")

PLAIN_CALL = """\
def ref_kernel(data):
    return function(*data)
"""
_OLDER_CHECKER = """\
def check_implementation(data, output):
    try:
        torch.testing.assert_close(output, ref_kernel(data), rtol=RTOL, atol=ATOL)
    except AssertionError as mismatch:
        return False, str(mismatch)
    return True, ""
"""


@dataclass(frozen=True)
class Function:
    name: str  # in original.py
    checker: Literal["none", "older", "own"]  # "older" is the one that init used to write, unedited
    takes_data_as_arguments: bool  # ref_kernel does nothing but call it
    skipped: tuple[str, ...]  # the variations that the user has ruled out
    backward: bool = False  # gradients are checked and timed too
    autocast: str | None = None
    # Of a recorded call: how its data is made from arguments and attributes.
    signature: Mapping[str, Any] = field(default_factory=dict)

    @property
    def runs_as_step(self) -> bool:
        return self.backward or bool(self.autocast)

    @property
    def is_module(self) -> bool:
        return "parts" in self.signature

    @property
    def is_measured(self) -> bool:
        return self.checker != "own"


def find_function(reference: ast.Module, files: Mapping[str, str]) -> Function | None:
    names = [
        alias.name
        for node in reference.body
        if isinstance(node, ast.ImportFrom) and f"{node.module}.py" == ORIGINAL_FILE
        for alias in node.names
        if alias.asname == "function"
    ]
    if not names or ORIGINAL_FILE not in files:
        return None
    checker = _last_mention(reference, "check_implementation")
    function = Function(
        names[-1],
        "none" if checker is None else "older" if _reads_as(checker, _OLDER_CHECKER) else "own",
        _reads_as(_last_mention(reference, "ref_kernel"), PLAIN_CALL),
        skipped_variations(reference, "reference.py", VARIATIONS),
        _literal(reference, "BACKWARD", False, lambda value: isinstance(value, bool), "True or False"),
        _literal(
            reference, "AUTOCAST", None, (None, *AUTOCASTS).__contains__, 'None, "bfloat16" or "float16"'
        ),
        _literal(reference, "SIGNATURE", {}, lambda value: isinstance(value, dict), "as it was written"),
    )
    if function.runs_as_step and not function.is_measured:
        raise UsageError(
            "bad_problem",
            "reference.py: `BACKWARD` and `AUTOCAST` need the measured check. Remove check_implementation.",
        )
    return function


def _literal(module: ast.Module, name: str, default: Any, fits: Callable[[Any], bool], due: str) -> Any:
    node = _last_mention(module, name)
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return default
    with suppress(ValueError, TypeError):
        if fits(value := ast.literal_eval(node.value)):
            return value
    raise UsageError("bad_problem", f"reference.py: `{name}` must be {due}.")


def _last_mention(module: ast.Module, name: str) -> ast.stmt | None:
    """The last top-level statement that binds this name."""

    def binds(node: ast.AST) -> bool:
        match node:
            case ast.FunctionDef(name=found) | ast.Name(id=found, ctx=ast.Store()):
                return found == name
            case ast.alias():
                return (node.asname or node.name) == name
        return False

    return next((node for node in reversed(module.body) if any(map(binds, ast.walk(node)))), None)


def _reads_as(node: ast.stmt | None, text: str) -> bool:
    return node is not None and ast.dump(node) == ast.dump(ast.parse(text).body[0])


def skipped_variations(module: ast.Module, file: str, known: Sequence[str]) -> tuple[str, ...]:
    match _last_mention(module, "SKIP"):
        case None:
            return ()
        case ast.Assign(value=ast.List(elts=items) | ast.Tuple(elts=items)):
            names = tuple(str(item.value) if isinstance(item, ast.Constant) else "" for item in items)
            if set(names) <= set(known):
                return SHRINKING + names if SHRINKING[0] in names else names
    raise UsageError(
        "bad_problem", f"{file}: `SKIP` must be a list of some of {', '.join(map(repr, known))}."
    )
