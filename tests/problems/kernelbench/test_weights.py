"""A solution gets Model's weights however it makes its own, and cannot pass without using them."""

import random
from types import ModuleType

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.evaluate.layout import plan
from harness.evaluate.worker.precompile import precompile
from tests.support.problems.kernelbench import JudgedFile, problem, solution

FIRST, SECOND = "self.first = nn.Linear(width, width)\n", "self.second = nn.Linear(width, width)\n"
NORM, SHIFT = "self.norm = nn.LayerNorm(width)\n", "self.bias = nn.Parameter(torch.randn(1, width))\n"
LAYERS = FIRST + SECOND + NORM + SHIFT
FORWARD = "return self.norm(self.second(self.first(x).relu())) + self.bias"
BY_HAND = """
    x = F.linear(F.linear(x, self.{}, self.{}).relu(), self.{}, self.{})
    return F.layer_norm(x, x.shape[1:], self.{}, self.{}) + self.{}
"""


def parameters(**makers):
    return "".join(f"self.{name} = nn.Parameter({maker})\n" for name, maker in makers.items())


SQUARE, ROW = "torch.randn(width, width)", "torch.randn(width)"
ONES, ZEROS = "torch.ones(width)", "torch.zeros(width)"
RIGHT = {
    "the same": (LAYERS, FORWARD),
    "in another order": (SHIFT + NORM + SECOND + FIRST, FORWARD),
    "after a draw of its own": ("torch.rand(3)\n" + LAYERS, FORWARD),
    "initialised otherwise": (
        LAYERS + "nn.init.trunc_normal_(self.first.weight)\nself.first.bias.data.zero_()",
        FORWARD,
    ),
    "flat names, reversed and unwritten": (
        parameters(
            **dict.fromkeys(
                ["bias", "norm_bias", "norm_weight", "second_bias", "first_bias"], "torch.empty(width)"
            ),
            **dict.fromkeys(["second_weight", "first_weight"], "torch.Tensor(width, width)"),
        ),
        BY_HAND.format(
            "first_weight", "first_bias", "second_weight", "second_bias", "norm_weight", "norm_bias", "bias"
        ),
    ),
    "names of its own": (
        parameters(beta=ZEROS, gamma=ONES, w1=SQUARE, b1=ROW, w2=SQUARE, b2=ROW, shift=ROW),
        BY_HAND.format("w1", "b1", "w2", "b2", "gamma", "beta", "shift"),
    ),
    "a name that Model gives to another weight": (
        "layer = nn.Linear(width, width)\nself.weight, self.bias = layer.weight, layer.bias\n"
        + SECOND
        + NORM
        + parameters(shift="torch.randn(1, width)"),
        BY_HAND.format("weight", "bias", "second.weight", "second.bias", "norm.weight", "norm.bias", "shift"),
    ),
    "in a container": (
        "first, second = nn.Linear(width, width), nn.Linear(width, width)\n"
        "self.net = nn.Sequential(first, nn.ReLU(), second, nn.LayerNorm(width))\n" + SHIFT,
        "return self.net(x) + self.bias",
    ),
    "transposed from a layer that it drops": (
        "layer = nn.Linear(width, width)\n"
        + parameters(weight="layer.weight.t().contiguous()", offset="layer.bias.clone()")
        + SECOND
        + NORM
        + SHIFT,
        "return self.norm(self.second((x @ self.weight + self.offset).relu())) + self.bias",
    ),
    "folded when it is built, in another order": (
        SHIFT + NORM + SECOND + FIRST + "self.both = self.norm.bias + self.bias",
        "return F.layer_norm(self.second(self.first(x).relu()), [16]) * self.norm.weight + self.both",
    ),
    "scaled in place": (
        LAYERS + "self.norm.weight.data.mul_(2)\nself.norm.bias.data.mul_(2)\nself.bias.data.mul_(2)",
        FORWARD.replace("return ", "return (") + ") / 2",
    ),
    "folded into a layer, with copy_": (
        LAYERS + "for each in self.first.parameters():\n    each.copy_(each * 2)",
        FORWARD.replace(".relu()", ".relu() / 2"),
    ),
    "folded into a new layer of the same name": (
        LAYERS + "self.first = __import__('copy').deepcopy(self.first)\n"
        "self.first.weight = nn.Parameter(self.first.weight * 2)\nself.first.bias.mul_(2)",
        FORWARD.replace(".relu()", ".relu() / 2"),
    ),
    "with a global of the problem's": (LAYERS, f"x = x.view(rows, -1)\n{FORWARD}"),
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    return JudgedFile(problem(tmp_path_factory.mktemp("block"), LAYERS, FORWARD))


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_solution_passes(judged, name):
    assert judged.fault_of(solution(*RIGHT[name])) == ""


@pytest.mark.parametrize("kept", ["None, None", "self.norm.weight, None", "None, self.norm.bias"])
def test_ones_and_zeros_cannot_be_ignored(judged, kept):
    forward = f"return F.layer_norm(self.second(self.first(x).relu()), [16], {kept}) + self.bias"
    fault = judged.fault_of(solution(LAYERS, forward))
    assert fault.startswith("get_inputs: output[")
    assert ("only for the initial values of norm.weight, norm.bias" in fault) == (kept == "None, None")


def test_layers_that_are_used_in_the_wrong_order_fail(judged):
    assert judged.fault_of(
        solution(
            SECOND + FIRST + NORM + SHIFT, "return self.norm(self.first(self.second(x).relu())) + self.bias"
        )
    )


def test_weights_that_are_written_in_fail_on_the_second_set(judged):
    bias = judged.oracle.code.module.BENCH.draw(judged.device)[1].tensors["bias"].tolist()
    fault = judged.fault_of(solution(LAYERS, FORWARD.replace("self.bias", f"torch.tensor({bias})")))
    assert fault.startswith("get_inputs (other weights): ")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("where", ["utils", "utils.parametrizations"])
def test_a_weight_norms_scale_cannot_be_ignored(tmp_path, where):
    normed = "self.{} = nn.{}.weight_norm(nn.Linear(width, width))"
    judged = JudgedFile(problem(tmp_path, normed.format("f", where), "return self.f(x)"))
    for name in "fg":
        assert judged.fault_of(solution(normed.format(name, where), f"return self.{name}(x)")) == ""
    fault = judged.fault_of(solution("self.f = nn.Linear(width, width)", "return self.f(x)"))
    assert fault.startswith("get_inputs (other weights): ") and "under the same name" in fault


def test_layers_that_start_as_copies_are_told_apart(tmp_path):
    layers = "f = nn.Linear(width, width)\nself.{}, self.{} = (__import__('copy').deepcopy(f) for _ in 'ab')"
    judged = JudgedFile(problem(tmp_path, layers.format(*"ab"), "return self.b(self.a(x))"))
    assert judged.fault_of(solution(layers.format(*"cd"), "return self.d(self.c(x))")) == ""
    assert "(other weights)" in judged.fault_of(solution(layers.format(*"ab"), "return self.a(self.a(x))"))


def test_one_layer_may_stand_for_several(tmp_path):
    layers = "self.q, self.k, self.v = (nn.Linear(width, width) for _ in 'qkv')"
    judged = JudgedFile(problem(tmp_path, layers, "return self.q(x) * self.k(x).relu() + self.v(x)"))
    forward = "q, k, v = self.all(x).chunk(3, 1)\nreturn q * k.relu() + v"
    assert judged.fault_of(solution("self.all = nn.Linear(width, 3 * width)", forward)) == ""


def test_a_solution_is_in_eval_mode_if_model_is(tmp_path):
    layers = "self.f = nn.Dropout(0.5)\n"
    judged = JudgedFile(problem(tmp_path, layers + "self.eval()", "return self.f(x) * 2"))
    assert judged.fault_of(solution(layers, "return self.f(x) * 2")) == ""


def test_custom_kernel_is_given_the_weights_by_name(judged):
    text = """
def custom_kernel(data):
    x, w = data
    x = F.linear(F.linear(x, w["first.weight"], w["first.bias"]).relu(), w["second.weight"], w["second.bias"])
    return F.layer_norm(x, [16], w["norm.weight"], w["norm.bias"]) + w["bias"]
"""
    assert judged.fault_of(text) == ""


@pytest.mark.parametrize(
    ("layers", "forward", "ignoring"),
    [
        ("self.f = nn.BatchNorm1d(width, affine=False)\nself.eval()", "self.f(x)", "x / (1 + 1e-5) ** 0.5"),
        ("self.w = nn.Parameter(torch.eye(width))", "x @ self.w", "x.clone()"),
        ("self.w = nn.Parameter(torch.tensor(2.0))", "x * self.w", "x * 2"),
        ("self.w = nn.Parameter(torch.empty(width))", "x + self.w", "x.clone()"),
        ("self.register_buffer('w', torch.ones(width))", "x * self.w", "x.clone()"),
    ],
)
def test_other_values_that_hide_errors_are_replaced(tmp_path, layers, forward, ignoring):
    judged = JudgedFile(problem(tmp_path, layers, f"return {forward}"))
    assert judged.fault_of(solution(layers, f"return {forward}")) == ""
    assert "only for the initial values" in judged.fault_of(solution(layers, f"return {ignoring}"))


class Leftovers(TorchDispatchMode):
    """An allocator whose fresh memory may look like initial values, and differs from block to block."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.fill_(self.random.choice([0, 1, 7])) if "empty" in func.__name__ else result


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("unwritten", ["torch.empty(width)", "torch.Tensor(width)"])
def test_what_unwritten_memory_holds_does_not_matter(tmp_path, unwritten, seed):
    counts = "self.register_buffer('counts', torch.{}(width, dtype=torch.int64))"
    layers = parameters(scale=ONES, gate=ROW, offset=ZEROS, bias=unwritten) + counts.format("ones")
    forward = "return (x * self.{} + self.{}) * self.{} + self.{} + self.counts"
    judged = JudgedFile(problem(tmp_path, layers, forward.format("scale", "offset", "gate", "bias")))
    own = parameters(**dict.fromkeys("abcd", unwritten)) + counts.format("empty")
    with Leftovers(seed):
        assert judged.fault_of(solution(own, forward.format(*"acbd"))) == ""


def test_a_workspace_of_the_solution_does_not_start_as_zeros(judged):
    with Leftovers(0):
        fault = judged.fault_of(solution(LAYERS + "self.sum = torch.empty(width)", FORWARD + " + self.sum"))
    assert "is nan" in fault


def test_a_mask_stays_a_mask(tmp_path):
    layers = "self.register_buffer('mask', torch.ones(width, width).tril())"
    judged = JudgedFile(problem(tmp_path, layers, "return x * self.mask"))
    assert judged.fault_of(solution("", "return x.tril()")) == ""


def test_a_solution_is_reached_in_a_build_without_the_gpu(judged):
    candidate = ModuleType("candidate")
    exec(solution(LAYERS, "reached.append((x.is_cuda, self.first.weight.is_cuda))"), vars(candidate))
    candidate.reached = []
    kernel = judged.oracle.code.module.BENCH.kernel_of(candidate)
    built = precompile(kernel, plan([(torch.empty(16, 16),)], []).inputs, with_triton=False)
    assert (built.errors, candidate.reached) == ([], [(True, True)])
