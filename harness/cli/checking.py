"""The doctor command."""

from typing import Annotated

import typer

from harness.cli.common import (
    EVALUATION_FLAGS,
    MODEL_FLAGS,
    Json,
    emit,
    settings_of,
    with_flags,
    workspace_of,
)
from harness.cli.searching import PROPOSER_FLAGS
from harness.core.text import tell
from harness.views.tables import checks_view


@with_flags({"agent": PROPOSER_FLAGS["agent"]}, MODEL_FLAGS, EVALUATION_FLAGS)
def doctor(
    ctx: typer.Context,
    call: Annotated[
        bool, typer.Option("--call", help="Also send each model one small request with a tool call.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Try the device, compilers, confinement and model settings, and name the remedy for each."""
    from harness.lab.doctor import examine

    checks = examine(workspace_of(ctx), settings_of(ctx), call, tell)
    ok = all(check.ok or not check.required for check in checks)
    rows = [(check.name, check.ok, check.required, check.detail) for check in checks]
    emit(as_json, {"ok": ok, "checks": checks}, lambda: checks_view(rows))
    if not ok:
        raise typer.Exit(1)
