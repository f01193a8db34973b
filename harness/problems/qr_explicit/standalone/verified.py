"""Calls a kernel only in the conditions in which it was verified, and leaves the rest to torch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Kernel = Callable[[Tensor], Sequence[Tensor]]

_ALIGNMENT = 16  # bytes
_ONE_CALL_AT_A_TIME = threading.RLock()  # no kernel was verified under threads, and the precision is global


@functools.cache
def architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


class VerifiedKernel:
    """`shapes` are the batch, rows and columns of the cases that it passed on that architecture."""

    def __init__(self, kernel: Kernel, architecture: str, shapes: Sequence[tuple[int, int, int]]) -> None:
        self._kernel, self._architecture = kernel, architecture
        self._sizes = [(m, n) for _, m, n in shapes]
        self._most_matrices = max((batch for batch, _, _ in shapes), default=0)
        self._most_elements = max((batch * m * n for batch, m, n in shapes), default=0)

    def __call__(self, a: Tensor) -> tuple[Tensor, Tensor]:
        """Q and R of any ... × m × n tensor. Both are contiguous, and share memory with nothing."""
        *leading, m, n = a.shape
        if self._takes(a):
            q, r = (each.reshape(*leading, *each.shape[1:]) for each in self._factor(a.reshape(-1, m, n)))
        else:
            q, r = torch.linalg.qr(a)
        q = _unshared(q, a)
        return q, _unshared(r, a, q)

    def _takes(self, a: Tensor) -> bool:
        m, n = a.shape[-2:]
        return (
            a.dtype == torch.float32
            and a.numel() > 0
            and architecture(a.device) == self._architecture
            and any(m <= rows and n <= columns for rows, columns in self._sizes)
        )

    def _factor(self, a: Tensor) -> Sequence[Tensor]:
        batch, m, n = a.shape
        most = min(self._most_matrices, self._most_elements // (m * n))
        if batch > most:  # a larger call could overflow an index or a grid
            return [torch.cat(parts) for parts in zip(*map(self._factor, a.split(most)), strict=True)]
        a = a.detach().contiguous()
        if a.data_ptr() % _ALIGNMENT:
            a = a.clone()
        with _ONE_CALL_AT_A_TIME, torch.cuda.device_of(a), _full_precision(a.device.type):
            return self._kernel(a)


@contextlib.contextmanager
def _full_precision(device_type: str) -> Iterator[None]:
    """Training programs turn on TF32 and autocast, which would reach a kernel's own matrix products."""
    matmul = (torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn).matmul
    with contextlib.ExitStack() as undo:
        if torch.is_autocast_enabled(device_type):
            undo.enter_context(torch.autocast(device_type, enabled=False))
        if (precision := matmul.fp32_precision) not in ("none", "ieee"):
            # What it only inherits must not become its own, or the wider setting would stop reaching it.
            matmul.fp32_precision = "none"
            if matmul.fp32_precision == precision:
                precision = "none"
            undo.callback(setattr, matmul, "fp32_precision", precision)
            matmul.fp32_precision = "ieee"
        yield


def _unshared(result: Tensor, *others: Tensor) -> Tensor:
    memory = result.untyped_storage().data_ptr()
    shared = any(memory == other.untyped_storage().data_ptr() for other in others)
    if shared or result.storage_offset() or not result.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return result.detach()  # autograd forbids changing an operator's result in place if that is a view
