"""The events: a chain of commits whose messages hold them. Moving its ref is what stores a batch."""

import time
from collections.abc import Iterator, Sequence

from harness.archive.command import damaged
from harness.archive.entries import FORMAT, Entry, decode, newer_format
from harness.archive.objects import commit, tree_objects
from harness.archive.repository import Repository
from harness.history import History

REF = "refs/harness/events"
_FORMAT_TREE = tree_objects({"format": f"{FORMAT}\n"})


class Journal:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._head: str | None = None
        self.history = History()

    def refresh(self) -> None:
        head = self._repository.ref(REF)
        if head is not None and head != self._head:
            self.history.add([decode(line) for line in self._lines(head, self._head)])
            self._head = head

    def lines(self) -> Iterator[str]:
        return self._lines(self._head, None) if self._head else iter(())

    def append(self, entries: Sequence[Entry]) -> None:
        """Needs the repository's lock, and a refresh under it."""
        message = "Events\n\n" + "\n".join(entry.line for entry in entries)
        parents = [self._head] if self._head else []
        batch = commit(_FORMAT_TREE[-1].sha, parents, "harness", time.time(), message)
        self._repository.write([batch] if parents else [*_FORMAT_TREE, batch])
        self._repository.set_ref(REF, batch.sha)
        self.history.add(entry.event for entry in entries)
        self._head = batch.sha

    def _lines(self, head: str, since: str | None) -> Iterator[str]:
        for sha, tree, parent, body in self._repository.commits(head, since):
            if tree != _FORMAT_TREE[-1].sha:
                _, version = self._repository.read(f"{tree}:format")
                raise newer_format(self._repository.path, version.decode(errors="replace").strip())
            if parent != (since or ""):
                raise damaged(self._repository.path, f"{REF} was rewritten")
            since = sha
            yield from body.splitlines()
