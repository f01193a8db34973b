"""The git archive: the only state that a search has."""

from harness.archive.store import Archive

__all__ = ["Archive"]
