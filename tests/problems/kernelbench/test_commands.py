"""A KernelBench file and its solution through the real commands, and the file that is promoted."""

import copy
import inspect
import pickle
import sys

import pytest
import torch

from harness.core.sources import Source
from harness.evaluate.faults import CandidateFault
from harness.evaluate.supervisor import static
from harness.problems import load_problem
from tests.support.cli import finish, harness_json, start
from tests.support.problems.kernelbench import imported, problem, promote, solution

NORM, LINEAR = "self.norm = nn.BatchNorm1d(width)\n", "self.f = nn.Linear(width, width)\n"
SHIFT = "self.bias = nn.Parameter(torch.randn(width))\n"
SOLUTION = solution(
    SHIFT + NORM + LINEAR + "self.transposed = self.f.weight.t().contiguous()",
    "torch.kernel_calls = getattr(torch, 'kernel_calls', 0) + 1\n"
    "return self.norm(torch.addmm(self.f.bias, x, self.transposed)) + self.bias",
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    promote(problem(folder, LINEAR + NORM + SHIFT, "return self.norm(self.f(x)) + self.bias"), SOLUTION)
    return folder


@pytest.fixture
def promoted(workspace, monkeypatch):
    monkeypatch.setattr(torch, "kernel_calls", 0, raising=False)
    monkeypatch.setitem(sys.modules, "promoted", module := imported(workspace / "submission.py"))
    return module


@pytest.fixture
def original(workspace):
    return imported(workspace / "7_Block.py", "original").Model(16)


@torch.no_grad()
def test_the_promoted_model_runs_the_kernel_on_whatever_weights_it_holds(promoted, original):
    model, x = promoted.ModelNew(16), torch.rand(16, 16)
    model(x)
    original.norm.weight.normal_()
    model.load_state_dict(original.state_dict())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(x), original(x))
    torch.testing.assert_close(promoted.custom_kernel((x, original.state_dict())), original(x))
    assert torch.kernel_calls == 5


def test_the_promoted_model_has_the_originals_signatures(promoted, original):
    assert inspect.signature(promoted.ModelNew) == inspect.signature(type(original))
    assert inspect.signature(promoted.ModelNew(16).forward) == inspect.signature(original.forward)


def test_other_calls_of_the_promoted_model_go_to_the_original(promoted, original):
    model, x = promoted.ModelNew(16), torch.rand(16, 16)
    model.load_state_dict(original.state_dict())
    model(x).square().sum().backward()
    original(x).square().sum().backward()
    assert torch.equal(model.f.weight.grad, original.f.weight.grad)
    with torch.no_grad():
        for other in (x.T, x[:5]):
            assert torch.equal(model(other), original(other))
        with torch.autocast("cpu"):
            assert torch.equal(model(x), original(x))
        with torch.autograd.forward_ad.dual_level():
            assert torch.equal(model(x), original(x))
        assert torch.equal(model.eval()(x), original.eval()(x))
        assert torch.kernel_calls == 0
        model.train()(x)
        model.norm.eps = original.train().norm.eps = 0.5
        assert torch.equal(model(x), original(x))
    assert torch.kernel_calls == 1


@torch.no_grad()
def test_a_hook_on_a_layer_of_the_promoted_model_runs(promoted):
    model, x = promoted.ModelNew(width=16), torch.rand(16, 16)
    model(x)
    with model.norm.register_forward_hook(lambda layer, inputs, output: output * 0):
        assert torch.equal(model(x), model.bias.expand(16, 16))
    model(x)
    assert torch.kernel_calls == 2


def test_the_promoted_model_runs_in_inference_mode(promoted, original):
    model, x = promoted.ModelNew(16), torch.rand(16, 16)
    with torch.inference_mode():
        for each in (model, promoted.ModelNew(16)):
            each.load_state_dict(original.state_dict())
            torch.testing.assert_close(each(x), original(x))
    with torch.no_grad():
        torch.testing.assert_close(model(x), original(x))
    assert torch.kernel_calls == 3


def test_the_promoted_file_is_verified_behind_a_queue_and_an_export_carries_the_problem(workspace, tmp_path):
    worker = start(tmp_path, "work", "queue", "--device", "cpu")
    try:
        arguments = ("--problem", "7_Block.py", "--backend", f"queue://{tmp_path}/queue")
        record = harness_json(workspace, "submit", "submission.py", *arguments)
    finally:
        worker.terminate()
        finish(worker, status=130)
    assert (record["verified"], record["problem"]) == (True, "7_Block")
    harness_json(workspace, "export", tmp_path / "night.archive")
    (folder,) = harness_json(tmp_path, "import", "night.archive")["problems"]
    ours, theirs = load_problem(str(workspace / "7_Block.py")), load_problem(folder)
    assert (ours.name, ours.digest("cpu")) == (theirs.name, theirs.digest("cpu"))


def test_another_problem_does_not_take_a_model():
    with pytest.raises(CandidateFault, match="only with a KernelBench file"):
        static.check(Source({"kernel.py": SOLUTION}))
    with pytest.raises(CandidateFault, match="does not define ModelNew or custom_kernel"):
        static.check(Source({"kernel.py": "class Model: ..."}), takes_class=True)
