"""Reads an exported file, and trusts nothing in it."""

import lzma
import pickle
from collections.abc import Container, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import IO, Any

from harness.archive.entries import FORMAT, SOURCE_ID, StoredEvent, from_data, newer_format, parse_line
from harness.archive.transfer import deltas
from harness.archive.transfer.exporting import NAME
from harness.core.events import Attempt
from harness.core.garbage import collection_paused
from harness.core.sources import MAX_BYTES, Source, check_name
from harness.errors import HarnessError, UsageError

MAX_FILE_BYTES = 250_000_000
MAX_UNPACKED_BYTES = 1_000_000_000
MAX_LINE_BYTES = 16_000_000
MAX_EVENTS = 2_000_000
MAX_CANDIDATES = 100_000
MAX_SOURCE_CHARACTERS = 5_000_000_000  # of all candidates together


def refusal(file: Path, why: object) -> UsageError:
    return UsageError(
        "bad_archive",
        f"{file} cannot be imported: {str(why).rstrip('.')}. Nothing was changed. "
        "Make the file again with `harness export`.",
    )


class Incoming:
    """The checked content of a file. Sources wait in `spool`, as together they may not fit in memory."""

    def __init__(self, file: Path, spool: IO[bytes], lines: Iterable[str] | None = None) -> None:
        """With `lines`, which a fetch has brought, `file` only says where they are from."""
        self.entries: dict[str, StoredEvent] = {}
        self.file = file
        self.site: str | None = None  # whose export it says it is; earlier releases did not say
        self._absent_parents: set[str] = set()
        self._spool = spool
        self._offsets: dict[str, int] = {}
        self._deltas: dict[str, tuple[str | None, dict[str, deltas.Delta]]] = {}
        self._lengths: dict[str | None, dict[str, int]] = {None: {}}
        self._characters = 0
        try:
            with collection_paused():
                self._read(_lines(file) if lines is None else map(str.encode, lines))
            self.attempts = self._checked_attempts()
            self._expand()
        except ValueError as error:
            raise refusal(file, error) from None

    def has_source(self, id: str) -> bool:
        return id in self._offsets

    def source(self, id: str) -> Source:
        self._spool.seek(self._offsets[id])
        source: Source = pickle.load(self._spool)
        return source

    def _read(self, lines: Iterator[bytes]) -> None:
        header = parse_line(next(lines, b"{}"))
        _check_header(self.file, header)
        if isinstance(site := header.get("site"), str):
            self.site = site
        if isinstance(absent := header.get("absent_parents"), list):
            self._absent_parents.update(map(str, absent))
        for number, line in enumerate(lines, start=2):
            try:
                data = parse_line(line)
                if "kind" in data:
                    self._add_event(from_data(data))
                else:
                    self._add_source(data)
            except (ValueError, UsageError) as error:
                raise ValueError(f"line {number}: {error}") from None

    def _add_event(self, entry: StoredEvent) -> None:
        if self.entries.setdefault(entry.event.id, entry) is not entry:
            raise ValueError(f"two events have the id {entry.event.id}")
        _limit(len(self.entries), MAX_EVENTS, "events")

    def _add_source(self, data: Mapping[str, Any]) -> None:
        """Only measures it: a small file that would expand beyond the limits is refused before it does."""
        id, base, files = data.get("source"), data.get("base"), data.get("files")
        if not (isinstance(id, str) and SOURCE_ID.fullmatch(id) and isinstance(files, dict)):
            raise ValueError("it is neither an event nor a candidate with an id and files")
        if id in self._deltas:
            raise ValueError(f"two candidates have the id {id}")
        if not isinstance(base, str | None) or base not in self._lengths:
            raise ValueError(f"the base of {id} does not come before it")
        for name in files:
            check_name(name)
        lengths = {name: deltas.length(files[name], self._lengths[base].get(name, 0)) for name in files}
        self._characters += sum(lengths.values())
        self._lengths[id], self._deltas[id] = lengths, (base, files)
        _limit(sum(lengths.values()), MAX_BYTES, "bytes in one candidate")
        _limit(self._characters, MAX_SOURCE_CHARACTERS, "characters of source")
        _limit(len(self._deltas), MAX_CANDIDATES, "candidates")

    def _checked_attempts(self) -> list[Attempt]:
        attempts = {id: entry.event for id, entry in self.entries.items() if isinstance(entry.event, Attempt)}
        for id, attempt in attempts.items():
            if not all(parent in attempts or parent in self._absent_parents for parent in attempt.parents):
                raise ValueError(f"a parent of attempt {id} is missing")
        if unmatched := {attempt.source for attempt in attempts.values()} ^ self._deltas.keys():
            raise ValueError(f"candidate {min(unmatched)} lacks its files or its attempt")
        return parents_first(attempts.values())

    def _expand(self) -> None:
        end = 0
        for id, (base, files) in self._deltas.items():
            old = self.source(base).files if base else {}
            texts = {name: deltas.apply(old.get(name, ""), delta) for name, delta in files.items()}
            try:
                source = Source(texts)
            except UsageError as error:
                raise ValueError(f"candidate {id}: {error}") from None
            if source.id != id or source.files != texts:
                raise ValueError(f"the files of candidate {id} do not match its id")
            self._offsets[id] = self._spool.seek(end)
            pickle.dump(source, self._spool)
            end = self._spool.tell()


def _lines(file: Path) -> Iterator[bytes]:
    try:
        if not file.is_file():
            what = "is not a file" if file.exists() else "does not exist"
            raise UsageError("not_found", f"{file} {what}. Name a file that `harness export` wrote.")
        _limit(file.stat().st_size, MAX_FILE_BYTES, "bytes")
        unpacked = 0
        with lzma.open(file, format=lzma.FORMAT_XZ) as stream:
            while line := stream.readline(MAX_LINE_BYTES + 1):
                unpacked += len(line)
                _limit(len(line), MAX_LINE_BYTES, "bytes in one line")
                _limit(unpacked, MAX_UNPACKED_BYTES, "bytes when unpacked")
                yield line
    except (lzma.LZMAError, EOFError, MemoryError):
        raise ValueError("it is damaged, cut short, or not an exported archive") from None
    except OSError as error:
        raise UsageError("unreadable", f"Cannot read {file}: {error.strerror}.") from None


def holds_only(file: Path, event_ids: Container[str]) -> bool:
    """Whether the file is an export that has no event beyond these."""
    try:
        rows = map(parse_line, _lines(file))
        _check_header(file, next(rows, {}))
        return all(row.get("id") in event_ids if "kind" in row else "source" in row for row in rows)
    except (ValueError, TypeError, HarnessError):
        return False


def _check_header(file: Path, header: Mapping[str, Any]) -> None:
    version = header.get("version")
    if header.get("format") != NAME or type(version) is not int or version < 1:
        raise ValueError("it is not an exported archive")
    if version > FORMAT:
        raise newer_format(file, version)


def parents_first(attempts: Iterable[Attempt]) -> list[Attempt]:
    by_id = {attempt.id: attempt for attempt in attempts}
    order = TopologicalSorter({id: attempt.parents for id, attempt in by_id.items()})
    try:
        return [by_id[id] for id in order.static_order() if id in by_id]
    except CycleError as cycle:
        raise ValueError(f"attempt {cycle.args[1][0]} descends from itself") from None


def _limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ValueError(f"it has more than {limit:,} {what}")
