"""The search's side of a queue: leaves a job, and waits for an answer."""

import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.codec import from_json
from harness.core.notation import from_home
from harness.core.probes import Findings, Probe
from harness.errors import UsageError
from harness.evaluate.backends.link import Lost, result_of
from harness.evaluate.backends.payload import problem_files
from harness.evaluate.backends.queue.folder import QueueFolder, digest, key_of
from harness.evaluate.backends.remote import CallingBackend
from harness.evaluate.channel import Message
from harness.evaluate.protocol import BackendInfo, BackendOptions
from harness.evaluate.supervisor.local import LocalBackend
from harness.problems import load_problem

POLL_SECONDS = 0.2
SILENT_SECONDS = 15.0  # after which a command that has had no answer says what it waits for


class QueueBackend(CallingBackend):
    def __init__(
        self,
        address: str,
        options: BackendOptions,
        waiting: Callable[[str], None],
        say: Callable[[str], None],
    ) -> None:
        """Until a first worker has described its device, `waiting` is called with a notice, and may raise."""
        if not (path := address.partition("://")[2]):
            raise UsageError("bad_backend", "Name the queue's folder, as in queue:///scratch/queue.")
        self._folder = QueueFolder(Path(from_home(path)).absolute())
        self._folder.create()
        self._command = f"`harness work {shlex.quote(str(self._folder.root))}`"
        self._waiting, self._say_once = waiting, cache(say)
        self._was_answered = False
        self._host_options = replace(options, device="cpu", hidden=(*options.hidden, str(self._folder.root)))
        self._files, self._options = problem_files(replace(options, hidden=(), cache_dir=""))
        problem = load_problem(options.problem)
        own_files = {name: text for name, text in self._files.items() if name.startswith("problem/")}
        cases = [problem.digest(device_type) for device_type in ("cuda", "cpu")]
        self._problem = digest([problem.name, own_files, cases, problem.checks_version, options.contract])
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._host: LocalBackend | None = None
        self._info: BackendInfo | None = None

    def info(self) -> BackendInfo:
        while self._info is None:
            device = self._folder.device(self._problem)
            self._offer_problem(insist=not device)  # the earlier options may be why no worker could start
            if device:
                info = from_json(BackendInfo, device)
                # The next visit may be on another machine, whose driver need not be the same.
                versions = {
                    name: value for name, value in info.environment.versions.items() if name != "driver"
                }
                self._info = replace(
                    info, environment=replace(info.environment, versions=versions), queued=True
                )
            else:
                self._waiting(f"Waiting for a first worker. Run {self._command} at the device.")
                self._pause()
        return self._info

    def probe(self, probe: Probe) -> Findings:
        if probe.needs_device:
            return super().probe(probe)
        with self._lock:
            if self._closed.is_set():
                return Findings("The evaluator was closed.", ok=False)
            self._host = self._host or LocalBackend(self._host_options)
        return self._host.probe(probe, self.info().target)

    def close(self) -> None:
        """Open evaluations and pairings stay, so that the next command finds their answers."""
        with self._lock:
            self._closed.set()
            if self._host:
                self._host.close()

    def _call(self, method: str, **arguments: Any) -> Any:
        request = {
            "problem": self._problem,
            "options": self._options,
            "method": method,
            "arguments": arguments,
        }
        try:
            return result_of(self._answer(request))
        except OSError as error:
            raise Lost(f"the queue {self._folder.root} cannot be used: {error.strerror}") from None

    def _answer(self, request: Message) -> Message:
        """Any open job that asks the same will do: a killed search's, or one that a worker foresaw."""
        folder, key, job = self._folder, key_of(request), ""
        silent_until = time.monotonic() + SILENT_SECONDS
        while not self._closed.is_set():
            for answered, answer in folder.answers(key).items():
                if folder.take(answered):
                    if job:
                        folder.take(job)
                    self._was_answered = True
                    return answer
            if not job or folder.is_taken(job):
                job = next((each for each in folder.jobs(key) if not folder.is_taken(each)), "")
            self._offer_problem()
            job = folder.add_job(request, job)
            if self._info and not self._was_answered and time.monotonic() >= silent_until:
                self._tell(
                    f"No worker has answered yet. If none is at work, run {self._command} "
                    f"at the {self._info.ranking.device}."
                )
            self._pause()
        if job and request["method"] == "probe":  # no later command would ask this again
            folder.take(job)
        raise Lost("the backend was closed")

    def _pause(self) -> None:
        if notice := self._folder.nesting_notice():
            self._tell(notice)
        self._closed.wait(POLL_SECONDS)

    def _tell(self, notice: str) -> None:
        with self._lock:  # several jobs wait at once
            self._say_once(notice)

    def _offer_problem(self, insist: bool = False) -> None:
        self._folder.offer_problem(self._problem, {"files": self._files, "options": self._options}, insist)
