"""The events: a chain of commits whose messages hold them. Moving its ref is what stores a batch."""

import gc
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from harness.archive import remotes, repair
from harness.archive.command import Damaged
from harness.archive.disk import warn
from harness.archive.entries import FORMAT, StoredEvent, decode, encode, from_data, newer_format, parse_line
from harness.archive.index import Index, Segment, unpickle
from harness.archive.objects import Commit, tree_objects
from harness.archive.repository import EVENTS_REF, MAIN, Repository
from harness.core.events import Event
from harness.core.garbage import collection_paused
from harness.errors import HarnessError
from harness.results.history import History

EVENTS_PER_SEGMENT = 1000
EVENTS_PER_COMMIT = 1000
_FORMAT_TREE = tree_objects({"format": f"{FORMAT}\n"})

Batch = tuple[str, list[Event]]  # a commit and its events


class EventLog:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._index = Index(repository.own_dir / "index")
        self._head: str | None = None
        self._indexed: str | None = None
        self._unindexed: list[Batch] = []
        self._mutex = threading.Lock()
        self._is_held = False
        self._rescued: list[str] | None = None  # the lines that could be read, while the chain is broken
        self._broken_head: str | None = None
        self.damage = self._why = ""
        self.history = History(site=repository.site)

    def refresh(self) -> None:
        with self._mutex:
            if not self._is_held:
                self._catch_up()

    @contextmanager
    def held(self) -> Iterator[None]:
        """For a writer with the repository's lock. Nobody else can store then, so readers need not wait."""
        with self._mutex:
            self._catch_up()
            self._is_held = True
        try:
            if self._rescued is not None:
                self.mend()
            yield
        finally:
            self._is_held = False

    def _catch_up(self) -> None:
        # The index is read before the ref, so that it cannot be ahead of it.
        is_first = self._head is None and self._rescued is None
        segments = list(self._index.segments()) if is_first else []
        head = self._stored_head()
        if self._rescued is not None:
            if head == self._broken_head:
                return
        elif head == self._head and (head or not self._was_written_to()):
            return
        with collection_paused():
            try:
                if head is None:
                    raise Damaged(self._repository.path, f"{EVENTS_REF} is gone")
                self._follow(head, segments)
            except Damaged as error:
                self._load(segments)
                self._rescue(head, error.why)

    def _stored_head(self) -> str | None:
        with suppress(Damaged):
            return self._repository.ref(EVENTS_REF)
        return None

    def _was_written_to(self) -> bool:
        """`main` is set just before the first event. A clone has it sooner, and no events of its own."""
        git_dir = self._repository.git_dir
        has_refs = any((git_dir / name).exists() for name in (MAIN, "packed-refs"))
        has_events_branch = (git_dir / "refs/heads/events" / self._repository.site).exists()
        return has_events_branch or (has_refs and not remotes.fetched(self._repository))

    def _follow(self, head: str, segments: list[Segment]) -> None:
        since = segments[-1].end if segments else self._head
        try:
            batches = self._read(head, since)
        except Damaged:
            if since is None:
                raise
            # It may be another chain, as after restoring a backup or mending this one.
            segments, batches = [], self._read(head, None)
            ids = {event.id for _, events in batches for event in events}
            if any(event.id not in ids for event in self.history.arrivals(0)):
                raise self._unreadable(f"{EVENTS_REF} was rewritten") from None
            self._start_afresh()
        self._load(segments)
        self._advance(batches)
        self._rescued, self.damage = None, ""

    def _load(self, segments: list[Segment]) -> None:
        for segment in segments:
            for kind, data in segment.pickles.items():
                self.history.add_later(kind, partial(unpickle, data))
            self._head = self._indexed = segment.end
        if segments:
            gc.freeze()  # events live as long as the process, and each pass over them would cost dearly

    def _start_afresh(self) -> None:
        self._index.discard()
        self._head = self._indexed = None
        self._unindexed = []

    def _rescue(self, head: str | None, why: str) -> None:
        """Gathers the events from every commit that can be read, and from the index."""
        repository, lines = self._repository, {}
        others: set[str] = set()
        for name, sha in remotes.fetched(repository).items():
            with suppress(Damaged):
                if not name.endswith(f"/{repository.site}"):
                    others.update(commit for commit, *_ in repository.commits(sha, None))
        for commit in repository.all_commits():
            if commit.data.startswith(f"tree {_FORMAT_TREE[-1].sha}".encode()) and commit.sha not in others:
                for line in commit.data.decode(errors="replace").partition("\n\nEvents\n\n")[2].splitlines():
                    with suppress(ValueError):
                        entry = from_data(parse_line(line))
                        lines[entry.event.id] = entry.line
                        self.history.add([entry.event])
        for event in self.history.arrivals(0):
            if event.id not in lines and type(event) is not Event:
                lines[event.id] = encode(event).line
        self._rescued, self._broken_head = list(lines.values()), head
        # It is no damage if the very first write was cut short, or was under way.
        if head or (lines and self._stored_head() is None):
            damage = f"its log of events is broken ({why}), and {len(lines):,} events were rescued"
            if damage != self.damage:
                warn(Damaged(repository.path, damage).message)
            self.damage, self._why = damage, why

    def mend(self) -> None:
        """Only while it is `held`. Clears damaged files away, and replaces a broken chain by a new one."""
        repair.set_aside(self._repository)
        self._repository.write(_FORMAT_TREE)
        if self._rescued is None:
            return
        self._rescue(self._broken_head, self._why)  # a damaged pack may just have given up more
        lines = self._rescued
        self._start_afresh()
        remotes.forget_merged(self._repository)  # what was lost may have come from there
        if lines:
            self.append([StoredEvent(line, decode(line)) for line in lines])
        self._rescued, self.damage = None, ""

    def lines(self) -> list[str]:
        """Every event as it was stored. This reads the whole chain, and so finds any damage to it."""
        with self._mutex:
            if self._rescued is None:
                try:
                    commits = self._commits(self._head, None) if self._head else ()
                    return [line for _, lines in commits for line in lines]
                except Damaged as error:
                    self._rescue(self._head, error.why)
            return list(self._rescued or ())

    def fetched_lines(self, head: str, since: str | None) -> Iterator[str]:
        """The events of another archive's log."""
        try:
            commits = list(self._commits(head, since))
        except Damaged:
            commits = list(self._commits(head, None))  # its owner has mended it, or restored a backup
        return (line for _, lines in commits for line in lines)

    def append(self, entries: Sequence[StoredEvent]) -> None:
        """Only while the event log is `held`."""
        head = self._head
        if head is None:
            self._repository.write(_FORMAT_TREE)
        batches = []
        for start in range(0, len(entries), EVENTS_PER_COMMIT):
            some = entries[start : start + EVENTS_PER_COMMIT]
            message = "Events\n\n" + "\n".join(entry.line for entry in some)
            stored = Commit(
                _FORMAT_TREE[-1].sha, [head] if head else [], "harness", time.time(), message
            ).object
            self._repository.write([stored])
            head = stored.sha
            batches.append((head, [entry.event for entry in some]))
        self._repository.set_ref(EVENTS_REF, batches[-1][0])
        self._advance(batches)
        remotes.prepare_for_pushing(self._repository)

    def unpack_ref(self) -> None:
        """After packing, so that a refresh is again the reading of one small file."""
        if self._head:
            self._repository.set_ref(EVENTS_REF, self._head)

    def _advance(self, batches: list[Batch]) -> None:
        if not batches:
            return
        self.history.add(event for _, events in batches for event in events)
        self._head = batches[-1][0]
        self._unindexed += batches
        if sum(len(events) for _, events in self._unindexed) >= EVENTS_PER_SEGMENT:
            events = (event for _, events in self._unindexed for event in events)
            end = self._index.save(self._indexed, self._head, events)
            commits = [sha for sha, _ in self._unindexed]
            if end in commits:  # else another process is ahead of us, and we catch up later
                self._indexed, self._unindexed = end, self._unindexed[commits.index(end) + 1 :]

    def _read(self, head: str, since: str | None) -> list[Batch]:
        try:
            return [(sha, [decode(line) for line in lines]) for sha, lines in self._commits(head, since)]
        except ValueError as error:
            raise self._unreadable(f"it holds a bad event: {error}") from None

    def _unreadable(self, why: str) -> HarnessError:
        """Not for the rescue, which would write the log again without what somebody put there."""
        return HarnessError(
            "archive_damaged", f"The archive at {self._repository.path} cannot be used: {why}."
        )

    def _commits(self, head: str, since: str | None) -> Iterator[tuple[str, list[str]]]:
        for sha, tree, parent, body in self._repository.commits(head, since) if head != since else ():
            if tree != _FORMAT_TREE[-1].sha:
                version = self._repository.read(f"{tree}:format").data
                raise newer_format(self._repository.path, version.decode(errors="replace").strip())
            if parent != (since or ""):
                break
            since = sha
            yield sha, body.splitlines()
        if since != head:
            raise Damaged(self._repository.path, f"{EVENTS_REF} was rewritten")
