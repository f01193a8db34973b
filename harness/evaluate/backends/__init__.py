"""The places where candidates can run, by the name that `--backend` takes."""

from harness.errors import UsageError
from harness.evaluate.protocol import Backend, BackendOptions


def open_backend(name: str, options: BackendOptions) -> Backend:
    if name == "local":
        from harness.evaluate.local import LocalBackend

        return LocalBackend(options)
    raise UsageError("unknown_backend", f"There is no backend {name!r:.80}. Use local.")
