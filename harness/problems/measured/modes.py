"""Ways to run a function: watching its operations, a rounding away, and in float64 throughout."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from harness.problems.measured.trees import is_float, tensors

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
# Of each constant that a function may take from torch.finfo, the same one of float64.
_WIDER_CONSTANTS = {
    getattr(torch.finfo(dtype), name): getattr(torch.finfo(torch.float64), name)
    for dtype in (torch.float16, torch.bfloat16, torch.float32)
    for name in ("eps", "tiny", "min", "max")
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "vdot"}
_BY_CUDNN = {"convolution", "convolution_backward", "cudnn_rnn", "cudnn_rnn_backward"}
_TF32_EPS = 2.0**-10
_TAKES_PROBABILITIES = "binary_cross_entropy"
_ORDERS = {"topk", "sort", "kthvalue", "median", "mode"}  # which of equal elements they pick is unspecified
PICKS = _ORDERS | {"argmax", "argmin", "max", "min"}
SOFTMAX_BACKWARD = "softmax_backward_data"
_POWERS = {"pow", "exp", "exp2"}
_OVERWRITES = {"index_put", "index_put_impl", "index_copy", "scatter", "put"}
_SUM_NOTHING = PICKS | {
    *("amax", "amin", "aminmax", "cat", "stack", "copy", "to_copy", "clone", "unsafe_view", "triu", "tril"),
    *("flip", "roll", "repeat", "index", "index_select", "gather", "embedding", "constant_pad_nd"),
    *("masked_fill", "fill", "zero", "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros"),
    *("new_empty", "new_full", "new_ones", "unsafe_split", "local_scalar_dense", "any", "all"),
}


Constants = dict[tuple[Any, float], float]  # by an operation and float64's constant: the one that it got


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds


class RangeChecked(Mode):
    """Raises where a GPU would assert, which ends its use for the whole process."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ == _TAKES_PROBABILITIES and not all(
            each.is_meta or ((each >= 0) & (each <= 1)).all() for each in args[:2]
        ):
            raise ValueError(f"{_TAKES_PROBABILITIES} takes only values from 0 to 1.")
        return func(*args, **(kwargs or {}))


class Watching(RangeChecked):
    def __init__(self) -> None:
        super().__init__()
        self.longest_sum = 1  # the most terms that any operation adds up
        self.picks = False  # whether it chooses among elements, as argmax does
        self.orders = False  # whether it chooses among equal ones in an unspecified way
        self.overwrites = False  # whether it writes by index, where repeated indices would race
        self.coarsest_eps = 0.0  # of all that it computes, under autocast or in TF32 too
        self.needs_range_check = False
        self.constants: Constants = {}
        self._names: set[str] = set()

    @property
    def differentiates_attention(self) -> bool:
        is_fused = any("attention" in name and name.endswith("backward") for name in self._names)
        return is_fused or (SOFTMAX_BACKWARD in self._names and bool(self._names & _PRODUCTS))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__.strip("_")
        self.needs_range_check |= name == _TAKES_PROBABILITIES
        if not func.is_view:
            self.coarsest_eps = max([self.coarsest_eps, *(_eps(name, each) for each in tensors(result))])
        for each in (*args, *(kwargs or {}).values()):
            if isinstance(each, float) and each in _WIDER_CONSTANTS:
                self.constants.setdefault((func, _WIDER_CONSTANTS[each]), each)
        self._names.add(name)
        self.picks |= name in PICKS
        self.orders |= breaks_ties_freely(name, kwargs or {})
        self.overwrites |= name in _OVERWRITES and not named_arguments(func, args, kwargs).get("accumulate")
        self.longest_sum = max(self.longest_sum, _terms(func, args, kwargs, result))
        return result


class Jitter(Mode):
    """Stands for another way to round and to sum. As a function it moves an input; as a mode, every sum
    and every power. Later steps may magnify a power's rounding, as a position does a rotary frequency's.

    Runs come in pairs of opposite sign, so that one of them crosses any threshold that is near.
    """

    def __init__(self, of_inputs: float, of_sums: float, run: int, of_functions: float = 0.0) -> None:
        """The sizes are relative, and `of_sums` grows with the root of the number of terms."""
        super().__init__()
        self._of_inputs, self._of_sums, self._of_functions = of_inputs, of_sums, of_functions
        self._sign, self._seed = (-1) ** run, run // 2 << 16

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._moved(tensor, self._of_inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        terms = _terms(func, args, kwargs, result)
        if terms > 1 and isinstance(result, Tensor) and not func._schema.is_mutable:
            return self._moved(result, self._of_sums * math.sqrt(terms))
        if (
            func.overloadpacket.__name__ in _POWERS
            and not func._schema.is_mutable
            and not _is_whole_power(args)
        ):
            return self._moved(result, self._of_functions)
        return result

    def _moved(self, tensor: Tensor, size: float) -> Tensor:
        if not (is_float(tensor) or tensor.is_complex()):
            return tensor
        moved = torch.addcmul(tensor, self._noise(tensor), tensor, value=size)
        return torch.where(moved.isfinite(), moved, tensor)

    def _noise(self, like: Tensor) -> Tensor:
        self._seed += 1
        generator = torch.Generator(like.device).manual_seed(self._seed)
        return (
            torch.randn(like.shape, generator=generator, device=like.device).mul_(self._sign).to(like.dtype)
        )


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})


def breaks_ties_freely(operation: str, arguments: dict[str, Any]) -> bool:
    return operation in _ORDERS and not arguments.get("stable")


def _is_whole_power(args: Any) -> bool:
    """Such as a square, which is a product."""
    return isinstance(exponent := args[-1], int | float) and exponent % 1 == 0


def _eps(operation: str, result: Tensor) -> float:
    if not is_float(result):
        return 0.0
    if result.is_cuda and result.dtype == torch.float32 and operation in _PRODUCTS | _BY_CUDNN:
        backends: Any = torch.backends
        cudnn = backends.cudnn.rnn if "rnn" in operation else backends.cudnn.conv
        if (cudnn if operation in _BY_CUDNN else backends.cuda.matmul).fp32_precision == "tf32":
            return _TF32_EPS
    return torch.finfo(result.dtype).eps


def _terms(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """How many an operation adds up for one element. Where that is not known, the most that it could."""
    name = func.overloadpacket.__name__.strip("_")
    if func.is_view or torch.Tag.pointwise in func.tags or name in _SUM_NOTHING:
        return 1
    arguments = named_arguments(func, args, kwargs)
    arguments.pop("out", None)
    operands, results = tensors(list(arguments.values())), tensors(result)
    if not (operands and results) or not any(
        each.is_floating_point() or each.is_complex() for each in operands
    ):
        return 1
    if name in _PRODUCTS:
        return operands[-2].shape[-1]
    if name == "convolution":
        return math.prod(operands[1].shape[1:])
    if name in ("nll_loss_forward", "nll_loss2d_forward"):  # it picks one term for each label
        return operands[1].numel()
    if shape := arguments.get("normalized_shape"):
        return math.prod(shape)
    shape, dims = operands[0].shape, arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if dims and all(-len(shape) <= dim < len(shape) for dim in dims):
        return math.prod(shape[dim] for dim in dims)
    largest = max(operands, key=Tensor.numel)
    # A GPU's attention also returns the state of its random numbers, which is no sum.
    sums = [each for each in results if each.is_floating_point() or each.is_complex()] or results
    smallest = min((each.numel() for each in sums if each.numel()), default=1)
    return max([*largest.shape, largest.numel() // smallest])


class InFloat64(Mode):
    """Also where the function casts, or holds constants of its own. Those of its dtype, such as eps, stay."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self._constants = constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def change(item: Any) -> Any:
            return self._constants.get((func, item), item) if isinstance(item, float) else widen(item)

        args, kwargs = tree_map(change, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map(widen, result)


def widen(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return _WIDER.get(item, item)
    return item.to(_WIDER[item.dtype]) if isinstance(item, Tensor) and item.dtype in _WIDER else item
