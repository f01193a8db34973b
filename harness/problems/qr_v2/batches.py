"""Puts the square matrices of a case together from the kinds and the gallery."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.problems.qr_v2 import gallery, kinds
from harness.problems.qr_v2.draws import Draws


def draw(draws: Draws, params: Mapping[str, Any], calls: int) -> tuple[Tensor, list[str]]:
    """The matrices of all the calls as one batch, and the kind or family of each."""
    batch, n, kind = params["batch"], params["n"], params["kind"]
    device = draws.device
    if kind in ("gallery", "aligned"):
        part, parts, rescaled = params["part"], params["parts"], params["rescaled"]
        among = gallery.FAMILIES if kind == "gallery" else gallery.ALIGNED
        names = [name for _ in range(calls) for name in gallery.selection(draws, batch, part, parts, among)]
        kit = cache(partial(gallery.Kit, draws, n=n))  # so that the families share its constant matrices
        a = _assemble(names, n, device, lambda count, family: gallery.from_kit(kit(count), family, rescaled))
    elif kind == "mixed":
        names = [name for _ in range(calls) for name in kinds.mixture(draws.host, batch)]
        a = _assemble(names, n, device, lambda count, k: kinds.matrices(draws, count, n, k, params["cond"]))
    else:
        names = [kind] * (calls * batch)
        a = kinds.matrices(draws, calls * batch, n, kind, params["cond"])
    if "odd" in params:
        for call in range(calls):
            place = {"first": 0, "last": batch - 1, "anywhere": draws.host.randrange(batch)}[params["at"]]
            names[call * batch + place] = params["odd"]
            a[call * batch + place] = gallery.matrices(draws, 1, n, params["odd"])[0]
    return a, names


def _assemble(names: list[str], n: int, device: torch.device, make: Callable[[int, str], Tensor]) -> Tensor:
    """A batch whose matrix i is of the sort names[i], with one call of `make` for each sort."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[name].append(place)
    order = torch.tensor([place for group in places.values() for place in group], device=device)
    a = torch.empty((len(names), n, n), device=device)
    for name, indices in zip(places, order.split([len(group) for group in places.values()]), strict=True):
        a[indices] = make(len(indices), name)
    return a
