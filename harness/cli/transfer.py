"""Commands that move an archive between machines."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import Json, archive_of, emit, spare_kernel
from harness.views.terminal import candidates

File = Annotated[Path, typer.Argument(metavar="FILE")]


def export(ctx: typer.Context, file: File, as_json: Json = False) -> None:
    """Write the whole archive as one file."""
    spare_kernel(file, "An export is the whole archive")
    with archive_of(ctx) as archive:
        count = archive.export(file)
    emit(
        as_json,
        {"candidates": count, "path": str(file.absolute())},
        f"Exported {candidates(count)} to {file}.",
    )


def import_(ctx: typer.Context, file: File, as_json: Json = False) -> None:
    """Merge an exported archive into this one. It can be repeated."""
    with archive_of(ctx) as archive:
        before = len(archive.history().sources())
        count = archive.merge(file)
    added = count - before
    emit(
        as_json,
        {"candidates": count, "added": added},
        f"Added {candidates(added)}. The archive holds {count}.",
    )
