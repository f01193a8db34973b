"""A promoted model that differs from the verified one in more than its named weights."""

import pytest
import torch

from tests.support.problems.kernelbench import imported, problem, promote, solution


@pytest.mark.parametrize(
    ("layers", "forward", "width"),
    [
        ("self.sizes = [width]", "return x * self.sizes[0]", 3),
        ("self.all = [nn.Linear(width, width)]", "return self.all[0](x)", 16),
        ("self.all = (torch.randn(width),)", "return x * self.all[0]", 16),
    ],
)
@torch.no_grad()
def test_what_the_solution_is_not_given_sends_the_call_to_the_original(tmp_path, layers, forward, width):
    kind = imported(promote(problem(tmp_path, layers, forward), solution(layers, forward))).ModelNew
    torch.manual_seed(0)
    model, x = kind(width), torch.rand(16, 16)
    assert torch.equal(model(x), kind.__base__.forward(model, x))


@torch.no_grad()
def test_a_parametrized_layer_gets_the_kernel_and_its_own_weights(tmp_path):
    layers = "self.f = nn.utils.parametrizations.weight_norm(nn.Linear(width, width))"
    marked = solution(layers, "return self.f(x) + 1")
    kind = imported(promote(problem(tmp_path, layers, "return self.f(x)"), marked)).ModelNew
    torch.manual_seed(0)
    model, x = kind(16), torch.rand(16, 16)
    model.f.parametrizations.weight.original0.mul_(2)
    torch.testing.assert_close(model(x), model.f(x) + 1)
