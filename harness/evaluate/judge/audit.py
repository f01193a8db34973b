"""Holds a worker's claimed times against the judge's own clock.

Noise only ever adds to the judge's figures, so each pass is confirmed or not by itself, and a few that are
not confirmed prove nothing.
"""

import statistics
from dataclasses import dataclass

import torch

from harness.evaluate.faults import CandidateFault
from harness.evaluate.judge.device import Device
from harness.evaluate.judge.session import Reading, Session
from harness.evaluate.layout import Layout, Slot, build, unpickle

CLAIM_SHARE = 0.03  # of the claim, which the judge's clock may exceed it by
SLACK_SECONDS = 100e-6
_CALIBRATION_PASSES = 7
_CALIBRATION_COPIES = 3  # of a pass: in the judge, in the shared buffer and in the worker


@dataclass(frozen=True)
class Overhead:
    """What the judge's clock shows for a kernel that does nothing."""

    to_claim: float
    to_outputs: float
    burnt: float

    def least_time(self, reading: Reading) -> float:
        """The least that the pass can have taken, going by the judge's clock alone."""
        by_claim = reading.to_claim - 1.25 * self.to_claim - SLACK_SECONDS
        by_outputs = reading.to_outputs - 1.5 * self.to_outputs - 2 * SLACK_SECONDS
        return max(by_claim, by_outputs) / (1 + CLAIM_SHARE)

    def confirms(self, reading: Reading) -> bool:
        return reading.claim >= self.least_time(reading)

    def refutes(self, reading: Reading, on_gpu: bool) -> bool:
        """By a wide margin; on the CPU only through processor time, to which other programs add nothing."""
        if on_gpu:
            return self.least_time(reading) > 1.5 * reading.claim
        return reading.burnt - 3 * self.burnt - 5 * SLACK_SECONDS > 2 * reading.claim


class Auditor:
    """Lives as long as its judge, with a worker of its own that never holds a candidate."""

    def __init__(self, device: Device, empty: Session) -> None:
        self._device = device
        self._session = empty
        self._session.wait_until_ready()
        self._overheads: dict[tuple[int, int, int], Overhead] = {}

    def overhead(self, layout: Layout, suspect: Session, afresh: bool = False) -> Overhead:
        key = len(layout.inputs), layout.input_bytes, layout.size
        if afresh or key not in self._overheads:
            suspect.make_room(_CALIBRATION_COPIES * layout.size)
            suspect.fork.pause()  # or it could make the overhead seem larger
            self._device.require_quiet()
            self._overheads[key] = self._calibrate(layout)
            suspect.fork.resume()
        return self._overheads[key]

    def _calibrate(self, layout: Layout) -> Overhead:
        def blank(slot: Slot) -> torch.Tensor:
            return slot.view(torch.zeros(slot.size, dtype=torch.uint8, device=self._device.torch_device))

        inputs = [build(node, blank, unpickle) for node in layout.inputs]
        try:
            readings = [self._session.run(inputs, layout).reading for _ in range(_CALIBRATION_PASSES)][2:]
            self._session.release_if_short()
        except CandidateFault as fault:
            raise RuntimeError(f"the worker with the empty kernel failed: {fault.message}") from None
        return Overhead(
            max(0, statistics.median(reading.to_claim - reading.claim for reading in readings)),
            max(0, statistics.median(reading.to_outputs - reading.claim for reading in readings)),
            statistics.median(reading.burnt for reading in readings),
        )
