"""A folder with BACKWARD or AUTOCAST: its inputs become steps, as standalone/calling.py runs them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness.problems.folder.code import FolderCode
from harness.problems.folder.task import Params, Task, malformed
from harness.problems.measured import trees
from harness.problems.protocol import Case, Tree
from harness.problems.standalone.calling import run
from harness.problems.standalone.forms import Form, autocasting, named_tuples, outline

GRADIENT_OF = "gradient of "  # and the name of an input, in the result of a step


class TrainingCode(FolderCode):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.function is not None
        self._backward, self._autocast = task.function.backward, task.function.autocast
        self._gradients: dict[Any, list[Any]] = {}  # without data, by the outline of the input

    def draw(self, case: Case, seed: int, device: torch.device, calls: int = 1, fill: int = 0) -> list[Tree]:
        steps = super().draw(case, seed, device, calls, fill)
        return [{**step, "again": bool(case.variation)} for step in steps]

    def ref_kernel(self, data: Tree) -> Tree:
        with self.running("ref_kernel"):
            output = run(self.module.ref_kernel, {**data, "again": False})
        self._named = named_tuples(output["result"])
        return self._map(Tensor.detach, output, "ref_kernel")

    def form(self, data: Tree, output: Tree, left: Tree, writes: tuple[int, ...]) -> Form:
        items, results = tree_leaves(data["data"]), tree_leaves(output["result"])
        wanted = data["wanted"].values()
        return (
            super()
            .form(data["data"], output["result"], left["data"], writes)
            ._replace(
                autocast=self._autocast,
                needs_gradient=tuple(
                    place in wanted for place, item in enumerate(items) if isinstance(item, Tensor)
                ),
                has_gradient=tuple(
                    bool(wanted) and data["gradient"][place] is not None
                    for place, item in enumerate(results)
                    if isinstance(item, Tensor)
                ),
            )
        )

    def _generate(self, params: Params, device: torch.device) -> Tree:
        drawn = self.module.generate_input(**params)
        data = self._map(lambda tensor: tensor.detach().to(device), drawn, "generate_input")
        named = enumerate(trees.named("data", drawn).items())
        floats = [(place, name, item) for place, (name, item) in named if _is_float(item)]
        marked = [each for each in floats if each[2].requires_grad] or floats
        wanted = {GRADIENT_OF + name: place for place, name, _ in marked if self._backward}
        gradient = [
            None if like is None else torch.empty_like(like, device=device).normal_()
            for like in (self._gradients_like(data, wanted) if wanted else ())
        ]
        return {"data": data, "autocast": self._autocast, "wanted": wanted, "gradient": gradient}

    def _gradients_like(self, data: Tree, wanted: dict[str, int]) -> list[Any]:
        key = outline(data, []), tuple(wanted)
        if key not in self._gradients:
            copy = trees.map_tensors(trees.copy, data)
            items = tree_leaves(copy)
            for place in wanted.values():
                items[place].requires_grad_()
            with autocasting(trees.tensors(copy)[0].device, self._autocast):
                results = tree_leaves(self.module.ref_kernel(copy))
            likes = [
                trees.without_data(each) if getattr(each, "requires_grad", False) else None
                for each in results
            ]
            if all(like is None for like in likes):
                raise malformed(self.path, "BACKWARD", "is set, but no output of ref_kernel has a gradient.")
            self._gradients[key] = likes
        return self._gradients[key]


def _is_float(item: object) -> bool:
    return isinstance(item, Tensor) and trees.is_float(item)
