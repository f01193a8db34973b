"""`qr` and `qr_list`, from the text that a promotion writes."""

import importlib.util
import pickle
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.testing import assert_close

from harness.core.bundle import bundle
from harness.core.sources import Source
from harness.problems import load_problem

QR = load_problem("qr_explicit")
SEED = (Path(__file__).resolve().parents[2] / "seed_kernels" / "explicit_torch.py").read_text()
CLOSE = {"rtol": 1e-4, "atol": 1e-4}

# The seed, which insists on its contract and notes its calls.
WATCHED = f"""{SEED}
seed = custom_kernel

def custom_kernel(a):
    assert a.dim() == 3 and a.is_contiguous() and a.data_ptr() % 16 == 0 and not a.requires_grad
    custom_kernel.calls.append(tuple(a.shape))
    custom_kernel.precision = torch.backends.mkldnn.matmul.fp32_precision
    return seed(a)

custom_kernel.calls = []
"""
ONE_ALLOCATION = """
import torch

def custom_kernel(a):
    q, r = torch.linalg.qr(a)
    both = torch.cat((q.flatten(), r.flatten()))
    return both[: q.numel()].view(q.shape), both[q.numel() :].view(r.shape)
"""
# Gram-Schmidt, for square and tall matrices of full rank. It never waits for the device.
CAPTURABLE = """
import torch

def custom_kernel(a):
    q = a.clone()
    for j in range(a.shape[2]):
        column, later = q[:, :, j : j + 1], q[:, :, j + 1 :]
        column /= column.norm(dim=1, keepdim=True)
        later -= column * (column * later).sum(dim=1, keepdim=True)
    return q, (q.mT @ a).triu()
"""


def forms(device="cpu", contract="strict"):
    cases = QR.tests(device), QR.benchmarks(device)
    return QR.oracle(contract).self_test(*cases, torch.device(device)).forms


def load(folder, kernel, verified=None):
    path = folder / "submission.py"
    path.write_text(
        bundle(Source({"kernel.py": kernel}), entry=QR.entry(forms() if verified is None else verified))
    )
    spec = importlib.util.spec_from_file_location(folder.name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def promoted(tmp_path_factory):
    return load(tmp_path_factory.mktemp("promoted"), WATCHED)


@pytest.fixture
def calls(promoted):
    noted = promoted.custom_kernel.__wrapped__.calls
    noted.clear()
    return noted


@pytest.fixture
def compiling(monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    with torch._dynamo.config.patch(disable=False):
        yield
    torch.compiler.reset()


def normal(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


def assert_as_torch(result, a, mode="reduced"):
    assert type(result) is torch.return_types.linalg_qr
    assert_close(tuple(result), tuple(torch.linalg.qr(a, mode)), **CLOSE)


def gradient(qr, a):
    a = a.clone().requires_grad_()
    q, r = qr(a)
    return torch.autograd.grad((q, r), a, (normal(*q.shape, seed=1).to(a), normal(*r.shape, seed=2).to(a)))[0]


@given(
    leading=st.lists(st.integers(1, 3), max_size=3),
    m=st.integers(1, 12),
    n=st.integers(1, 12),
    mode=st.sampled_from(["reduced", "r"]),
    layout=st.sampled_from(["contiguous", "transposed", "unaligned", "expanded"]),
)
def test_the_kernel_gives_torchs_result_for_any_dimensions(promoted, leading, m, n, mode, layout):
    a = normal(*leading, m, n)
    a = {
        "contiguous": a,
        "transposed": a.mT.contiguous().mT,
        "unaligned": torch.cat((torch.zeros(1), a.flatten()))[1:].view_as(a),
        "expanded": a.expand(2, *a.shape),
    }[layout]
    calls, before = promoted.custom_kernel.__wrapped__.calls, a.clone()
    calls.clear()
    assert_as_torch(promoted.qr(a, mode=mode), a, mode)
    assert calls == [(a.numel() // (m * n), m, n)] and torch.equal(a, before)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("a", "mode"),
    [
        (normal(5, 3, dtype=torch.float64), "reduced"),
        (normal(5, 3, dtype=torch.complex64), "r"),
        (normal(5, 3), "complete"),
        (normal(0, 5, 3), "reduced"),
        (normal(5, 0), "reduced"),
        (normal(258, 258), "reduced"),
        (normal(4097, 2), "r"),
        (normal(5, 3).as_subclass(Subclass), "reduced"),
    ],
)
def test_the_rest_goes_to_torch(promoted, calls, a, mode):
    assert_as_torch(promoted.qr(a, mode), a, mode)
    assert calls == []


def test_another_device_and_out_go_to_torch(promoted, calls):
    assert promoted.qr(torch.empty(5, 3, device="meta")).R.shape == (3, 3)
    a, out = normal(5, 3), (torch.empty(0), torch.empty(0))
    promoted.qr(a, out=out)
    assert_close(out, tuple(torch.linalg.qr(a)))
    assert calls == []


@pytest.mark.parametrize("verified", [["('sm_90', 4, 9, 9)"], [], forms(contract="contest")])
def test_a_kernel_gets_nothing_that_it_was_not_verified_on(tmp_path, verified):
    a = normal(200, 200)  # only the robustness set goes that far
    assert_as_torch(load(tmp_path, "def custom_kernel(a): raise SystemError", verified).qr(a), a)


@pytest.mark.parametrize(
    "arguments", [(normal(3),), (torch.ones(2, 2, dtype=torch.int64),), (normal(2, 2), "raw"), ([[1.0]],)]
)
def test_bad_input_gets_torchs_error(promoted, arguments):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        torch.linalg.qr(*arguments)
    with pytest.raises(theirs.type) as ours:
        promoted.qr(*arguments)
    assert str(ours.value) == str(theirs.value)


def test_a_batch_larger_than_any_verified_is_split(promoted, calls):
    a = normal(5003, 2, 2)
    assert_as_torch(promoted.qr(a), a)
    assert calls == [(5000, 2, 2), (3, 2, 2)]


def test_the_callers_autocast_and_precision_do_not_reach_the_kernel(promoted):
    a = normal(3, 20, 20)
    expected = gradient(torch.linalg.qr, a)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_torch(promoted.qr(a), a)
        assert_close(gradient(promoted.qr, a), expected, rtol=1e-3, atol=1e-3)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        promoted.qr(a)
        assert (promoted.custom_kernel.__wrapped__.precision, matmul.fp32_precision) == ("ieee", "bf16")
    finally:
        matmul.fp32_precision = before


def test_an_inherited_precision_stays_inherited(promoted):
    matmul = torch.backends.mkldnn.matmul
    with torch.backends.flags(fp32_precision="tf32"):
        promoted.qr(normal(3, 3))
        assert (promoted.custom_kernel.__wrapped__.precision, matmul.fp32_precision) == ("ieee", "tf32")
    assert matmul.fp32_precision == "none"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_results_are_edited_in_place_as_torchs_are(promoted, requires_grad):
    a, weight = normal(5, 4, requires_grad=requires_grad), torch.ones(4, requires_grad=True)
    with torch.no_grad():
        untracked = promoted.qr(a)
    for q, r in (untracked, promoted.qr(a), *promoted.qr_list([a, a])):
        q.mul_(weight)
        r.detach_()
    first, second = promoted.qr_list([a, a])
    loss = (first.Q * weight).sum()
    second.Q.zero_()
    loss.backward()
    assert_as_torch(first, a)


def test_an_edit_that_would_spoil_the_gradient_is_refused(promoted):
    q, _ = promoted.qr(normal(5, 4, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.mul_(2).sum().backward()


@pytest.mark.parametrize("shape", [(2, 5, 5), (2, 7, 3), (2, 3, 7), (1, 1, 1)])
def test_gradients_are_torchs(promoted, calls, shape):
    a = normal(*shape)
    assert_close(gradient(promoted.qr, a), gradient(torch.linalg.qr, a), **CLOSE)
    assert calls == [shape]
    # The operator has the same backward in FP64, where finite differences can test it.
    a = a.double().requires_grad_()
    assert torch.autograd.gradcheck(promoted._module._operator, a)
    assert torch.autograd.gradgradcheck(promoted._module._operator, a, fast_mode=True)


def test_gradients_flow_from_r_alone(promoted):
    a = normal(6, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(torch.linalg.qr(a).R.sum(), a)
    assert_close(torch.autograd.grad(promoted.qr(a, "r").R.sum(), a)[0], expected, **CLOSE)


def test_no_other_kind_of_derivative_is_dropped(promoted):
    a, tangent = normal(2, 4, 3), normal(2, 4, 3, seed=1)

    def derivatives(qr):
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(qr(forward_ad.make_dual(a, tangent)).Q).tangent
        return forward, torch.vmap(torch.func.grad(lambda x: qr(x).Q.sum()))(a)

    assert_close(derivatives(promoted.qr), derivatives(torch.linalg.qr))


def test_the_operator_passes_opcheck_even_if_the_kernel_returns_views(tmp_path, compiling):
    promoted = load(tmp_path, ONE_ALLOCATION)
    a = normal(2, 3, 5, requires_grad=True)
    torch.library.opcheck(promoted._module._operator, (a,))
    q, r = promoted.qr(a)
    expected = r.clone()
    q.zero_()
    assert torch.equal(r, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph_that_calls_the_kernel(promoted, calls, compiling, dynamic):
    def function(a):
        assert torch.compiler.is_compiling()
        first, second = promoted.qr_list([a, 2 * a], "r")
        return promoted.qr(a).Q, first.R + second.R

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    a = normal(6, 4)
    expected = gradient(lambda a: (torch.linalg.qr(a).Q, 3 * torch.linalg.qr(a).R), a)
    assert_close(gradient(compiled, a), expected, **CLOSE)
    assert sorted(calls) == [(1, 6, 4), (2, 6, 4)]
    assert_as_torch(torch.compile(promoted.qr, fullgraph=True, dynamic=dynamic, backend="aot_eager")(a), a)


@pytest.mark.parametrize("mode", ["reduced", "r", "complete"])
def test_a_list_is_batched_by_shape_and_keeps_its_order(promoted, calls, mode):
    shapes = [(4, 4), (6, 2), (4, 4), (2, 4, 4), (6, 2), (4, 4)]
    matrices = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)] + [normal(4, 4).double()]
    for result, a in zip(promoted.qr_list(iter(matrices), mode), matrices, strict=True):
        assert_as_torch(result, a, mode)
    assert calls == ([] if mode == "complete" else [(3, 4, 4), (2, 6, 2), (2, 4, 4)])
    assert promoted.qr_list([]) == []


def test_a_list_does_not_stack_what_goes_to_torch(promoted):
    a = normal(4, 4)
    assert [type(q) for q, _ in promoted.qr_list([a, a.as_subclass(Subclass)])] == [torch.Tensor, Subclass]
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_torch(promoted.qr_list([a.half(), a.half()])[0], a.half())


def test_a_list_names_the_item_that_is_no_matrix(promoted):
    with pytest.raises(ValueError, match=r"item 1 has the shape \(3,\)"):
        promoted.qr_list([normal(3, 3), normal(3), normal(3)])
    with pytest.raises(TypeError, match="item 0 is a NoneType"):
        promoted.qr_list([None])


def test_two_kernels_stay_apart_and_one_may_be_imported_twice(promoted, calls, tmp_path, monkeypatch):
    a = normal(4, 4)
    other, again = load(tmp_path, ONE_ALLOCATION), load(tmp_path, WATCHED)
    assert_as_torch(other.qr(a), a)
    assert calls == []
    assert_as_torch(promoted.qr(a), a)
    assert calls == [(1, 4, 4)] and again._module._operator is promoted._module._operator
    monkeypatch.setitem(sys.modules, again.__name__, again)
    assert pickle.loads(pickle.dumps(again.qr)) is again.qr


def test_the_file_reads_no_value_on_the_host(tmp_path):
    """On a GPU that would wait for the device, which a CUDA graph cannot capture."""
    qr = load(tmp_path, CAPTURABLE, ["('cpu', 2, 9, 9)"]).qr
    with torch.autograd.profiler.profile() as profile:
        gradient(qr, normal(5, 9, 4))
    called = {event.name for event in profile.function_events}
    assert {"aten::div_", "aten::cat"} <= called, "the kernel ran, on parts of the batch"
    assert not called & {"aten::item", "aten::nonzero", "aten::equal"}


@pytest.mark.gpu
def test_it_is_captured_in_a_cuda_graph(tmp_path):
    qr = load(tmp_path, CAPTURABLE, forms("cuda")).qr
    a = normal(2, 3, 16, 8).cuda()
    qr(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, r = qr(a)
    a.copy_(normal(2, 3, 16, 8, seed=1))
    graph.replay()
    assert_close(q @ r, a, **CLOSE)
    assert (r.diagonal(dim1=-2, dim2=-1) > 0).all(), "the kernel's signs, which are not torch's"


@pytest.mark.gpu
def test_it_compiles_with_inductor_on_a_gpu(tmp_path, compiling):
    qr = torch.compile(load(tmp_path, SEED, forms("cuda")).qr, fullgraph=True)
    a = normal(3, 16, 8).cuda()
    assert_close(gradient(qr, a), gradient(torch.linalg.qr, a), **CLOSE)
