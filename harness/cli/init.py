"""The command that starts a new problem."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import Json, emit

_BY_DTYPE = "By default, one that suits the dtype."


def init(
    ctx: typer.Context,
    function: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="A function of tensors.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The new folder. By default NAME_problem.")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="SHAPES",
            help="One case: a shape for each argument, as in 64x512,512. Repeatable. By default 1024x1024.",
        ),
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="NAME", help="float32, float16, bfloat16 or float64.")
    ] = "float32",
    rtol: Annotated[float | None, typer.Option(help=f"Relative tolerance. {_BY_DTYPE}")] = None,
    atol: Annotated[float | None, typer.Option(help=f"Absolute tolerance. {_BY_DTYPE}")] = None,
    as_json: Json = False,
) -> None:
    """Start a problem folder from a PyTorch function."""
    from harness.problems.scaffold import create_problem

    folder = folder or Path(f"{function.rpartition(':')[2]}_problem")
    files = create_problem(function, folder, shapes or (), dtype, rtol, atol)
    where = shlex.quote(str(folder.absolute()))
    emit(
        as_json,
        {"path": str(folder.absolute()), "files": [file.name for file in files]},
        f"Wrote {', '.join(file.name for file in files)} to {folder}.\n"
        "The inputs are N(0, 1). Check them and the tolerances in reference.py, then run:\n\n"
        f"  harness evaluate {where}/submission.py --problem {where}\n"
        f"  harness search --problem {where}",
    )
