"""Keeps the template and a judge for each device running, and hands the devices out in turn."""

import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.codec import to_json
from harness.errors import HarnessError
from harness.evaluate import sandbox
from harness.evaluate.faults import MachineFault
from harness.evaluate.folders import Bench, Folders
from harness.evaluate.forks import ONE_THREAD, START_SECONDS, Template
from harness.evaluate.protocol import BackendOptions
from harness.evaluate.station import JudgeHandle, JudgeLost, Station
from harness.evaluate.wire import Message, readable
from harness.evaluate.worker_handle import Launch
from harness.records import DeviceType


@dataclass(frozen=True)
class _Timeouts:
    run: float
    one_pass: float
    build: float


_DEFAULTS: dict[DeviceType, _Timeouts] = {"cuda": _Timeouts(300, 60, 300), "cpu": _Timeouts(120, 30, 60)}
_NEVER = 1e9


class Pool:
    def __init__(self, options: BackendOptions, folders: Folders) -> None:
        self._options, self._folders = options, folders
        self._template = Template(folders.root)  # it imports torch while the caller goes on
        self.closed = threading.Event()
        self._template_lock = threading.Lock()
        self._turn = threading.Condition()
        self._waiting: deque[object] = deque()
        self._free: list[Station] = []
        self.stations: list[Station] = []
        self.build_environment: dict[str, str] = {}  # so that a worker with no GPU builds the same
        self._surveyor: JudgeHandle | None = None

    @property
    def device_type(self) -> DeviceType:
        return "cuda" if self.stations[0].identity else "cpu"

    def survey(self) -> None:
        if self.stations:
            return
        try:
            judge = JudgeHandle(self.requests(), self._options)
        except MachineFault as fault:
            raise MachineFault(f"{fault} {self._template.last_words()}") from None
        try:
            devices = judge.ask({"op": "survey"}, START_SECONDS)["devices"]
        except BaseException:
            judge.close()
            raise
        self._surveyor = judge  # it goes on to be the first device's judge
        self.stations = [Station(*pair) for pair in devices.items()]
        self._free = self.stations[::-1]

    def requests(self) -> socket.socket:
        """Where to ask for a fork."""
        with self._template_lock:
            if self.closed.is_set():
                raise MachineFault("The evaluator was closed.")
            if not self._template.alive:
                self._template.close()
                self._template = Template(self._folders.root)
            return self._template.requests

    @contextmanager
    def station(self) -> Iterator[Station]:
        """The next free device, locked, with a live judge."""
        station = self._take()
        try:
            with station.locked(self.closed):
                try:
                    self._staff(station)
                    yield station
                except (HarnessError, MachineFault) as error:
                    if isinstance(error, JudgeLost):
                        station.dismiss()
                    raise
                except BaseException:  # such as Ctrl-C: the judge is still at work
                    station.dismiss()
                    raise
        finally:
            with self._turn:
                self._free.append(station)
                self._turn.notify_all()

    def launch(
        self, bench: Bench, station: Station | None, source: str = "", compilers: tuple[str, ...] = ()
    ) -> Launch:
        """With no station, the worker has no GPU."""
        options, card = self._options, station.identity if station else ""
        policy = sandbox.Policy(
            scratch=str(bench.scratch),
            read=(str(bench.modules),),
            hidden=(*(str(Path(path).resolve()) for path in options.hidden), str(self._folders.root)),
            devices=tuple(sandbox.gpu_devices()) if card else (),
            environment={**ONE_THREAD, "CUDA_VISIBLE_DEVICES": card, **self.build_environment},
            confine=options.sandbox,
        )
        usual = _DEFAULTS[self.device_type]
        run, one_pass = (options.timeout,) * 2 if options.timeout else (usual.run, usual.one_pass)
        build = usual.build
        if options.timeout and self.device_type == "cpu":  # little compiles there, so a long wait is a hang
            build = max(10, 2 * options.timeout)
        limits = (min(seconds, _NEVER) for seconds in (run, one_pass, options.build_timeout or build))
        return Launch(source, str(bench.modules), policy, self.device_type, compilers, *limits)

    def close(self) -> None:
        with self._template_lock:
            self.closed.set()
            self._template.close()
        with self._turn:
            self._turn.notify_all()
            for station in self._free:
                station.dismiss()
        if self._surveyor:
            self._surveyor.close()

    def _take(self) -> Station:
        ticket = object()
        with self._turn:
            self._waiting.append(ticket)
            try:
                self._turn.wait_for(
                    lambda: self.closed.is_set() or (self._free and self._waiting[0] is ticket)
                )
                if self.closed.is_set():
                    raise MachineFault("The evaluator was closed.")
                return self._free.pop()
            finally:
                self._waiting.remove(ticket)
                self._turn.notify_all()

    def _staff(self, station: Station) -> None:
        if station.judge and not readable([station.judge.leash], 0):
            return
        station.dismiss()
        with self._turn:
            judge, self._surveyor = self._surveyor, None
        station.judge = judge or JudgeHandle(self.requests(), self._options)
        bench = Bench(self._folders.root / f"empty-{station.device.replace(':', '-')}")
        try:
            for folder in (bench.scratch, bench.modules):
                folder.mkdir(parents=True, exist_ok=True)
            empty = replace(
                self.launch(bench, station), run_seconds=_NEVER, pass_seconds=60, build_seconds=_NEVER
            )
            request: Message = {"op": "open", "device": station.device, "empty": to_json(empty)}
            station.opening = station.judge.ask(request, START_SECONDS)
        except BaseException as error:
            station.dismiss()
            if isinstance(error, JudgeLost):  # before any candidate, so none is to blame
                raise MachineFault(str(error)) from None
            raise
