"""The confined process that imports one candidate, calls it when the judge says so, and is thrown away."""

import faulthandler
import gc
import importlib
import linecache
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.sources import ENTRY_FILE, ENTRY_FUNCTION, PACKAGE, PROBLEM_ENTRY_FILE
from harness.evaluate import diagnostics
from harness.evaluate.buffers import SharedBuffer, driver
from harness.evaluate.channel import Channel, Message
from harness.evaluate.clocks import CpuClock, GpuClock
from harness.evaluate.faults import CandidateFault
from harness.evaluate.layout import Layout, Slot, build, unpickle
from harness.evaluate.worker import build_report, nvidia_tools, precompile, profiler
from harness.evaluate.worker.absent_gpu import AbsentGpu
from harness.evaluate.worker.compiler_warnings import note_nvrtc_logs
from harness.evaluate.worker.nvrtc_cache import cache_nvrtc
from harness.evaluate.worker.outputs import OutputWriter
from harness.evaluate.worker.poison import poison_gpu, poison_host
from harness.problems.protocol import Tree

SPIN_SECONDS = 0.02
LARGE_OUTPUT_BYTES = 256 << 20  # beyond this, a pass's outputs are dropped before the next pass


class Worker:
    """Each public method answers the request of its name."""

    def __init__(self, channel: Channel, spec: Message, device: torch.device) -> None:
        self._channel, self._spec, self._device = channel, spec, device
        self._clock = GpuClock() if device.type == "cuda" else CpuClock()
        self._kernel: Callable[[Tree], Tree] = lambda data: None
        self._is_empty = True  # until a candidate is loaded, this worker shows what a pass costs without one
        self._interpreted = self._has_host_input = False
        self._absent_gpu: AbsentGpu | None = None  # in a worker that only compiles
        self._buffer: SharedBuffer | None = None
        self._deliveries: dict[str, OutputWriter] = {}  # the last two: lone calls come between full passes
        self._inputs: list[Tree] = []
        self._outputs: list[Tree] = []
        self._delivered: Message | None = None
        self._kept: tuple[list[torch.Tensor], list[Any]] = [], []

    def load(self, package: str = PACKAGE) -> Message:
        if "nvrtc" in self._spec["compilers"]:
            cache_nvrtc(self._spec["modules"], self._spec["source"])
            if self._absent_gpu:
                note_nvrtc_logs(self._absent_gpu.nvrtc_logs)
        if "triton" in self._spec["compilers"] and self._spec["device_type"] == "cpu":
            self._watch_interpreter()
        poison_host(self._spec["device_type"] == "cpu")  # for a workspace that is made at import
        try:
            module = importlib.import_module(f"{package}.{Path(ENTRY_FILE).stem}")
            kernel = getattr(module, ENTRY_FUNCTION, None)
            if Path(self._spec["modules"], PROBLEM_ENTRY_FILE).exists():
                kernel = importlib.import_module(Path(PROBLEM_ENTRY_FILE).stem).kernel_of(module)
        except BaseException as error:
            raise CandidateFault("build_error", self.describe(error).message) from None
        poison_host(False)
        self._module, self._is_empty = module, False
        if not callable(kernel):
            raise CandidateFault("build_error", f"{ENTRY_FILE} does not define {ENTRY_FUNCTION}(data).")
        self._kernel = kernel
        self._clock.synchronize()
        gc.freeze()  # a full collection in the middle of a pass would take longer than the pass
        return {}

    def tf32(self) -> Message:
        """Reading `allow_tf32` would raise once the candidate has set an `fp32_precision`."""
        backends: Any = torch.backends
        users = {"matmul": backends.cuda.matmul, "convolution": backends.cudnn.conv}
        return {name: user.fp32_precision == "tf32" for name, user in users.items()}

    def release(self) -> Message:
        """Gives back all the memory that the passes so far have taken."""
        self._deliveries, self._inputs, self._outputs = {}, [], []
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return {}

    def prepare(self, buffer_size: int, layout: Message | None, poison: bool, warm_up: bool) -> Message:
        if self._channel.descriptors:
            self._buffer = SharedBuffer(self._device, buffer_size, self._channel.descriptors.pop())
        poison_host(poison and self._device.type == "cpu")
        assert self._buffer is not None
        if layout:
            self._layout = Layout(**layout)
            key = str(self._layout.outputs)
            known = self._deliveries.pop(key, None)
            self._delivery = known or OutputWriter(self._buffer, self._layout.outputs)
            self._deliveries = dict([*self._deliveries.items(), (key, self._delivery)][-2:])
        if self._has_large_outputs() and not self._is_empty:
            self._outputs = []
            self._warm_allocator()  # before every pass, since a kept output may have taken the only spare
        elif layout:
            self._outputs = []
            self._outputs = self._warm_allocator()
        # New objects every time: a kernel may have reshaped the last ones in place.
        self._inputs = [build(node, self._input, unpickle) for node in self._layout.inputs]
        if warm_up:  # on the last pass's first input. After a wait, host code takes several times as long.
            self._kernel(build(self._layout.inputs[0], self._placed_input, unpickle))
        if poison and self._device.type == "cuda":
            poison_gpu(self._layout.size)
        self._clock.synchronize()
        return {}

    def go(self, hold: float) -> Message:
        """With `hold`, outputs are taken as a caller's next operation would take them."""
        kernel, inputs, self._delivered = self._kernel, self._placed_inputs(), None

        def work() -> None:
            if self._is_empty:
                self._clock.idle()
            else:
                self._outputs = [kernel(data) for data in inputs]

        def collect() -> None:
            self._delivered = self._delivery.deliver(*self._delivery.flatten(self._outputs))

        return {"seconds": self._clock.time(work, hold, collect), "interpreted": self._interpreted}

    def deliver(self, keep: bool) -> Message:
        delivered = self._delivered or self._delivery.deliver(*self._delivery.flatten(self._outputs))
        if keep:
            found, values = self._delivery.flatten(self._outputs)
            self._kept = [tensor.clone() if self._is_input(tensor) else tensor for tensor in found], values
        self._clock.synchronize()
        return delivered

    def recall(self) -> Message:
        """Delivers the kept outputs again, to show that later calls have left them alone."""
        delivered = self._delivery.deliver(*self._kept)
        self._kept = [], []
        self._clock.synchronize()
        return delivered

    def script(self, text: str) -> Message:
        if not self._is_empty:
            sys.modules[Path(ENTRY_FILE).stem] = self._module
        path = Path("script.py").resolve()
        path.write_text(text, encoding="utf-8")  # Triton reads a kernel's source from its file
        linecache.checkcache()
        try:
            exec(compile(text, path, "exec"), {"__name__": "__main__", "__file__": str(path)})
            self._clock.synchronize()
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                print(diagnostics.describe(error, str(path.parent.parent))[1])
        sys.stdout.flush()
        return {}

    def watch(self) -> Message:
        profiler.watch_driver()
        return {}

    def trace(self) -> Message:
        return profiler.trace(self._kernel, self._placed_inputs()[0], self._device)

    def stalls(self, kernel: str) -> Message:
        return {"lines": nvidia_tools.read_stalls(self._placed_inputs()[0], self._spec, kernel)}

    def sanitize(self, check: str) -> Message:
        return {"lines": nvidia_tools.sanitize(self._placed_inputs()[0], self._spec, check)}

    def pretend(self, properties: Message) -> Message:
        """Comes before `load`, in a worker that only compiles. It gives way to timed work."""
        os.nice(10)
        self._absent_gpu = AbsentGpu(properties)
        self._absent_gpu.install()
        return {}

    def precompile(self, inputs: list[Message], listing: Message | None) -> Message:
        assert self._absent_gpu is not None
        built = precompile.precompile(self._kernel, inputs, "triton" in self._spec["compilers"])
        return (
            build_report.report(built, self._absent_gpu, self._spec["modules"], **listing) if listing else {}
        )

    def describe(self, error: BaseException) -> CandidateFault:
        return CandidateFault(*diagnostics.describe(error, self._spec["modules"]))

    def _warm_allocator(self) -> list[Tree]:
        """A pass allocates while two earlier ones' outputs live, and should not wait for cudaMalloc."""
        copies = 1 if self._is_empty or self._has_large_outputs() else 3
        spares = [
            [build(node, self._allocate, unpickle) for node in self._layout.outputs] for _ in range(copies)
        ]
        return spares[0]

    def _has_large_outputs(self) -> bool:
        return self._layout.size - self._layout.input_bytes > LARGE_OUTPUT_BYTES

    def _placed_inputs(self) -> list[Tree]:
        if self._device.type == "cpu" or not self._has_host_input:
            return self._inputs
        return [build(node, self._placed_input, unpickle) for node in self._layout.inputs]

    def _input(self, slot: Slot) -> torch.Tensor:
        assert self._buffer is not None
        self._has_host_input |= slot.on_host
        return slot.view(self._buffer.window(slot.start, slot.size))

    def _placed_input(self, slot: Slot) -> torch.Tensor:
        return self._input(slot).cpu() if slot.on_host else self._input(slot)

    def _is_input(self, tensor: torch.Tensor) -> bool:
        assert self._buffer is not None
        return 0 <= tensor.data_ptr() - self._buffer.address < self._buffer.size

    def _allocate(self, slot: Slot) -> torch.Tensor:
        return torch.empty(slot.shape, dtype=getattr(torch, slot.dtype), device=self._device)

    def _watch_interpreter(self) -> None:
        os.environ["TRITON_INTERPRET"] = "1"
        function = importlib.import_module("triton.runtime.interpreter").InterpretedFunction
        run = function.run

        def noting(*arguments: Any, **options: Any) -> Any:
            self._interpreted = True
            return run(*arguments, **options)

        function.run = noting


def main(order: Message, link: int) -> None:
    spec = order["spec"]
    channel = Channel(socket.socket(fileno=link), takes_descriptors=True)
    channel.link.set_inheritable(False)
    channel.link.setblocking(True)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    torch.set_num_threads(1)
    on_gpu = spec["device_type"] == "cuda" and not order["precompile"]
    if on_gpu:
        driver()
    worker = Worker(channel, spec, torch.device("cuda:0" if on_gpu else "cpu"))

    # What passes here must also run where there is no harness.
    for name in [name for name in sys.modules if name.startswith("harness.")]:
        del sys.modules[name]
    sys.modules["harness"] = None  # type: ignore[assignment]
    sys.path.insert(0, spec["modules"])
    sys.dont_write_bytecode = True

    reply: Message = {}
    while True:
        channel.send(reply)
        request = channel.receive(spin=SPIN_SECONDS if on_gpu else 0)
        try:
            reply = getattr(worker, request.pop("op"))(**request)
        except BaseException as error:
            fault = error if isinstance(error, CandidateFault) else worker.describe(error)
            reply = {"status": fault.status, "error": fault.message[:20_000]}
