"""The places where candidates can run, by the name that `--backend` takes."""

from collections.abc import Callable

from harness.errors import UsageError
from harness.evaluate.protocol import Backend, BackendOptions


def open_backend(
    name: str,
    options: BackendOptions,
    waiting: Callable[[str], None] = lambda notice: None,
    say: Callable[[str], None] = lambda notice: None,
) -> Backend:
    """While a backend has no device yet, it calls `waiting` with a notice again and again. That may raise.

    `say` is told once of anything that holds up its answers.
    """
    kind = name.partition("://")[0]
    if name == "local":
        from harness.evaluate.supervisor.local import LocalBackend

        return LocalBackend(options)
    if kind == "queue":
        from harness.evaluate.backends.queue.backend import QueueBackend

        return QueueBackend(name, options, waiting, say)
    if kind == "popcorn":
        from harness.evaluate.backends.popcorn import PopcornBackend

        return PopcornBackend(name, options)
    if kind in ("ssh", "ray", "modal"):
        from harness.evaluate.backends import modal, pool, ray, ssh

        if kind == "ssh":
            return pool.RemoteBackend(ssh.SshFleet(name), options)
        if kind == "ray":
            return pool.RemoteBackend(ray.RayFleet(name, options.device), options)
        return pool.RemoteBackend(modal.ModalFleet(name, options.device), options)
    raise UsageError(
        "unknown_backend",
        f"There is no backend {name!r:.80}. "
        "Use local, queue://DIR, ssh://HOST, ray, ray://ADDRESS, modal or popcorn.",
    )
