"""The untimed call before a short pass on a GPU."""

import pytest

from harness.core.sources import Source
from harness.evaluate.protocol import Job

pytestmark = pytest.mark.gpu

TELLS_OF_A_REPEAT = """
import time
import torch

seen = set()


def custom_kernel(data):
    time.sleep({seconds})
    key = tuple(data[0, 0].tolist())
    assert key not in seen, "an input came again"
    seen.add(key)
    return torch.geqrf(data)
"""


def verdict_on(backends, seconds):
    source = Source({"kernel.py": TELLS_OF_A_REPEAT.format(seconds=seconds)})
    return backends(device="cuda").evaluate(Job(source, cases=("20x32 dense",)))


def test_a_quick_kernel_is_warmed_up_on_an_input_that_it_has_had(backends):
    assert "an input came again" in verdict_on(backends, 0).message


def test_a_slow_kernel_is_spared_that_call(backends):
    assert "an input came again" not in verdict_on(backends, 0.01).message
