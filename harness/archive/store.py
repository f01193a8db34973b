"""Sources, attempts and events, stored in git. docs/archive.md describes the format."""

import dataclasses
import hashlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from harness.archive import copies
from harness.archive.command import damaged
from harness.archive.disk import reporting_faults
from harness.archive.entries import Entry, encode
from harness.archive.journal import Journal
from harness.archive.objects import FOLDER_MODE, attempt_commit, tree_objects
from harness.archive.repository import MAIN, Repository
from harness.errors import HarnessError, UsageError
from harness.events import Attempt, Event, Promotion
from harness.history import History
from harness.sources import Source


class Archive:
    """Any number of threads and processes may use one archive. What a method stores is on the disk."""

    def __init__(self, candidates_dir: Path) -> None:
        self._folder = candidates_dir.absolute()
        self.path = self._folder / "archive"
        self._mutex = threading.RLock()
        with reporting_faults(self._folder):
            self._repository = Repository(self.path)
            copies.hide_from_git(self._folder)
        self.site = self._repository.site
        self._journal = Journal(self._repository)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._mutex:
            self._repository.close()

    def history(self) -> History:
        """Always the same object, brought up to date with what any process has stored."""
        with self._mutex, reporting_faults(self._folder):
            self._journal.refresh()
            return self._journal.history

    def add_attempt(self, attempt: Attempt, source: Source) -> Attempt:
        """Returns the attempt as it was stored, with its site."""
        if attempt.source != source.id:
            raise ValueError(f"attempt {attempt.id} is of source {attempt.source}, not {source.id}")
        with self._writing() as history:
            if entries := self._new_entries([attempt]):
                objects = tree_objects(source.files)
                parents = [self._commit(parent) for parent in dict.fromkeys(attempt.parents)]
                commit = attempt_commit(attempt, objects[-1].sha, parents)
                self._repository.write([*objects, commit])
                self._repository.set_ref(_attempt_ref(attempt), commit.sha)
                if not history.rankings():
                    self._repository.set_ref(MAIN, commit.sha)
                copies.write_copy(self._folder, source, self._repository.drafts)
                self._journal.append(entries)
            return self._attempt(attempt.id)

    def append(self, *events: Event) -> None:
        """Stores all of the events or none. One that is stored already is passed over."""
        if any(isinstance(event, Attempt) for event in events):
            raise ValueError("an attempt is stored with its source, by add_attempt")
        with self._writing():
            if entries := self._new_entries(events):
                self._tag_promotions([entry.event for entry in entries])
                self._journal.append(entries)

    def source(self, id: str) -> Source:
        with self._mutex:
            attempts = self._journal.history.attempts(id) or self.history().attempts(id)
            if not attempts:
                raise UsageError(
                    "unknown_id", f"No candidate has the id {id!r}. `harness leaderboard --all` lists them."
                )
            source = Source(dict(self._files(f"{_attempt_ref(attempts[0])}^{{tree}}")))
        if source.id != id:
            raise damaged(self.path, f"the files of {id} have changed")
        return source

    def mark_best(self, ranking: str) -> None:
        """Points the ranking's branch, and `main`, at its leader."""
        with self._writing():
            self._mark_best(ranking)

    @contextmanager
    def _writing(self) -> Iterator[History]:
        with self._mutex, reporting_faults(self._folder), self._repository.locked():
            yield self.history()

    def _new_entries(self, events: Sequence[Event]) -> list[Entry]:
        new = {event.id: event for event in events if not self._journal.history.event(Event, event.id)}
        try:
            return [encode(dataclasses.replace(event, site=self.site)) for event in new.values()]
        except ValueError as error:
            raise HarnessError("bad_event", f"The archive cannot store this: {error}.") from None

    def _attempt(self, id: str) -> Attempt:
        attempt = self._journal.history.event(Attempt, id)
        if attempt is None:
            raise ValueError(f"the archive has no attempt {id!r}")
        return attempt

    def _commit(self, attempt_id: str) -> str:
        return self._repository.read(_attempt_ref(self._attempt(attempt_id)))[0]

    def _files(self, tree: str, folder: str = "") -> Iterator[tuple[str, str]]:
        for mode, name, sha in re.findall(rb"(?s)(\d+) ([^\0]+)\0(.{20})", self._repository.read(tree)[1]):
            if mode == FOLDER_MODE:
                yield from self._files(sha.hex(), f"{folder}{name.decode()}/")
            else:
                yield folder + name.decode(), self._repository.read(sha.hex())[1].decode()

    def _mark_best(self, ranking: str) -> None:
        history = self._journal.history
        leader = history.leader(ranking)
        sha = self._commit(history.attempts(leader.id)[0].id) if leader else None
        for ref in (_best_ref(ranking), MAIN) if leader else (_best_ref(ranking),):
            if self._repository.ref(ref) != sha:
                self._repository.set_ref(ref, sha)

    def _tag_promotions(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Promotion) and (attempts := self._journal.history.attempts(event.source)):
                tag = f"refs/tags/promoted/{event.source}-{event.id}"
                self._repository.set_ref(tag, self._commit(attempts[0].id))


def _attempt_ref(attempt: Attempt) -> str:
    return f"refs/heads/attempt/{attempt.source}-{attempt.id}"


def _best_ref(ranking: str) -> str:
    """A ranking's name may hold anything, and a ref's may not. The digest keeps similar names apart."""
    words = re.sub(r"[^a-z0-9_]+", "-", ranking.lower())[:100].strip("-")
    digest = hashlib.sha256(ranking.encode(errors="surrogatepass")).hexdigest()[:4]
    return f"refs/heads/best/{words}-{digest}"
