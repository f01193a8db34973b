"""Modules that travel as text, into a worker or a promoted file. They import only torch and each other."""

from importlib.resources import files


def standalone_text(name: str) -> str:
    """Read as text: importing it would bring in torch."""
    return (files(__name__) / name).read_text(encoding="utf-8")
