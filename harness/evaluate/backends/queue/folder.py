"""The files of a queue. docs/backends.md describes them.

The folder may be copied to and fro by a program that adds and overwrites files. So any whole content of a
name will serve, nothing depends on a deletion, and a file that is not whole counts as absent.
"""

import gzip
import hashlib
import json
import os
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.core.codec import to_json
from harness.core.files import try_lock, write_atomically
from harness.errors import UsageError
from harness.evaluate.channel import Message

FORMAT = 1
# A verdict that was made with other values of these still serves. It names the hard cases that it has met.
_HINTS = ("parent", "leader_us", "failure_dir", "label", "diagnose", "rivals", "hard_cases")
_TAKEN = "taken"
# Any other name is a draft or a backup, such as copying programs, editors and desktops leave.
_DIGEST, _ID = "[0-9a-f]{20}", "[0-9a-f]{22}"
_PROBLEM = re.compile(_DIGEST)
_JOB_OR_DEVICE = re.compile(rf"{_DIGEST}\.{_ID}")
_ANSWER = re.compile(rf"{_ID}\.([0-9a-f]{{8}}|{_TAKEN})")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT, to_json(value)], sort_keys=True).encode()).hexdigest()[:20]


def key_of(request: Message) -> str:
    """The same for all requests that one answer would serve."""
    arguments = dict(to_json(request["arguments"]))
    if "job" in arguments:
        arguments["job"] = {name: value for name, value in arguments["job"].items() if name not in _HINTS}
    return digest({**request, "arguments": arguments})


def name_job(request: Message) -> str:
    """KEY.ID, where ids sort by age."""
    return f"{key_of(request)}.{_new_id()}"


class QueueFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self) -> None:
        try:
            for name in ("problems", "devices", "jobs", "answers", "locks"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                "bad_path", f"Cannot use {self.root} as a queue: {error.strerror}. Name another folder."
            ) from None

    def nesting_notice(self) -> str:
        """Empty unless a copy has landed inside the folder, as that of `cp -r A B` does if B exists."""
        for folder in self.root.glob("*/problems"):
            if os.access(folder, os.R_OK) and _names(folder, _PROBLEM):
                return (
                    f"{folder.parent} is a queue inside {self.root}, and is not read. "
                    "Copy a queue's contents, as with `cp -r FROM/. TO` or `rsync -a FROM/ TO`."
                )
        return ""

    def offer_problem(self, name: str, problem: Message, insist: bool = False) -> None:
        """With `insist`, it replaces the offer of a command that had other options."""
        path = self.root / "problems" / name
        if insist and _read(path) != to_json(problem):
            _write(path, problem)
        _mend(path, problem)

    def problems(self) -> list[str]:
        return _names(self.root / "problems", _PROBLEM)

    def problem(self, name: str) -> Message | None:
        return _read(self.root / "problems" / name)

    def post_device(self, problem: str, info: Any) -> None:
        _mend(self.root / "devices" / f"{problem}.{_new_id()}", info)

    def device(self, problem: str) -> Message | None:
        """As the latest worker described it."""
        names = [
            name for name in _names(self.root / "devices", _JOB_OR_DEVICE) if name.startswith(f"{problem}.")
        ]
        return next(filter(None, (_read(self.root / "devices" / name) for name in reversed(names))), None)

    def add_job(self, request: Message, name: str = "") -> str:
        """With the `name` of an earlier one, it writes that job again if a copy has damaged it."""
        name = name or name_job(request)
        _mend(self.root / "jobs" / name, request)
        return name

    def jobs(self, key: str = "") -> list[str]:
        """Oldest first."""
        names = [name for name in _names(self.root / "jobs", _JOB_OR_DEVICE) if name.startswith(key)]
        return sorted(names, key=lambda name: name.partition(".")[2])

    def request(self, job: str) -> Message | None:
        return _read(self.root / "jobs" / job)

    def post_answer(self, job: str, answer: Message) -> None:
        _mend(self._answers(job).with_suffix(f".{secrets.token_hex(4)}"), answer)

    def answers(self, key: str) -> dict[str, Message]:
        """Those that nobody has taken, by job. A job that was done twice has one."""
        names = _names(self.root / "answers" / key, _ANSWER)
        found = {}
        for name in names:
            id = name.partition(".")[0]
            if f"{id}.{_TAKEN}" not in names and (answer := _read(self.root / "answers" / key / name)):
                found[f"{key}.{id}"] = answer
        return found

    def was_asked(self, key: str) -> bool:
        return bool(_names(self.root / "answers" / key, _ANSWER) or self.jobs(key))

    def is_taken(self, job: str) -> bool:
        return self._answers(job).with_suffix(f".{_TAKEN}").exists()

    def take(self, job: str) -> bool:
        """Closes a job. Of several callers, one is told True and may use its answer."""
        path = self._answers(job).with_suffix(f".{_TAKEN}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Keeps other workers off these jobs. A dead worker holds no lock, and nor does a copy."""
        (self.root / "locks").mkdir(exist_ok=True)  # some programs do not copy an empty folder
        descriptor = os.open(self.root / "locks" / key, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_ours = True  # on a file system without locks, two workers at worst do one job twice
            with suppress(OSError):
                is_ours = try_lock(descriptor)
            yield is_ours
        finally:
            os.close(descriptor)

    def _answers(self, job: str) -> Path:
        return self.root.joinpath("answers", *job.split("."))


def _new_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(3)}"


def _names(folder: Path, form: re.Pattern[str]) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path.name for path in folder.iterdir() if form.fullmatch(path.name))
    return []


def _read(path: Path) -> Message | None:
    with suppress(
        OSError, EOFError, zlib.error, ValueError
    ):  # gzip's checksum shows a file that is not whole
        document: Message = json.loads(gzip.decompress(path.read_bytes()))
        return document
    return None


def _mend(path: Path, document: Any) -> None:
    if _read(path) is None:
        _write(path, document)


def _write(path: Path, document: Any) -> None:
    write_atomically(path, gzip.compress(json.dumps(to_json(document)).encode(), mtime=0))
