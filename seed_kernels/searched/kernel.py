"""Runs, on each shape, the kernel that was measured to be fastest there.

Each folder in parts/ is a whole kernel. It is imported, and so built, only when a shape needs it.
"""

from functools import cache

import torch


@cache
def part_50106cea():
    from .parts.part_50106cea.kernel import custom_kernel

    return custom_kernel


@cache
def part_5f79cad6():
    from .parts.part_5f79cad6.kernel import custom_kernel

    return custom_kernel


@cache
def part_644d9c12():
    from .parts.part_644d9c12.kernel import custom_kernel

    return custom_kernel


@cache
def part_9028e6fd():
    from .parts.part_9028e6fd.kernel import custom_kernel

    return custom_kernel


@cache
def part_d8d50b54():
    from .parts.part_d8d50b54.kernel import custom_kernel

    return custom_kernel


@cache
def part_e1e6449f():
    from .parts.part_e1e6449f.kernel import custom_kernel

    return custom_kernel


@cache
def part_f577c3d8():
    from .parts.part_f577c3d8.kernel import custom_kernel

    return custom_kernel


ROUTES = {
    ((20, 32, 32),): part_e1e6449f,  # 20x32x32
    ((40, 176, 176),): part_f577c3d8,  # 40x176x176
    ((40, 352, 352),): part_5f79cad6,  # 40x352x352
    ((640, 512, 512),): part_644d9c12,  # 640x512x512
    ((60, 1024, 1024),): part_9028e6fd,  # 60x1024x1024
    ((8, 2048, 2048),): part_50106cea,  # 8x2048x2048
    ((2, 4096, 4096),): part_d8d50b54,  # 2x4096x4096
}


def shapes_of(data):
    if isinstance(data, torch.Tensor):
        return (data.shape,)
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, (tuple, list)):
        return tuple(shape for item in data for shape in shapes_of(item))
    return ()


def custom_kernel(data):
    return ROUTES.get(shapes_of(data), part_644d9c12)()(data)
