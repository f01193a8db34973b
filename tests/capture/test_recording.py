"""What is copied out of the user's code, and what is refused."""

import sys

import pytest
import torch
from torch import nn

from harness.capture.inside.calls import Call
from harness.capture.inside.recording import Recorder
from harness.capture.inside.timeline import Timeline
from tests.support.recorded import judged, record

HEAD = """\
import collections, dataclasses, functools, math
import torch
import helpers
from torch import nn

LOG, TABLE, COUNT = [], torch.ones(4), 0
Pair = collections.namedtuple("Pair", "a b")


class Target(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.kept, self.inner, self.drop = 0, [], nn.Linear(4, 4), nn.Dropout()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, extra=None):
"""
HELPERS = "UNUSED = 'private'\nGAIN = 3\n\n\ndef scaled(x):\n    return x * GAIN\n"


@pytest.fixture
def target(imported):
    imported(HELPERS, "helpers")
    return lambda body, rest="": imported(f"{HEAD}        {body}\n{rest}").Target()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("self.seen += 1; return x * 2", "changes self.seen"),
        ("self.kept.append(x); return x * 2", "changes self.kept"),
        ("self.last = x; return x * 2", "changes self.last"),
        ("self.total = self.total + x.sum(); return x * 2", "changes self.total"),
        ("LOG.append(1); return x * 2", "changes the global LOG"),
        ("global COUNT; COUNT += 1; return x * 2", "assigns to the global COUNT"),
        ("return x * TABLE", "reads the global TABLE, a Tensor"),
        ("return self.drop(x)", "draws random numbers"),
        ("return x * __import__('numpy').random.rand()", "draws random numbers"),
        ("return nn.functional.embedding(torch.arange(2), x, sparse=True)", "has a sparse gradient"),
        ("print(x.shape); return x * 2", "prints"),
        ("open('log.txt', 'a').close(); return x * 2", "changes the file log.txt"),
        ("return x.relu_()", "changes in place a tensor that needs a gradient"),
        ("return collections.OrderedDict(a=x * 2)", "returns a OrderedDict"),
        ("return x.argmax()", "returns none that has one"),
        ("return Pair(x * 2, x)", "Pair"),
    ],
)
def test_what_no_check_would_see_is_refused_with_its_cause(target, body, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in record(target(body), torch.randn(3, 4, requires_grad=True) * 2).refusal


def test_an_argument_that_is_no_data_and_a_hook_inside_are_refused(target):
    module = target("return self.inner(x)")
    assert "gets extra as a object" in record(module, torch.randn(3, 4), extra=object()).refusal
    assert "use_cache=False" in record(module, torch.randn(3, 4), extra=type("Cache", (), {})()).refusal
    assert "Choose ReLU itself" in record(module, torch.randn(3, 4), extra=nn.ReLU()).refusal
    module.inner.register_forward_hook(lambda *_: None)
    assert "has a hook or a replaced forward on inner" in record(module, torch.randn(3, 4)).refusal


def test_only_the_code_and_the_attributes_that_it_uses_are_copied(target, tmp_path):
    rest = """
    @property
    def width(self):
        return self.config.width

    def unused(self):
        return "private"


@dataclasses.dataclass
class Config:
    width: int = 4
    token: str = "private"


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return helpers.scaled(x)

    @staticmethod
    def backward(ctx, gradient):
        return helpers.scaled(gradient)


Target.config = None
"""
    module = target("return Twice.apply(self.inner(x)) / math.sqrt(self.width)", rest)
    module.config = __import__("model").Config()
    recorded = record(module, torch.randn(3, 4))
    assert recorded.group.names == ["x", "inner.weight", "inner.bias", "config.width"]
    files = judged(tmp_path / "problem", recorded).problem.support_files()
    assert "private" not in "".join(files.values()) and "Dropout" not in files["original.py"]


@pytest.mark.parametrize(
    ("factor", "names"), [("1", ["x", "seen"]), ("module.layer_idx", ["x", "seen", "layer_idx"])]
)
def test_a_layers_index_is_data_only_if_it_is_read(target, factor, names):
    rest = f"\ndef helper(module, x):\n    return x * vars(module)['se' + str('en')] * {factor}\n"
    module = target("return helper(self, x) if extra is None else extra[self.layer_idx]", rest)
    module.layer_idx = 7
    recorded = record(module, torch.randn(3, 4))
    assert not recorded.refusal and [name for name in recorded.group.names if name != "training"] == names


def test_a_buffer_that_is_updated_in_place_is_checked(tmp_path):
    problem = judged(tmp_path / "problem", record(nn.BatchNorm1d(4), torch.randn(8, 4)))
    reference = problem.oracle.code.module.ref_kernel
    assert problem.training_fault(reference) == ""

    def forgets(data):
        return reference(tuple(each.clone() if torch.is_tensor(each) else each for each in data))

    assert "updates" in problem.training_fault(forgets)


def test_a_decorator_that_changes_the_result_is_refused(imported):
    text = """\
import functools
from torch import nn

def doubled(function):
    return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))

class Target(nn.Module):
    @doubled
    def forward(self, x):
        return x + 1
"""
    assert "another result than a copy" in record(imported(text).Target(), torch.randn(3)).refusal


def test_a_long_case_name_ends_after_a_whole_shape(target, tmp_path):
    module = target("return x * sum(extra).sum()")
    recorded = record(module, torch.randn(3, 4), extra=[torch.randn(11, 12) for _ in range(12)])
    (case,) = judged(tmp_path / "problem", recorded).tests
    assert case.params["inputs"] == f"3x4,{'11x12,' * 8}..."


def test_a_global_that_the_script_changes_between_calls_is_refused(target):
    module, recorder = target("return x * COUNT"), Recorder(Timeline())
    call = Call("Target", module, module, (torch.ones(3),), {})
    for count in (1, 1, 2):
        assert not any(each.refusal for each in recorder.recorded.values())
        sys.modules["model"].COUNT = count
        recorder.record(call, lambda owners: call())
    assert "the global COUNT, which the script changes" in list(recorder.recorded.values())[-1].refusal
