"""What a promoted file offers for a user's function or module: the kernel behind a guard."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from harness.core.bundle import Entry
from harness.core.sources import ENTRY_FUNCTION
from harness.problems.folder.function import Function
from harness.problems.standalone import standalone_text

_PACKAGE = "_promoted"
_ENTRY = """\
import original as _original
import reference as _reference

from .. import kernel as _kernel
from . import guard as _guarding

# The calls that were verified, as forms.py describes them.
_FORMS = [
{forms}]

_guard = _guarding.Guard(__name__.partition(".")[0], _kernel.custom_kernel, _FORMS, vars(_original))
custom_kernel = _guarding.guarded(_guard, _reference.ref_kernel)
operator, kernel_calls = _guard.operator, _guard.kernel_calls
"""
_BY_NAME = "{name} = _guarding.in_place_of(_guard, _original.{name}{signature})\n"
_APPLY = """
from . import swap as _swap

apply = _swap.applier(_guard, _swap.Module(**_reference.SIGNATURE))
"""


def guarded_entry(function: Function, forms: Sequence[str]) -> Entry:
    text = _ENTRY.format(forms="".join(f"    {form!r},\n" for form in forms))
    names, needed = [ENTRY_FUNCTION], ["guard.py", "forms.py", "custom_op.py", "digest.py"]
    if function.is_module:
        text += _APPLY
        names.append("apply")
        needed += ["swap.py", "fingerprints.py"]
    elif function.signature or function.takes_data_as_arguments:
        text += _BY_NAME.format(
            name=function.name, signature=", **_reference.SIGNATURE" * bool(function.signature)
        )
        names.append(function.name)
    texts = {"__init__.py": text, **{name: standalone_text(name) for name in needed}}
    note = (
        "The kernel runs only on these arguments, with the strides that were tested: "
        f"{'; '.join(_call_in_words(*json.loads(form)) for form in forms)}. "
        "Any other call goes to the original, as does one that needs other gradients or has another autocast."
    )
    return Entry(
        f"{_PACKAGE}/__init__.py",
        names,
        {f"{_PACKAGE}/{name}": each for name, each in texts.items()},
        [note],
        [name for name in ("operator", "kernel_calls") if name not in names],
    )


def _call_in_words(data: Any, output: Any, autocast: str | None, needs_gradient: list[bool], *_: Any) -> str:
    return _in_words(data, iter(needs_gradient)) + (f" under {autocast} autocast" if autocast else "")


def _in_words(node: Any, needs_gradient: Iterator[bool]) -> str:
    match node:
        case ["tensor", device, dtype, shape, _]:
            size = "x".join(map(str, shape)) or "scalar"
            return f"{dtype} {size} on {device}{' with gradient' * next(needs_gradient)}"
        case ["tuple" | "list" | "dict", items, *_]:
            return f"({', '.join(_in_words(each, needs_gradient) for each in items)})"
    return repr(node[-1])
