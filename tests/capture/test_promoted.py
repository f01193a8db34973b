"""The promoted file of a module or a function: its guard, its operator, and `apply`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.problems.standalone.calling import with_backward
from harness.problems.standalone.fingerprints import fingerprint
from tests.support.recorded import judged, promoted, record
from tests.support.tiny_model import KERNEL, MODEL

OWN_FUNCTION = """\
import torch


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, gain):
        output, ctx.scale = forward((x, weight, gain))
        ctx.data = x, weight, gain
        return output

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.is_contiguous()
        return backward(ctx.data, ctx.scale, gradient)


def custom_kernel(data):
    return Norm.apply(*data)
"""
KERNELS = {"with_backward": KERNEL, "own function": f"{KERNEL}\n{OWN_FUNCTION}", "plain torch": None}


@pytest.fixture
def code(imported, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    with torch._dynamo.config.patch(disable=False):
        yield imported(MODEL)
    torch.compiler.reset()


def activations():
    return torch.randn(4, 8, 16, requires_grad=True)


def results(function, x, parameters):
    output = function(x)
    return output, torch.autograd.grad(output.sin().sum() + output.sum(), [x, *parameters])


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_operator_passes_opcheck_and_compiles_under_autocast(code, imported, tmp_path, kernel):
    norm, x = code.RMSNorm(16), activations()
    nn.init.normal_(norm.weight)
    with torch.autocast("cpu", torch.bfloat16):
        recorded = record(norm, x)
    file = promoted(judged(tmp_path / "norm", recorded), imported, KERNELS[kernel])
    expected = results(norm, x, [norm.weight])
    file.apply(norm)
    for function in (norm, compiled(norm)):
        calls = file.kernel_calls()
        assert_close(results(torch.autocast("cpu", torch.bfloat16)(function), x, [norm.weight]), expected)
        assert file.kernel_calls() == calls + 1
    with torch.autocast("cpu", torch.bfloat16):
        operator = file.operator((x, norm.weight, 1.5))
    assert set(torch.library.opcheck(*operator).values()) == {"SUCCESS"}


@pytest.fixture
def applied(code, imported, tmp_path):
    file = promoted(judged(tmp_path / "norm", record(code.RMSNorm(16), activations())), imported, KERNEL)
    return file, file.apply(code.RMSNorm(16)), code.RMSNorm(16)


def test_only_verified_calls_reach_the_kernel(applied):
    file, ours, theirs = applied
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(x := activations()), theirs(x))
    with torch.inference_mode():
        assert_close(ours(x), theirs(x))
    misaligned = torch.randn(513)[1:].view(4, 8, 16)
    for other in (torch.randn(4, 9, 16), x.double(), torch.randn(8, 4, 16).transpose(0, 1), misaligned):
        assert_close(ours(other), theirs(other))
    assert_close(torch.vmap(ours)(many := torch.randn(2, 4, 8, 16)), theirs(many))
    ours.gain = theirs.gain = 2.0
    assert_close(ours(x), theirs(x))
    assert file.kernel_calls() == 0


def test_a_call_that_needs_fewer_gradients_does_too(applied):
    file, ours, theirs = applied
    x = activations()
    with torch.no_grad():
        assert not ours(x).requires_grad
    for each in (ours, theirs):
        each(x=x.detach()).sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert file.kernel_calls() == 2 and x.grad is None


def test_a_second_derivative_is_refused(applied):
    with pytest.raises(RuntimeError, match="second derivative was not verified"):
        torch.autograd.grad(applied[1](x := activations()).sum(), x, create_graph=True)


def test_several_files_keep_the_parameters_and_the_keys(code, imported, tmp_path):
    model, tokens = code.Model(), torch.randint(50, (4, 8))
    files = [
        promoted(judged(tmp_path / name, record(module, activations())), imported, kernel)
        for name, module, kernel in [
            ("linear", model.mlp.net[0], None),
            ("mlp", model.mlp, None),
            ("norm", model.first, KERNEL),
        ]
    ]
    before, keys, expected = list(model.parameters()), list(model.state_dict()), model(tokens)
    for file in files + files:
        assert file.apply(model) is model
    assert list(map(id, model.parameters())) == list(map(id, before)) and list(model.state_dict()) == keys
    assert inspect.signature(model.first.forward) == inspect.signature(code.RMSNorm(1).forward)
    assert_close(model(tokens), expected)
    assert_close(compiled(model)(tokens), expected)
    assert [file.kernel_calls() for file in files] == [0, 2, 4]

    for saved in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert type(saved.first) is code.RMSNorm
        assert_close(saved(tokens), expected)

    # A kernel for the whole MLP would skip each of these.
    hook = model.mlp.net[1].register_forward_hook(lambda *_: None)
    model(tokens)
    hook.remove()
    model.mlp.net[1] = nn.ReLU()
    assert not torch.allclose(model(tokens), expected)
    assert [file.kernel_calls() for file in files] == [2, 2, 8]


@pytest.mark.parametrize(
    ("old", "new"), [("EPS = 1e-6", "EPS = 0.1"), (".mean(-1", ".sum(-1"), ("x * _", "x / _")]
)
def test_a_module_whose_code_has_changed_keeps_its_own(applied, imported, old, new):
    file, changed = applied[0], imported(MODEL.replace(old, new), "changed").RMSNorm(16)
    with pytest.warns(UserWarning, match="not as it was verified"):
        file.apply(changed)(activations())
    assert file.kernel_calls() == 0


def test_classes_of_one_name_around_different_functions_are_told_apart(imported, tmp_path):
    text = """\
from torch import nn

def around(function):
    class Wrapped(nn.Module):
        def forward(self, x):
            return function(x)
    return Wrapped()
"""
    around = imported(text).around
    functions = imported(
        "def double(x):\n    return 2 * x\n\ndef square(x):\n    return x * x\n", "functions"
    )
    model, x = nn.Sequential(around(functions.double), around(functions.square)), torch.randn(8)
    file = promoted(judged(tmp_path / "problem", record(model[0], x)), imported)
    assert_close(file.apply(model)(x), 4 * x * x)
    assert file.kernel_calls() == 1


def test_functions_keep_their_signatures_and_compile_side_by_side(code, imported, tmp_path):
    logits, labels, x = torch.randn(4, 8, 50, requires_grad=True), torch.randint(50, (4, 8)), activations()
    loss = promoted(
        judged(tmp_path / "loss", record(code.loss_of, logits, labels, ignore_index=-100)), imported
    )
    scale = promoted(judged(tmp_path / "scale", record(code._scale, x)), imported)
    assert list(inspect.signature(loss.loss_of).parameters) == ["logits", "labels", "ignore_index"]

    def both(first, second):
        def function(x):
            verified = first(logits, labels=labels, ignore_index=-100) + second(x)
            return verified + first(logits, labels, ignore_index=3) + second(x[:1])

        return function

    ours, expected = both(loss.loss_of, scale._scale), results(both(code.loss_of, code._scale), x, [logits])
    assert_close(results(ours, x, [logits]), expected)
    assert_close(results(compiled(ours), x, [logits]), expected)
    assert loss.kernel_calls() == scale.kernel_calls() == 2


def test_the_baseline_of_a_module_compiles_whole(code, imported, tmp_path):
    problem = judged(tmp_path / "mlp", record(code.MLP(16), activations()))
    reference = problem.oracle.code.module
    data = reference.generate_input(**problem.tests[0].params)
    original = imported(problem.problem.support_files()["original.py"], "baseline")
    assert_close(compiled(original.call_module)(*data), reference.ref_kernel(data))


SPREAD_OUT = """\
import torch
import helpers
from helpers import twice

PAIR, INNER, DEFAULT, weight = (1.0, 2.0), 3.0, 4.0, 0

class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 5

class Target(torch.nn.Module):
    def forward(self, x, gain=DEFAULT):
        return Own.apply(twice(x)) * PAIR[0] * sum([INNER for _ in x]) * gain * helpers.GAIN * self.weight
"""


@pytest.mark.parametrize("changed", ["(1.0", "3.0", "4.0", "* 5", "= 6", "x * 2", ", 0"])
def test_a_fingerprint_covers_all_that_a_capture_copies_and_no_more(imported, changed):
    def taken(name, new):
        imported("GAIN = 6\n\ndef twice(x):\n    return x * 2\n".replace(changed, new), "helpers")
        return fingerprint(imported(SPREAD_OUT.replace(changed, new), name).Target(), ["forward"])

    # The global `weight` only shares its name with an attribute.
    assert (taken("before", changed) == taken("after", f"{changed} + 1")) == (changed == ", 0")


def test_the_operators_name_depends_only_on_the_files(code, imported, tmp_path):
    problem, x = judged(tmp_path / "scale", record(code._scale, activations())), activations()
    text = f"from reference import ref_kernel as custom_kernel  # {tmp_path}\n"
    first, second, other = (
        promoted(problem, imported, each).operator((x,))[0]._name for each in (text, text, f"{text}\n")
    )
    assert second == f"{first}_again" and not other.startswith(first)


def counting_kernel():
    def forward(data):
        x, count = data
        count += 1
        return (x.flatten() * count).view(x.shape), ()

    return with_backward(forward, lambda data, saved, gradient: (gradient * data[1], None))


def test_a_kernels_output_may_be_changed_in_place_and_its_buffer_updated_again():
    kernel, x, count = counting_kernel(), torch.tensor([[-1.0, 2.0]], requires_grad=True), torch.tensor(0)
    (kernel((x, count)).relu_() + kernel((x, count))).sum().backward()
    assert x.grad.tolist() == [[2, 3]]
    with torch.inference_mode():
        assert counting_kernel()((x, torch.tensor(1))).tolist() == [[-2, 4]]


def test_an_argument_that_is_changed_before_the_backward_is_explained():
    x = torch.ones(2, requires_grad=True) * 2
    x += counting_kernel()((x, torch.tensor(0)))
    with pytest.raises(RuntimeError, match=r"x = x \+ layer"):
        x.sum().backward()
