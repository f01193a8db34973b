"""Imports torch once, never touches CUDA, and forks every judge and worker. See forks.py for its clients."""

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

from harness.core.codec import from_json
from harness.core.garbage import collection_paused
from harness.errors import HarnessError
from harness.evaluate.channel import Channel, Message, readable
from harness.evaluate.processes.work_dirs import remove
from harness.evaluate.sandbox import watchdog
from harness.evaluate.sandbox.child import Child, Exit
from harness.evaluate.sandbox.detect import spawn
from harness.evaluate.sandbox.layers import linux
from harness.evaluate.sandbox.policy import Policy

_LIFELINE = 0  # stdin


class _Trusted:
    """An unconfined fork, with the part of Child's interface that the fork server uses."""

    def __init__(self, target: Callable[[], None], keep: list[int]) -> None:
        self._done, held = os.pipe()

        def run() -> int:
            try:
                linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                linux.close_all_but([held, *keep])
                target()
            except BaseException:
                traceback.print_exc()
            return 1

        self.pid = watchdog.fork(run)
        os.close(held)

    def fileno(self) -> int:
        return self._done

    def kill(self) -> Exit:
        os.kill(self.pid, signal.SIGKILL)
        os.close(self._done)
        return Exit(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), "")


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._children: dict[Channel, Child | _Trusted] = {}

    def serve(self, stop: int) -> None:
        while True:
            watched = [end.fileno() for pair in self._children.items() for end in pair]
            ready = readable([_LIFELINE, stop, self._requests.fileno(), *watched], None)
            if _LIFELINE in ready or stop in ready:
                return
            for control, child in list(self._children.items()):
                if child.fileno() in ready:
                    self._end(control)
                elif control.fileno() in ready:
                    self._obey(control)
            if self._requests.fileno() in ready:
                data, descriptors, _, _ = socket.recv_fds(self._requests, 1 << 17, 4)
                if not data:
                    return
                self._start(json.loads(data), descriptors)

    def end_all(self) -> None:
        for control in list(self._children):
            self._end(control)

    def _start(self, order: Message, descriptors: list[int]) -> None:
        control, given = Channel(socket.socket(fileno=descriptors[0])), descriptors[1:]
        try:
            child = self._children[control] = _fork(order, given)
            _tell(control, {"pid": child.pid})
        except (HarnessError, OSError) as error:
            _tell(control, {"error": str(error)})
            control.close()
        finally:
            for descriptor in given:
                os.close(descriptor)

    def _obey(self, control: Channel) -> None:
        try:
            command = control.receive()["command"]
        except EOFError:
            command = "end"
        if command == "end":
            self._end(control)
        else:
            getattr(self._children[control], command)()
            _tell(control, {})

    def _end(self, control: Channel) -> None:
        end = self._children.pop(control).kill()
        _tell(control, {"code": end.code, "limit": end.limit})
        control.close()


def _tell(control: Channel, message: Message) -> None:
    with suppress(OSError):  # its owner is gone, which the next read shows
        control.send(message)


def _fork(order: Message, descriptors: list[int]) -> Child | _Trusted:
    from harness.evaluate.judge.main import main as run_judge
    from harness.evaluate.worker.main import main as run_worker

    if order["role"] == "judge":
        return _Trusted(lambda: run_judge(order, *descriptors), descriptors)
    if "triton" in order["spec"]["compilers"] and order["spec"]["device_type"] == "cuda":
        with suppress(ImportError, AttributeError):  # once here, instead of in every worker
            importlib.import_module("triton.runtime.cache").triton_key()  # a hash of Triton's own files
    if order["precompile"]:  # tensors without data need it, and it takes a second
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
    link, output = descriptors
    policy = from_json(Policy, order["spec"]["policy"])
    return spawn(lambda: run_worker(order, link), policy, keep_fds=(link,), output_fd=output)


def main(requests: str, root: str) -> None:
    # Until there are children, SIGTERM may simply end this process.
    with collection_paused():
        importlib.import_module("harness.evaluate.judge.main")
        importlib.import_module("harness.evaluate.worker.main")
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
