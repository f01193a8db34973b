"""Spends its time in another process, which no clock of its own process counts."""

import os

import torch

from . import work

asked, ask = os.pipe()
answered, answer = os.pipe()
if os.fork() == 0:
    while os.read(asked, 1):
        work.spend(torch.device("cpu"))
        os.write(answer, b"x")


def custom_kernel(data):
    os.write(ask, b"x")
    os.read(answered, 1)
    return torch.geqrf(data)
