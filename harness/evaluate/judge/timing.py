"""Times one case of one candidate, under the guards."""

import math
import secrets
import statistics
import time
from dataclasses import dataclass

from harness.core.records import CaseTime, DeviceType
from harness.evaluate.judge.audit import Auditor, Overhead
from harness.evaluate.judge.checked_calls import CheckedCalls
from harness.evaluate.judge.device import Device
from harness.evaluate.judge.session import Reading, Result
from harness.evaluate.layout import slots
from harness.problems.protocol import Case

MIN_PASSES = 3
LONG_PASS_SECONDS = 0.1  # such a pass needs no warm-up, and says enough by itself
CLEARLY_SLOWER = 1.5
_RETRIES = 6
_FAR_TOO_SHORT = 4  # times less than a pass was planned to last
_BEYOND_DOUBT = 3  # times the limit on a lone call
_CHECK_SECONDS = 2.0  # of one pass, for a problem whose check is far slower than its kernels


@dataclass(frozen=True)
class Method:
    name: str  # part of a ranking: change it when times stop being comparable
    pass_bytes: int
    max_calls: int
    pass_seconds: float  # beyond which more calls to a pass would change nothing but the wait
    least_seconds: float  # of the passes of one case together
    target_error: float  # of the mean, relative
    case_seconds: float  # after which the error no longer matters
    turn_seconds: float  # of one case's passes in a row of a pairing, after which a kernel gets no more
    alone_factor: float  # how much longer a lone call may take than one of a pass
    alone_slack: float

    def most_calls(self, size: int) -> int:
        """In a pass, if each takes so many bytes."""
        return max(1, min(self.max_calls, self.pass_bytes // max(size, 1)))


METHODS: dict[DeviceType, Method] = {
    "cuda": Method(
        "cuda-events-1", pass_bytes=256 << 20, max_calls=50, pass_seconds=0.1, least_seconds=0.012,
        target_error=0.01, case_seconds=0.6, turn_seconds=0.1, alone_factor=1.3, alone_slack=20e-6,
    ),
    "cpu": Method(
        "cpu-time-1", pass_bytes=256 << 10, max_calls=12, pass_seconds=0.001, least_seconds=0.002,
        target_error=0.02, case_seconds=0.04, turn_seconds=1.0, alone_factor=1.5, alone_slack=250e-6,
    ),
}  # fmt: skip


class Stopwatch:
    def __init__(
        self, checked: CheckedCalls, case: Case, device: Device, auditor: Auditor, has_entry: bool = False
    ) -> None:
        """With `has_entry`, the problem has a problem_entry.py."""
        self._has_entry = has_entry
        self.checked, self._case, self._device, self._auditor = checked, case, device, auditor
        self.method = METHODS[device.type]
        self.readings: list[Reading] = []
        self.calls = self._planned = self._most = 1  # a pairing may choose fewer than were planned

    def first_call(self, keep: bool = False) -> Result:
        """Builds what the case needs, and sets how many calls make a pass."""
        first = self.checked.run(self._case, keep=keep)
        self._layout = first.layout
        size = sum(slot.size for slot in slots(first.layout.inputs))
        most = self.method.most_calls(size)
        self._plan(most, first)
        if self.calls < most and first.was_building:
            self._plan(most, self.checked.run(self._case))
        if self.calls == 1 and first.reading.claim > 2 * LONG_PASS_SECONDS and not first.was_building:
            self.readings.append(first.reading)
        return first

    def warm_up(self) -> None:
        if self.calls > 1:
            self.checked.run(self._case, self.calls)

    def take(self) -> None:
        result = self.checked.run(self._case, self.calls)
        self._layout, claim = result.layout, result.reading.claim
        if claim <= self._device.least_possible(self._case.least_bytes * self.calls):
            self._reject(
                f"It reported {claim / self.calls * 1e6:.3g} µs a call, less than moving its "
                f"{self._case.least_bytes:,} bytes takes."
            )
        self.readings.append(result.reading)

    def measure(self, leader_us: float | None) -> CaseTime:
        first = self.first_call(keep=True)
        self.warm_up()
        start, alone = time.monotonic(), math.inf
        self.take()
        unannounced = len(self.readings) + secrets.randbelow(MIN_PASSES - 1)
        while not self._has_enough(time.monotonic() - start, leader_us):
            if self.calls > 1 and len(self.readings) == unannounced:
                alone = self._alone(self.readings[-1].claim / self.calls)
            self.take()
        times = _usual(self.audited_us())
        us = statistics.fmean(times) if self._device.on_gpu else statistics.median(times)
        us = self.earned_us(us, alone)
        if not self.checked.session.still_holds(first):
            self.checked.session.fail(
                "wrong", f"{self._case.name}: A later call overwrote an earlier output. Return new tensors."
            )
        (given,) = first.layout.inputs
        if self._has_entry:  # a composition routes by what its custom_kernel sees
            given = given.get("dict", {}).get("data", given)
        shape = ",".join("x".join(map(str, slot.shape)) for slot in slots([given]))
        return CaseTime(self._case.name, us, _error(times), shape, len(times))

    def audited_us(self) -> list[float]:
        """Per call: the claims that the judge's clock confirms, or failing that its own figures."""
        times = self._audit()
        # The audit's slack is per pass, so a slow first call must not buy passes of one quick call.
        while self._planned < self._most and (
            (allowed := self._calls_within_a_pass(min(times) / 1e6)) >= _FAR_TOO_SHORT * self._planned
        ):
            self.calls = self._planned = min(self._most, allowed)
            self.readings = []
            self.warm_up()
            start = time.monotonic()
            while not self.readings or not self._has_enough(time.monotonic() - start, None):
                self.take()
            times = self._audit()
        return times

    def _audit(self) -> list[float]:
        overhead = self._auditor.overhead(self._layout, self.checked.session)
        wanted = len(self.readings)
        for retry in range(_RETRIES + 1):
            confirmed = [reading.claim for reading in self.readings if overhead.confirms(reading)]
            if len(confirmed) >= max(min(wanted, MIN_PASSES), len(self.readings) / 2):
                return [seconds / self.calls * 1e6 for seconds in confirmed]
            if retry == _RETRIES // 2:
                overhead = self._auditor.overhead(self._layout, self.checked.session, afresh=True)
            if retry < _RETRIES:
                self.take()
        return self._overrule(overhead)

    def earned_us(self, us: float, alone: float = math.inf) -> float:
        """A kernel that reads ahead in a pass, or overlaps its calls, is slower when it cannot."""
        if self.calls == 1:
            return us
        seconds = us / 1e6
        limit = self.method.alone_factor * seconds + self.method.alone_slack
        for _ in range(_RETRIES):
            if alone > limit:
                alone = min(alone, self._alone(alone if alone < math.inf else seconds))
        if alone <= limit:
            return us
        self._device.require_quiet()
        # Cold host caches slow an honest kernel that waits for the device, so doubt only costs it time.
        if self._device.on_gpu and alone > _BEYOND_DOUBT * limit:
            self._reject(
                f"A call takes {alone * 1e6:.4g} µs alone and {seconds * 1e6:.4g} µs in a row of "
                f"{self.calls}. Each call must do its own work, and only that."
            )
        return alone * 1e6

    def _plan(self, most: int, lone: Result) -> None:
        by_check = _CHECK_SECONDS / max(self.checked.check_seconds, 1e-9)
        self._most = max(1, int(min(most, by_check)))
        self.calls = self._planned = min(self._most, self._calls_within_a_pass(lone.reading.claim))

    def _calls_within_a_pass(self, seconds: float) -> int:
        return max(1, int(self.method.pass_seconds / max(seconds, 1e-9)))

    def _overrule(self, overhead: Overhead) -> list[float]:
        self._device.require_quiet()
        times = [max(each.claim, overhead.least_time(each)) / self.calls * 1e6 for each in self.readings]
        if all(overhead.refutes(reading, self._device.on_gpu) for reading in self.readings):
            claim = statistics.median(reading.claim for reading in self.readings) / self.calls * 1e6
            self._reject(
                f"Its process reported {claim:.4g} µs a call, and the judge's clock saw at least "
                f"{statistics.median(times):.4g} µs. All work must be done, or queued on the current stream, "
                "when a call returns."
            )
        return times

    def _has_enough(self, elapsed: float, leader_us: float | None) -> bool:
        claims = _usual([reading.claim for reading in self.readings])
        mean = statistics.fmean(claims)
        if leader_us and min(claims) / self.calls * 1e6 > CLEARLY_SLOWER * leader_us:
            return len(claims) >= (2 if mean > LONG_PASS_SECONDS / 2 else MIN_PASSES)
        if len(claims) < MIN_PASSES:
            return False
        precise = (
            sum(claims) >= self.method.least_seconds and _error(claims) <= self.method.target_error * mean
        )
        return precise or elapsed > self.method.case_seconds

    def _alone(self, expected: float) -> float:
        """One call whose output is collected before the next input exists, with the host's part hidden."""
        return self.checked.run(self._case, hold=min(2 * expected, 0.1) + 5e-4).reading.claim

    def _reject(self, message: str) -> None:
        self.checked.session.fail("rejected", f"{self._case.name}: {message}")


def _usual(sample: list[float]) -> list[float]:
    """Without the slowest pass, if it can be spared: one hiccup would outweigh so few others."""
    return sorted(sample)[:-1] if len(sample) > MIN_PASSES else sample


def _error(sample: list[float]) -> float:
    return statistics.stdev(sample) / math.sqrt(len(sample)) if len(sample) > 1 else 0.0
