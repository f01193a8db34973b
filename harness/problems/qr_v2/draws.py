"""Random numbers that depend on every bit of a seed."""

import random

import numpy as np
import torch
from torch import Tensor


class Draws:
    """Tensors are drawn on their device. Choices are made on the host, so that nothing waits for a GPU."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.host = random.Random(seed)
        # torch's CPU generator keeps 32 bits of its seed, few enough for a candidate to search.
        self._source = (
            np.random.default_rng(seed) if device.type == "cpu" else torch.Generator(device).manual_seed(seed)
        )

    def normal(self, *shape: int) -> Tensor:
        if isinstance(self._source, torch.Generator):
            return torch.randn(shape, generator=self._source, device=self.device)
        return torch.from_numpy(self._source.standard_normal(shape, dtype=np.float32))

    def uniform(self, *shape: int) -> Tensor:
        if isinstance(self._source, torch.Generator):
            return torch.rand(shape, generator=self._source, device=self.device)
        return torch.from_numpy(self._source.random(shape, dtype=np.float32))

    def signs(self, *shape: int) -> Tensor:
        return torch.where(self.uniform(*shape) < 0.5, -1.0, 1.0)

    def powers_of_ten(self, low: float, high: float, *shape: int) -> Tensor:
        return 10 ** (low + (high - low) * self.uniform(*shape))

    def linspace(self, first: float, last: float, n: int) -> Tensor:
        return torch.linspace(first, last, n, device=self.device)

    def logspace(self, first: float, last: float, n: int) -> Tensor:
        return torch.logspace(first, last, n, device=self.device)
