"""Which files can be judged, and on which inputs."""

import pytest

from harness.errors import HarnessError, UsageError
from harness.problems import load_problem
from tests.support.problems.kernelbench import JudgedFile, problem, solution

LINEAR = "self.f = nn.Linear(width, width)\n"
REFUSED = {
    "dropout": (("self.f = nn.Dropout(0.2)", "return self.f(x)"), r"Dropout\(p=0.2.*line 12.*self.eval\(\)"),
    "attention's dropout": (
        ("", "return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)"),
        "random numbers.*probability to 0",
    ),
    "noise that fades": (("", "return x + 1e-30 * torch.randn(16)"), "in randn.*draw them in get_inputs"),
    "Python's noise": (("", "import random\nreturn x * random.random()"), "draws random numbers"),
    "state": (("self.sum = torch.zeros(16)", "self.sum += 1e-3 * x[0]\nreturn x + self.sum"), "keeps state"),
    "an unused input": ((LINEAR, "return self.f.bias.repeat(16, 1)"), "ignores its input. It is the same"),
    "zeros": (
        (LINEAR, "x = self.f(x).amax(1, True)\nreturn x - x.mean(1, True)"),
        "ignores its input. It is all zeros",
    ),
    "ones, but for roundings": (("", "return x.softmax(1).sum(1)"), "hardly depends on its input"),
    "a fixed input": (("", "return x * 2", "[torch.ones(16, 16)]"), "get_inputs returns the same values"),
    "NaN": (("", "return (x - 1).log()"), "NaN in 256 places"),
    "no tensor": (("", "return torch.ones(x)", "[4]"), "must return a list"),
    "no output": (("", "x + 1"), "returned None"),
    "a lazy layer": (("self.f = nn.LazyLinear(4)", "return self.f(x)"), "lazy layer"),
    "a constructor that fails": (
        ("width.size", "return x"),
        r"line 9: Model\(\*get_init_inputs\(\)\) raised Attr",
    ),
    "shapes that do not fit": (("", "return x @ x[1:]"), "line 12: Model.forward raised RuntimeError"),
    "a missing package": (("", "return x", "[]", "import no_such_package"), "no_such_package.*Install it"),
    "petabytes": (("", "return x", "[torch.rand(1 << 25, 1 << 25)]"), "needs at least .* GiB"),
    "an unknown variation": (
        ("", "return x", "[]", "SKIP = ['ragged']"),
        "`SKIP` must be a list of some of 'centred'",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_judged_is_named_as_such(tmp_path, name):
    parts, message = REFUSED[name]
    with pytest.raises(HarnessError, match=message):
        JudgedFile(problem(tmp_path, *parts))


def test_arguments_that_are_no_list_are_named(tmp_path):
    path = problem(tmp_path, "", "return x")
    path.write_text(path.read_text().replace("return [16]", "return {'width': 16}"))
    with pytest.raises(HarnessError, match="must return a list of Model's arguments"):
        JudgedFile(path)


@pytest.mark.parametrize(
    ("layers", "forward"),
    [
        ("self.f = nn.Dropout(0.0)", "return self.f(x) * 2"),
        ("self.f = nn.Dropout(0.5)\nself.eval()", "return self.f(x) * 2"),
        ("self.f = nn.BatchNorm1d(width)", "return self.f(x)"),
        ("self.f = nn.MultiheadAttention(width, 2)", "return self.f(x, x, x)[0]"),
        ("self.f = nn.LSTM(width, width, 2)", "return self.f(x)[1]"),
        (
            "self.last = torch.randn(16, width)",
            "self.last.copy_(x)\nself.last = self.last.tanh()\nreturn self.last + 1",
        ),
        ("self.n = int(torch.ones(2).sum())", "return x[: self.n].argmax()"),
    ],
)
def test_what_only_looks_random_or_stateful_is_judged(tmp_path, layers, forward):
    judged = JudgedFile(problem(tmp_path, layers, forward))
    assert judged.fault_of(solution(layers, forward)) == ""


def test_a_recurrent_layer_has_a_truth_in_float64(tmp_path):
    oracle = JudgedFile(problem(tmp_path, "self.f = nn.GRU(width, width)", "return self.f(x)[0]")).oracle
    (data,) = oracle.generate(load_problem(str(tmp_path / "7_Block.py")).tests("cpu")[0], 1, oracle._device)
    truth = oracle.reference.other_results(data, wide=True)["output"]
    assert 0 < (truth - oracle.reference.results(data)["output"]).abs().max() < 1e-6


def test_an_output_that_only_varied_inputs_move_gets_a_notice(tmp_path):
    judged = JudgedFile(problem(tmp_path, "", "return (x - 2).relu()"))
    assert "all zeros for every draw" in judged.assurance.notices[0]
    assert judged.fault_of(solution("", "return torch.zeros_like(x)")).startswith("get_inputs (centred): ")


def test_the_contest_contract_takes_a_constant_output_with_a_notice(tmp_path):
    judged = JudgedFile(problem(tmp_path, "", "return x * 0"), "contest")
    assert "ignores its input" in judged.assurance.notices[0]


def test_a_solution_cannot_rely_on_the_sign_of_rand(tmp_path):
    judged = JudgedFile(problem(tmp_path, "", "return x.relu()", "[torch.rand(16, 16) * 0.5]"))
    assert judged.fault_of(solution("", "return x * float(x.max() > 0)")).startswith("get_inputs (centred): ")


def test_a_solution_may_rely_on_a_structure_and_on_strides(tmp_path):
    judged = JudgedFile(problem(tmp_path, "", "return x @ x", "[torch.rand(16, 16).triu()]"))
    assert judged.fault_of(solution("", "x = x.view(256).view(16, 16).triu()\nreturn x @ x")) == ""
    assert "(negated)" in judged.fault_of(solution("", "return x @ x.abs()"))


def test_the_file_may_allow_a_lower_precision(tmp_path):
    halved = solution("", "return x.tanh().half().float()")
    assert JudgedFile(problem(tmp_path, "", "return x.tanh()")).fault_of(halved)
    assert not JudgedFile(problem(tmp_path, "", "return x.tanh()", more="PRECISION = 'float16'")).fault_of(
        halved
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (solution("", "return x"), "It is a solution"),
        ("class Model: ...\nprint(get_inputs)", "does not define get_inputs or get_init_inputs"),
        ("def f(:", "line 1"),
    ],
)
def test_another_python_file_is_refused_unread(tmp_path, text, message):
    (tmp_path / "file.py").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_problem(str(tmp_path / "file.py"))
