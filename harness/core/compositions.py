"""The form of a composition: parts in folders, and a kernel.py that picks one by the input's shape."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from harness.core.sources import ENTRY_FILE, Source
from harness.errors import UsageError

T = TypeVar("T")

OTHER_SHAPES = ""  # the route of every shape that has none of its own

_HEAD = '''"""Runs, on each shape, the kernel that was measured to be fastest there.

Each folder in parts/ is a whole kernel. It is imported, and so built, only when a shape needs it.
"""

from functools import cache

import torch
'''
_LOADER = """

@cache
def {name}():
    from .parts.{name}.kernel import custom_kernel

    return custom_kernel
"""
_TAIL = """

def shapes_of(data):
    if isinstance(data, torch.Tensor):
        return (data.shape,)
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, (tuple, list)):
        return tuple(shape for item in data for shape in shapes_of(item))
    return ()


def custom_kernel(data):
    return ROUTES.get(shapes_of(data), {other})()(data)
"""
_SHAPE = r"(?:\d+(?:x\d+)*)?"  # a tensor of rank 0 has no sizes
_ROUTE = re.compile(r"^    \(.*\): (\w+),  # (\S+)$", re.MULTILINE)
_OTHER = re.compile(r"ROUTES\.get\(shapes_of\(data\), (\w+)\)")


@dataclass(frozen=True)
class Part:
    name: str  # of its folder; a Python identifier
    source: Source


def is_routable(shape: str) -> bool:
    return bool(shape and re.fullmatch(f"{_SHAPE}(?:,{_SHAPE})*", shape))


def route_for(routes: Mapping[str, T], shape: str) -> T:
    return routes.get(shape, routes[OTHER_SHAPES])


def join(routes: Mapping[str, Part]) -> Source:
    """`routes` is keyed by CaseTime.shape, and holds OTHER_SHAPES."""
    files = {
        f"parts/{part.name}/{name}": text
        for part in routes.values()
        for name, text in part.source.files.items()
    }
    return Source({**files, ENTRY_FILE: _dispatcher({shape: part.name for shape, part in routes.items()})})


def split(source: Source) -> dict[str, Part] | None:
    """The inverse of `join`, also after edits within the parts. None for any other source."""
    text = source.files.get(ENTRY_FILE, "")
    if not (other := _OTHER.search(text)):
        return None
    names = {shape: name for name, shape in _ROUTE.findall(text) if is_routable(shape)}
    names[OTHER_SHAPES] = other[1]
    parts = {}
    for name in set(names.values()):
        folder = f"parts/{name}/"
        files = {
            path.removeprefix(folder): text for path, text in source.files.items() if path.startswith(folder)
        }
        if ENTRY_FILE not in files:
            return None
        parts[name] = Part(name, Source(files))
    routes = {shape: parts[name] for shape, name in names.items()}
    try:
        return routes if join(routes).id == source.id else None
    except UsageError:
        return None


def parts_of(source: Source, idea: str = "") -> dict[str, Part]:
    """What it runs on each shape. A composition is taken apart, so that none is nested."""
    return split(source) or {OTHER_SHAPES: Part(part_name(idea, source), source)}


def part_name(idea: str, source: Source) -> str:
    words = re.findall(r"[a-z][a-z0-9]*", idea.lower())
    return f"{'_'.join(words)[:40] or 'part'}_{source.id[:8]}"


def _dispatcher(names: Mapping[str, str]) -> str:
    loaders = "".join(_LOADER.format(name=name) for name in sorted(set(names.values())))
    rows = "".join(f"    {_key(shape)}: {name},  # {shape}\n" for shape, name in names.items() if shape)
    return f"{_HEAD}{loaders}\n\nROUTES = {{\n{rows}}}\n{_TAIL.format(other=names[OTHER_SHAPES])}"


def _key(shape: str) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(int(size) for size in tensor.split("x") if size) for tensor in shape.split(","))
