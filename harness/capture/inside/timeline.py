"""Says whose time each moment of a step is. A node of the backward belongs to the calls that made it."""

import bisect
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness.capture.inside.steps import Stamp

Owners = tuple[Hashable, ...]  # the outermost first

RECORDING = object()  # owns the time that is no part of the script's


@dataclass
class Totals:
    """Each per step."""

    seconds: float = 0.0
    within: dict[Hashable, float] = field(default_factory=lambda: defaultdict(float))
    own: dict[Hashable, float] = field(default_factory=lambda: defaultdict(float))  # outside any inner call
    calls: Counter[Hashable] = field(default_factory=Counter)


class Timeline:
    def __init__(self) -> None:
        self._changes: list[tuple[Stamp, Owners, Owners]] = []  # with the owners whose call begins there
        self._stack: Owners = ()
        self._node: Owners = ()
        # Autograd numbers its nodes as it makes them, in each thread apart.
        self._makers: dict[int, list[tuple[int, Owners]]] = defaultdict(lambda: [(0, ())])

    @contextmanager
    def owned_by(self, *owners: Hashable) -> Iterator[None]:
        outer = self._stack
        self._switch(outer + owners, owners)
        try:
            yield
        finally:
            self._switch(outer)

    def around_backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        with self.owned_by(RECORDING):
            makers, handles = self._makers[threading.get_ident()], []
            for node in nodes(roots):
                _, owners = makers[bisect.bisect(makers, node._sequence_nr(), key=lambda each: each[0]) - 1]
                handles.append(node.register_prehook(lambda _, owners=owners: self._enter_node(owners)))
        outer = self._node
        try:
            return run()
        finally:
            self._enter_node(outer)
            with self.owned_by(RECORDING):
                for handle in handles:
                    handle.remove()

    def totals(self, bounds: Sequence[Stamp]) -> Totals:
        first, last, steps, totals = bounds[0], bounds[-1], len(bounds) - 1, Totals()
        changes = [(first, (), ()), *(c for c in self._changes if first.host <= c[0].host < last.host)]
        for (start, owners, begun), (end, _, _) in itertools.pairwise([*changes, (last, (), ())]):
            if RECORDING not in owners:
                seconds = start.until(end) / steps
                totals.seconds += seconds
                totals.calls.update(begun)
                for owner in set(owners):
                    totals.within[owner] += seconds
                if owners:
                    totals.own[owners[-1]] += seconds
        return totals

    def _switch(self, stack: Owners, begun: Owners = ()) -> None:
        self._stack = stack
        self._makers[threading.get_ident()].append((torch._C._autograd._get_sequence_nr(), stack))
        self._changes.append((Stamp.now(), stack or self._node, begun))

    def _enter_node(self, owners: Owners) -> None:
        self._node = owners
        self._changes.append((Stamp.now(), self._stack or owners, ()))


def nodes(roots: Any, inputs: Sequence[Tensor] = ()) -> Iterator[Any]:
    """Of the backward from `roots` to `inputs`.

    Without those that add to a `grad`: they run right after the node that gave the gradient.
    """
    unseen = [each.grad_fn for each in tree_leaves(roots) if isinstance(each, Tensor)]
    seen = {each.grad_fn for each in inputs}
    while unseen:
        node = unseen.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            unseen += [following for following, _ in node.next_functions]
            yield node
