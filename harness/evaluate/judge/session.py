"""The judge's side of one worker: fresh inputs in, private copies out, and its own clock around both."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness.evaluate.buffers import SharedBuffer
from harness.evaluate.channel import Message
from harness.evaluate.clocks import waited_for_a_core
from harness.evaluate.diagnostics import tool_errors
from harness.evaluate.faults import CandidateFault
from harness.evaluate.layout import Layout, Node, Slot, build, raw_bytes, slots, tensors, unpickle
from harness.evaluate.processes.worker_handle import WorkerHandle, WorkerSpec
from harness.evaluate.sandbox.tree import descendants
from harness.problems.protocol import Tree

SPIN_SECONDS = 0.2
LARGE_BYTES = 256 << 20  # from this size on, a pass is worth freeing memory for
WARM_UP_BELOW_SECONDS = 5e-3  # of a call on a GPU. Beside a longer one, a cold host is not noticed.
_STAGED_BYTES = 1 << 30  # larger inputs are copied tensor by tensor, and not gathered first
_ROOM_TO_CHECK = 4  # times a pass: a float64 run takes two, and a library's workspace may take as much
_ABSURD_SECONDS = 1e7  # sums of larger claims could overflow in the judge


@dataclass(frozen=True)
class Reading:
    """Seconds of one pass. The judge's two figures start before the inputs exist for the worker."""

    claim: float  # by the worker
    to_claim: float  # until the claim arrived
    to_outputs: float  # until the judge had its own copy of the outputs
    burnt: float  # processor time of the worker's processes, on the CPU


@dataclass(frozen=True)
class Result:
    layout: Layout
    outputs: list[Tree]
    output_bytes: torch.Tensor
    changed_inputs: list[Tree] | None  # as the kernel left them, if that is not as they were
    reading: Reading
    was_building: bool


class Session(WorkerHandle):
    def __init__(self, requests: socket.socket, spec: WorkerSpec, device: torch.device, reserve: int) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        if self._caches_much() and self._is_short_of_memory():
            torch.cuda.empty_cache()
        super().__init__(requests, spec)
        self.interpreted = False
        self._reserve = reserve
        self._buffer: SharedBuffer | None = None
        self._layout: Layout | None = None
        self._shapes: set[str] = set()
        self._latest_shape = ""
        self._largest = 0  # of the passes since the buffer was made
        self._used_input: Node | None = None  # of a quick call, if it is still whole in the buffer

    def load(self) -> None:
        with self._showing_build_errors():
            self.ask({"op": "load"}, building=True)

    def tf32(self) -> dict[str, bool]:
        reply = self.ask({"op": "tf32"})
        return {name: reply.get(name) is True for name in ("matmul", "convolution")}

    def run(
        self,
        inputs: Sequence[Tree],
        layout: Layout,
        hold: float = 0,
        keep: bool = False,
        poison: bool = False,
    ) -> Result:
        shape = str([slot[2:5] for slot in slots(layout.inputs[:1])])
        building = shape not in self._shapes
        self._shapes.add(shape)
        if shape != self._latest_shape:  # within a case, the worker's cache keeps allocation out of its times
            self.release_if_short()
        self._latest_shape = shape
        staged = self._stage(inputs, layout)
        collected = torch.zeros(layout.size - layout.input_bytes, dtype=torch.uint8, device=self.device)
        if (layout.size >= LARGE_BYTES or self._caches_much()) and self._is_short_of_memory():
            torch.cuda.empty_cache()  # what drawing and checking have left
        shared_inputs, shared_outputs = self._prepare(layout, poison, is_timed=not hold)
        copies = [(shared_inputs[start : start + len(part)], part) for start, part in staged]
        spin = SPIN_SECONDS if self._on_gpu else 0
        processes = [] if self._on_gpu else descendants(self.fork.pid)

        start = self._now(processes)
        for target, part in copies:
            target.copy_(part)
        self._synchronize()
        with self._showing_build_errors():
            reply = self.ask({"op": "go", "hold": hold}, building=building, spin=spin)
        claimed = self._now(processes)
        delivery = self.ask({"op": "deliver", "keep": keep}, spin=spin)
        collected.copy_(shared_outputs)
        self._synchronize()
        end = self._now(processes)

        claim = reply.get("seconds")
        if type(claim) is not float or not abs(claim) < _ABSURD_SECONDS:
            self.fail("rejected", "Its process reported a time that no call can take.")
        self.interpreted |= reply.get("interpreted") is True and not self._on_gpu
        burnt = end[1] - start[1]
        reading = Reading(claim, claimed[0] - start[0], max(end[0] - start[0], burnt), burnt)
        outputs = self._unpack(collected, layout, delivery)
        changed = (
            None if all(_same(*pair) for pair in copies) else _read_inputs(shared_inputs.clone(), layout)
        )
        if self._on_gpu and changed is None and claim + hold < WARM_UP_BELOW_SECONDS * len(inputs):
            self._used_input = layout.inputs[0]
        if poison and layout.size >= LARGE_BYTES:  # it is not timed, so the worker can do without its cache
            self.make_room(_ROOM_TO_CHECK * layout.size)
        return Result(layout, outputs, collected, changed, reading, building)

    def still_holds(self, kept: Result) -> bool:
        """Whether the outputs of the pass that was run with `keep` are what they were."""
        _, shared_outputs = self._prepare(kept.layout)
        shared_outputs.copy_(kept.output_bytes)  # for the gaps between slots
        self._synchronize()
        self.ask({"op": "recall"})
        return _same(shared_outputs, kept.output_bytes)

    def show(self, inputs: Sequence[Tree], layout: Layout, request: Message) -> Message:
        """Asks for something that needs inputs and has no output to check."""
        shared_inputs, _ = self._prepare(layout)
        for start, part in self._stage(inputs, layout):
            shared_inputs[start : start + len(part)].copy_(part)
        self._synchronize()
        return self.ask(request, building=True)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._drop_buffer()

    def release_if_short(self) -> None:
        """Gives back what an earlier case took, unless there is memory to spare."""
        if self._buffer and self._largest >= LARGE_BYTES and self._is_short_of_memory():
            self._release()

    def make_room(self, size: int) -> None:
        """Gives back the memory of the case in hand too, if fewer bytes than these are free."""
        if self._buffer and self._on_gpu and torch.cuda.mem_get_info(self.device)[0] < size:
            self._release()

    def _release(self) -> None:
        self.ask({"op": "release"})
        self._drop_buffer()

    def _drop_buffer(self) -> None:
        buffer, self._buffer, self._largest, self._used_input = self._buffer, None, 0, None
        if buffer:
            buffer.close()

    def _is_short_of_memory(self) -> bool:
        if not self._on_gpu:
            return False
        free, total = torch.cuda.mem_get_info(self.device)
        return free < total / 2

    def _caches_much(self) -> bool:
        """More than the judge ever reserves. A reference with small inputs may have huge intermediates."""
        if not self._on_gpu:
            return False
        sizes = torch.cuda.memory_stats_as_nested_dict(self.device)
        unused: int = sizes["reserved_bytes"]["all"]["current"] - sizes["allocated_bytes"]["all"]["current"]
        return unused > int(torch.cuda.get_device_properties(self.device).total_memory) / 4

    @contextmanager
    def _showing_build_errors(self) -> Iterator[None]:
        """A verbose build prints its tool's errors, and raises only that it has failed."""
        try:
            yield
        except CandidateFault as fault:
            if fault.status == "build_error" and not tool_errors(fault.message):
                fault.message = f"{fault.message}\n{tool_errors(self.printed(20_000))}".strip()
            raise

    def _prepare(
        self, layout: Layout, poison: bool = False, is_timed: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        descriptors: tuple[int, ...] = ()
        if self._buffer and self._buffer.size < layout.size:
            self._release()
        if self._buffer is None:
            self._buffer = SharedBuffer(self.device, max(layout.size, self._reserve))
            descriptors, self._layout = (self._buffer.descriptor,), None
        self._largest = max(self._largest, layout.size)
        self._synchronize()
        news = None if layout == self._layout else vars(layout)
        self._layout = layout
        windows = (
            self._buffer.window(0, layout.input_bytes),
            self._buffer.window(layout.input_bytes, layout.size - layout.input_bytes),
        )
        warm_up, self._used_input = is_timed and self._used_input == layout.inputs[0], None
        fields = {"buffer_size": self._buffer.size, "layout": news, "poison": poison, "warm_up": warm_up}
        self.ask({"op": "prepare", **fields}, spin=SPIN_SECONDS * warm_up, descriptors=descriptors)
        return windows

    def _stage(self, inputs: Sequence[Tree], layout: Layout) -> list[tuple[int, torch.Tensor]]:
        """Bytes with their places in the buffer. Few, since the clock runs while they are copied."""
        parts = [
            (slot.start, raw_bytes(tensor).to(self.device))
            for slot, tensor in zip(slots(layout.inputs), tensors(list(inputs)), strict=True)
        ]
        if len(parts) == 1 or layout.input_bytes > _STAGED_BYTES:
            return parts
        staged = torch.zeros(layout.input_bytes, dtype=torch.uint8, device=self.device)
        for start, part in parts:
            staged[start : start + len(part)].copy_(part)
        return [(0, staged)]

    def _unpack(self, collected: torch.Tensor, layout: Layout, delivery: Message) -> list[Tree]:
        def next_of(key: str) -> Any:
            items = delivery.get(key)
            if not isinstance(items, list) or not items:
                self.fail("rejected", "Its process described its outputs wrongly.")
            return items.pop(0)

        def tensor(slot: Slot) -> torch.Tensor:
            order, start = next_of("orders"), slot.start - layout.input_bytes
            valid = isinstance(order, list) and all(type(dimension) is int for dimension in order)
            if not valid or sorted(order) != list(range(len(slot.shape))):
                self.fail("rejected", "Its process described its outputs wrongly.")
            return slot.view(collected[start : start + slot.size], order)

        return [build(node, tensor, lambda pickled: next_of("values")) for node in layout.outputs]

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.device)

    def _now(self, processes: list[int]) -> tuple[float, float]:
        """The time, less any spent waiting for a core, and the processor time of these processes."""
        if self._on_gpu:
            return time.perf_counter(), 0.0
        waited = sum(map(waited_for_a_core, [os.getpid(), *processes]))
        return time.perf_counter() - waited, sum(map(_processor_time, processes))


def _read_inputs(memory: torch.Tensor, layout: Layout) -> list[Tree]:
    def tensor(slot: Slot) -> torch.Tensor:
        return slot.view(memory[slot.start : slot.start + slot.size])

    return [build(node, tensor, unpickle) for node in layout.inputs]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if len(first) % 8 or first.storage_offset() % 8 or second.storage_offset() % 8:
        return torch.equal(first, second)
    return not len(first) or torch.equal(first.view(torch.int64), second.view(torch.int64))


def _processor_time(process: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~process << 3 | 2)  # the id that clock_getcpuclockid would give
    return 0.0
