"""The far end: a local backend that answers calls on stdin and stdout."""

import base64
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.codec import from_json, to_json
from harness.core.probes import Findings, Probe
from harness.core.sources import Source
from harness.errors import HarnessError
from harness.evaluate.backends import open_backend
from harness.evaluate.backends.messages import Message, Wire
from harness.evaluate.processes.work_dirs import claimed_folder
from harness.evaluate.protocol import Backend, BackendInfo, BackendOptions, Job

MAX_FILE_BYTES = 256 << 20  # of a saved input, in either direction

Opener = Callable[[BackendOptions], Backend]


class Service:
    """The calls that a backend elsewhere can make."""

    def __init__(self, opener: Opener, max_file_bytes: int = MAX_FILE_BYTES) -> None:
        self._opener, self._max_file_bytes = opener, max_file_bytes
        self.backend: Backend

    def answer(self, method: str, arguments: Message) -> Message:
        try:
            return {"result": to_json(getattr(self, method)(**arguments))}
        except HarnessError as error:
            return error.to_reply()
        except Exception as error:
            return {"fault": f"{type(error).__name__}: {error}"}

    def open(self, options: Any) -> BackendInfo:
        self.backend = self._opener(from_json(BackendOptions, options))
        return self.backend.info()

    def evaluate(self, job: Any, replay: str) -> Message:
        asked = sent = from_json(Job, job)
        with claimed_folder("failures") as folder:
            failures = Path(folder, "failures")
            if asked.failure_dir:
                asked = replace(asked, failure_dir=str(failures))
            if asked.replay:
                asked = replace(asked, replay=str(Path(folder, Path(asked.replay).name)))
                Path(asked.replay).write_bytes(base64.b64decode(replay))
            try:
                verdict = self.backend.evaluate(asked)
            except HarnessError as error:  # the caller knows its file by another path
                error.message = error.message.replace(asked.replay, sent.replay)
                raise
            paths = list(failures.glob("*"))
            files = {
                str(path): base64.b64encode(path.read_bytes()).decode()
                for path in paths
                if path.stat().st_size <= self._max_file_bytes
            }
        if len(files) < len(paths):
            message = verdict.message.partition("\nReplay it with:")[0]
            verdict = replace(verdict, message=f"{message}\nThat input was too large to bring back.")
        return {"verdict": verdict, "files": files}

    def compare(self, challenger: Any, incumbent: Any, cases: list[str], most_rows: int = 0) -> Any:
        sources = from_json(Source, challenger), from_json(Source, incumbent)
        return self.backend.compare(*sources, tuple(cases), most_rows)

    def probe(self, probe: Any) -> Findings:
        return self.backend.probe(from_json(Probe, probe))


def serve(opener: Opener = lambda options: open_backend("local", options)) -> None:
    """Returns, with every process ended, when the caller hangs up or falls silent."""
    service = Service(opener)
    calls: list[threading.Thread] = []
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing printed lands inside a message

    def write(data: bytes) -> None:
        output.write(data)
        output.flush()

    def answer(call: Message) -> None:
        wire.send({"id": call["id"], **service.answer(call["method"], call["arguments"])})

    def take(call: Message) -> None:
        thread = threading.Thread(target=answer, args=(call,), daemon=True)
        thread.start()
        calls[:] = [*filter(threading.Thread.is_alive, calls), thread]

    wire = Wire(iter(sys.stdin.buffer.read1, b""), write, take)  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: wire.ended.set())
    wire.start()
    wire.ended.wait()
    if hasattr(service, "backend"):
        service.backend.close()
    for thread in calls:
        thread.join(5)  # each removes its folder
