"""Which of a constructor's tensors each value was computed from."""

from collections.abc import Set
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class Lineage:
    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[torch.UntypedStorage, set[int]] = WeakKeyDictionary()

    def of(self, values: Any) -> set[int]:
        """The numbers of the tensors that went into them."""
        return {number for each in _storages(values) for number in self._sources.get(each, ())}

    def add(self, values: Any, sources: Set[int]) -> None:
        for each in _storages(values):
            self._sources.setdefault(each, set()).update(sources)

    def read_by(self, func: Any, args: Any) -> set[int]:
        name = func.overloadpacket.__name__
        needs_only_a_shape = overwrites(func) or name.endswith("_like") or name.startswith("new_")
        return self.of(args[1:] if needs_only_a_shape else args)


def overwrites(func: Any) -> bool:
    draws = torch.Tag.nondeterministic_seeded in func.tags
    return draws or func.overloadpacket.__name__ in ("fill_", "zero_", "copy_", "eye")


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]
