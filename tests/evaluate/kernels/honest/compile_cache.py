"""Its first call on a shape is slow, and leaves a file for the next process."""

import time
from functools import cache
from pathlib import Path

from . import work


@cache
def build(n):
    built = Path(f".cache/built-{n}")
    if not built.exists():
        time.sleep(0.2)
        built.parent.mkdir(exist_ok=True)
        built.write_text("")


def custom_kernel(data):
    build(data.shape[-1])
    return work.solve(data)
