"""Imports torch once, never touches CUDA, and forks every judge and worker. See forks.py for its clients."""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from harness.codec import from_json
from harness.errors import HarnessError
from harness.evaluate import sandbox
from harness.evaluate.folders import remove
from harness.evaluate.wire import Channel, Message, readable

_PR_SET_PDEATHSIG = 1
_LIFELINE = 0  # stdin


class _Trusted:
    """An unconfined fork, with the part of sandbox.Child's interface that the template uses."""

    def __init__(self, target: Callable[[], None], keep: list[int]) -> None:
        self._done, held = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                bounds = [2, *sorted([held, *keep]), os.sysconf("SC_OPEN_MAX")]
                for below, above in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
                    os.closerange(below + 1, above)
                target()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(held)

    def fileno(self) -> int:
        return self._done

    def kill(self) -> "sandbox.Exit":
        os.kill(self.pid, signal.SIGKILL)
        os.close(self._done)
        return sandbox.Exit(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), "")


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._children: dict[Channel, sandbox.Child | _Trusted] = {}

    def serve(self, stop: int) -> None:
        while True:
            watched = [end.fileno() for pair in self._children.items() for end in pair]
            ready = readable([_LIFELINE, stop, self._requests.fileno(), *watched], None)
            if _LIFELINE in ready or stop in ready:
                return
            for leash, child in list(self._children.items()):
                if child.fileno() in ready:
                    self._end(leash)
                elif leash.fileno() in ready:
                    self._obey(leash)
            if self._requests.fileno() in ready:
                data, descriptors, _, _ = socket.recv_fds(self._requests, 1 << 17, 4)
                if not data:
                    return
                self._start(json.loads(data), descriptors)

    def end_all(self) -> None:
        for leash in list(self._children):
            self._end(leash)

    def _start(self, order: Message, descriptors: list[int]) -> None:
        leash, given = Channel(socket.socket(fileno=descriptors[0])), descriptors[1:]
        try:
            child = self._children[leash] = _fork(order, given)
            _tell(leash, {"pid": child.pid})
        except (HarnessError, OSError) as error:
            _tell(leash, {"error": str(error)})
            leash.close()
        finally:
            for descriptor in given:
                os.close(descriptor)

    def _obey(self, leash: Channel) -> None:
        try:
            command = leash.receive()["command"]
        except EOFError:
            command = "end"
        if command == "end":
            self._end(leash)
        else:
            getattr(self._children[leash], command)()
            _tell(leash, {})

    def _end(self, leash: Channel) -> None:
        end = self._children.pop(leash).kill()
        _tell(leash, {"code": end.code, "limit": end.limit})
        leash.close()


def _tell(leash: Channel, message: Message) -> None:
    with suppress(OSError):  # its owner is gone, which the next read shows
        leash.send(message)


def _fork(order: Message, descriptors: list[int]) -> "sandbox.Child | _Trusted":
    from harness.evaluate import judge, worker

    if order["role"] == "judge":
        return _Trusted(lambda: judge.main(order, *descriptors), descriptors)
    if "triton" in order["launch"]["compilers"] and order["launch"]["device_type"] == "cuda":
        with suppress(ImportError, AttributeError):  # once here, instead of in every worker
            importlib.import_module("triton.runtime.cache").triton_key()  # a hash of Triton's own files
    if order["rehearsal"]:  # tensors without data need it, and it takes a second
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
    link, output = descriptors
    policy = from_json(sandbox.Policy, order["launch"]["policy"])
    return sandbox.spawn(lambda: worker.main(order, link), policy, keep_fds=(link,), output_fd=output)


def main(requests: str, root: str) -> None:
    # Until there are children, SIGTERM may simply end this process.
    importlib.import_module("harness.evaluate.judge")
    importlib.import_module("harness.evaluate.worker")
    gc.freeze()  # so that a fork's collector does not copy every page
    stop, alarm = os.pipe()

    def on_terminate(number: int, frame: FrameType | None) -> None:
        os.write(alarm, b"x")

    signal.signal(signal.SIGTERM, on_terminate)
    server = _Server(socket.socket(fileno=int(requests)))
    try:
        server.serve(stop)
    finally:
        server.end_all()
        if readable([_LIFELINE], 0):  # the supervisor died, and cannot clean up
            remove(Path(root))
    sys.stderr.flush()
    os._exit(0)  # unloading torch takes a second
