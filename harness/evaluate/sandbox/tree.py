"""The descendants of a process, read from /proc: who they are, what they use, and signals to them."""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from harness.evaluate.sandbox.policy import GIB, Limits

THREADS_PER_PROCESS = 16  # on average, at the limit on processes
_MAX_ENTRIES = 100_000
_KERNEL_LISTS_CHILDREN = os.access("/proc/thread-self/children", os.R_OK)


def descendants(root: int) -> list[int]:
    by_parent = defaultdict(list)
    if not _KERNEL_LISTS_CHILDREN:
        for name in filter(str.isdigit, _names("/proc")):
            if fields := _stat_fields(f"/proc/{name}/stat"):
                by_parent[int(fields[1])].append(int(name))
    found = [root]
    for pid in found:
        found += _children(pid) if _KERNEL_LISTS_CHILDREN else by_parent.pop(pid, [])
    return found[1:]


def signal_all(root: int, group: int, number: int) -> None:
    """The group goes first, as no fork escapes that signal. Without seccomp, some may have left it."""
    if group:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
    for pid in descendants(root):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def all_stopped(root: int) -> bool:
    threads = (
        f"/proc/{pid}/task/{tid}/stat" for pid in descendants(root) for tid in _names(f"/proc/{pid}/task")
    )
    return all(fields[0] in b"TtZX" for fields in map(_stat_fields, threads) if fields)


def excess_of_processes(pids: list[int], limits: Limits) -> str:
    """A sentence on the limit that these processes are over, if any."""
    if len(pids) > limits.processes:
        return f"ran more than {limits.processes} processes"
    threads = private = shared = 0
    in_memory: dict[int, int] = {}
    on_disk: dict[int, int] = {}
    for pid in pids:
        tids = _names(f"/proc/{pid}/task")
        threads += len(tids)
        # Any living thread will do: the first shows no memory once it has ended.
        for task in (f"/proc/{pid}/task/{tid}" for tid in tids):
            status = {
                row[0]: row[1] for row in map(bytes.split, _read(f"{task}/status").splitlines()) if row[1:]
            }
            if b"VmRSS:" in status:
                private += 1024 * int(status.get(b"RssAnon:", status[b"VmRSS:"]))
                shared += 1024 * int(status.get(b"RssShmem:", 0))
                _note_nameless_files(task, in_memory, on_disk)
                break
    if threads > limits.processes * THREADS_PER_PROCESS:
        return f"ran more than {limits.processes * THREADS_PER_PROCESS} threads"
    if private + max(shared, sum(in_memory.values())) > limits.memory_bytes:
        return f"used more than {size_text(limits.memory_bytes)} of memory"
    return _over_scratch(sum(on_disk.values()), limits)


def excess_of_files(folders: Iterable[Path], limits: Limits) -> str:
    pending, size, count = [str(folder) for folder in folders], 0, 0
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if (count := count + 1) > _MAX_ENTRIES:
                        return f"made more than {_MAX_ENTRIES:,} files"
                    with contextlib.suppress(FileNotFoundError):
                        size += 512 * entry.stat(follow_symlinks=False).st_blocks
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return f"made a folder whose size cannot be read ({error.strerror})"
    return _over_scratch(size, limits)


def size_text(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


def _over_scratch(size: int, limits: Limits) -> str:
    return (
        f"wrote more than {size_text(limits.scratch_bytes)} of files" if size > limits.scratch_bytes else ""
    )


def _note_nameless_files(task: str, in_memory: dict[int, int], on_disk: dict[int, int]) -> None:
    """A memfd, or a file that is deleted and still open, takes room that no folder shows."""
    for fd in _names(f"{task}/fd"):
        with contextlib.suppress(OSError):
            link = Path(f"{task}/fd/{fd}")
            facts = link.stat()
            if stat.S_ISREG(facts.st_mode) and facts.st_nlink == 0:
                sizes = in_memory if str(link.readlink()).startswith("/memfd:") else on_disk
                sizes[facts.st_ino] = 512 * facts.st_blocks


def _children(pid: int) -> list[int]:
    lists = (_read(f"/proc/{pid}/task/{tid}/children") for tid in _names(f"/proc/{pid}/task"))
    return [int(child) for text in lists for child in text.split()]


def _stat_fields(path: str) -> list[bytes]:
    return _read(path).rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.readall()
    except OSError:
        return b""  # it has just ended


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
