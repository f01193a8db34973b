"""What a promoted file offers: `qr` and `qr_list`, around the kernel."""

import ast
from collections.abc import Sequence
from importlib.resources import files

from harness.core.bundle import Entry
from harness.core.sources import ENTRY_FUNCTION
from harness.problems.standalone import standalone_text

_ENTRY = """\
from pathlib import Path

from ._qr import custom_op, digest, drop_in, verified
from .kernel import custom_kernel

# The batch, rows and columns of the cases that were verified.
SHAPES = [
{shapes}]

_kernel = verified.VerifiedKernel(custom_kernel, {architecture!r}, SHAPES)
_operator = custom_op.register("qr_" + digest.folder_digest(Path(__file__).parent), _kernel)
_functions = drop_in.DropIn(_operator, {device_type!r})
qr, qr_list = _functions.qr, _functions.qr_list
"""


def drop_in_entry(forms: Sequence[str]) -> Entry:
    """Each form is the text of (architecture, batch, rows, columns)."""
    # They may come from another machine, so only literals get through.
    literals = [ast.literal_eval(form) for form in forms]
    architecture = literals[0][0] if literals else ""
    shapes = sorted(literal[1:] for literal in literals)
    text = _ENTRY.format(
        shapes="".join(f"    {shape!r},\n" for shape in shapes),
        architecture=architecture,
        device_type="cpu" if architecture == "cpu" else "cuda",
    )
    modules = {
        f"_qr/{path.name}": path.read_text(encoding="utf-8")
        for path in sorted((files(__package__) / "standalone").iterdir(), key=str)
        if path.name.endswith(".py")
    }
    modules["_qr/digest.py"] = standalone_text("digest.py")
    note = (
        'qr(A, mode="reduced") stands in for torch.linalg.qr, and qr_list(matrices) batches those of equal '
        f"shape. They use the kernel for float32 on {architecture or 'no device'}, in the modes reduced and "
        f"r, for matrices that fit in {', '.join(_largest(shapes)) or 'no size'}. The rest goes to torch."
    )
    return Entry("_promoted.py", (ENTRY_FUNCTION, "qr", "qr_list"), {"_promoted.py": text, **modules}, [note])


def _largest(shapes: Sequence[tuple[int, int, int]]) -> list[str]:
    sizes = {(m, n) for _, m, n in shapes}
    return [
        f"{m}x{n}"
        for m, n in sorted(sizes, reverse=True)
        if not any(m <= rows and n <= columns for rows, columns in sizes - {(m, n)})
    ]
