"""The check of a problem that `harness init` wrote. benchmarks/evaluator has the longer runs."""

import itertools
from dataclasses import replace

import pytest
import torch

from harness.errors import HarnessError, UsageError
from harness.problems import load_problem
from harness.problems.measured import trees
from harness.problems.measured.check import ResultCheck
from harness.problems.measured.limits import Precision
from harness.problems.measured.modes import Jitter, Watching
from harness.problems.measured.reference import Reference
from tests.support.in_process import Judged
from tests.support.problems import mutation
from tests.support.problems.wrong_and_right import IMPORTS, RMS, ROWS, SOFTMAX, Row

# With these, the rows fail and pass for the same reasons in a fraction of the time.
SMALLER = {
    "32x4096": "2x4096", "1024x1024": "256x512", "32x4096,4096": "2x4096,4096", "4x128256": "1x32768",
    "64x4096": "4x2048", "256x1024": "8x1024", "256x1024,1024": "8x1024,1024", "128x128": "32x32",
    "64x256,256x1024,1024x256": "4x32,32x1024,1024x16", "64x32768,32768x64": "2x32768,32768x2",
    "65536x64": "65536x2",
}  # fmt: skip
OLDER_CHECKER = """

def check_implementation(data, output):
    try:
        torch.testing.assert_close(output, ref_kernel(data), rtol=RTOL, atol=ATOL)
    except AssertionError as mismatch:
        return False, str(mismatch)
    return True, ""
"""
SOFTMAX_ROW = Row("softmax", "x", SOFTMAX, "8x4096")


def kernel(row, body):
    names = {}
    exec(row.source(body).files["kernel.py"], names)
    return names["kernel"]


def edit(folder, old, new, file="reference.py"):
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return folder


def as_first_released(folder, rtol, atol):
    text = (folder / "reference.py").read_text()
    lines = [line for line in text.splitlines() if not line.startswith(("#", "PRECISION", "SKIP"))]
    (folder / "reference.py").write_text("\n".join(lines) + "\n" + OLDER_CHECKER)
    return edit(folder, "RTOL = None\nATOL = None", f"RTOL = {rtol}\nATOL = {atol}")


@pytest.mark.parametrize(  # triu's fault shows only in a worker, whose fresh memory is poisoned
    "row", [row for row in ROWS if isinstance(row, Row) and row.name != "triu"], ids=lambda row: row.name
)
def test_each_wrong_kernel_fails_and_each_right_one_passes(row, tmp_path):
    judged = Judged(replace(row, shapes=SMALLER.get(row.shapes, row.shapes)).write(tmp_path))
    assert judged.assurance.notices == ()
    assert [name for name, body in row.wrong.items() if not judged.fault(kernel(row, body))] == []
    assert [fault for body in row.right.values() if (fault := judged.fault(kernel(row, body)))] == []


@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(mutation.FUNCTIONS, mutation.DTYPES)))
def test_reordered_sums_pass_and_mutants_fail(name, dtype, tmp_path):
    judged, seed = Judged(mutation.write(tmp_path, name, dtype)), len(name + dtype)
    for label, right in mutation.right_kernels(name, seed).items():
        assert judged.fault(right, seed) == "", label
    for label, wrong in mutation.wrong_kernels(name, dtype, seed, 2).items():
        assert judged.fault(wrong, seed), label


@pytest.mark.parametrize(
    "row",
    [
        Row("a mask hides nothing", "x", "x * 2 + torch.full_like(x, -1e9).triu(1)", "32x32",
            wrong={"off": "x * 2.01 + torch.full_like(x, -1e9).triu(1)"}),
        Row("infinities", "x", "x.masked_fill(torch.ones_like(x).triu(1) > 0, -torch.inf) * 3", "16x16",
            wrong={"finite": "x.masked_fill(torch.ones_like(x).triu(1) > 0, -1e30) * 3"},
            right={"float64": "f(x.double()).float()"}),
        Row("a maximum from zero", "x", "x.amax(-1)", "8x512", wrong={"padded": "x.amax(-1).clamp(min=0)"}),
        Row("taken for square", "x", "x.mean(-1)", "64x64", wrong={"rows": "x.sum(-1) / len(x)"}),
        Row("in place alone", "x", "x.clamp_(max=20) is None or None", "8x8", wrong={"idle": "None"},
            right={"copy": "x.copy_(x.clamp(max=20)) is None or None"}),
        Row("a plain number", "x", "x.sum().item()", "64x64", wrong={"rounded": "round(f(x), 1)"},
            right={"float64": "f(x.double())"}),
        Row("complex", "x", "torch.fft.rfft(x)", "4x64", wrong={"conjugate": "f(x).conj().resolve_conj()"},
            right={"float64": "f(x.double()).to(torch.complex64)"}),
        Row("ties", "x", "x.topk(4).indices", "16x256", "bfloat16", wrong={"least": "(-x).topk(4).indices"},
            right={"from the end": "x.shape[-1] - 1 - x.flip(-1).topk(4).indices"}),
        Row("int8", "x", "(x / x.abs().amax(-1, True).clamp(min=1e-6) * 127).round().to(torch.int8)", "64x64",
            wrong={"cut": "(x / x.abs().amax(-1, True).clamp(min=1e-6) * 127).to(torch.int8)"},
            right={"inverse": "(x * (127 / x.abs().amax(-1, True).clamp(min=1e-6))).round().to(torch.int8)"}),
        Row("casts inside", "x", "x.float().square().sum(-1)", "16x64", "bfloat16",
            wrong={"squares rounded": "x.square().float().sum(-1)"},
            right={"float64": "x.double().square().sum(-1).float()"}),
        Row("rounds inside", "a, b", "(a.bfloat16() @ b.bfloat16()).float()", "48x64,64x48",
            wrong={"a twentieth": "f(a, b) * 1.05", "a term dropped": "f(a[:, 1:], b[1:])"},
            right={"other roundings": "f(a * 0.7, b) / 0.7", "float32": "a @ b"}),
        Row("rounds inside, and the errors average out", "x", "x.bfloat16().float().square().mean()", "64x64",
            wrong={"a hundredth": "f(x) * 1.01"}, right={"float32": "x.square().mean()"}),
        Row("rounds for one result only", "x", "x.half().float(), x.exp().log1p()", "32x32",
            wrong={"for both": "x.half().float(), x.exp().log1p().half().float()"},
            right={"other roundings": "(x * 0.7).half().float() / 0.7, x.exp().log1p()"}),
        Row("bits", "x", "(x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32)", "8x8",
            wrong={"same": "x.clone()"}, right={"abs": "x.abs()"}),
        Row("only some shapes", "x", "x.view(-1, 16).sum(-1)", "8x64",
            right={"the same limits": "x.view(-1, 16).flip(-1).sum(-1)"}),
        Row("a long variance", "x", "x.var()", "256x512",
            wrong={"one pass": "(x.square().mean() - x.mean().square()) * x.numel() / (x.numel() - 1)"},
            right={"two passes": "(x - x.mean()).square().sum() / (x.numel() - 1)"}),
        Row("a sample", "x", "x.square().mean()", "256x512", "bfloat16", wrong={"half": "f(x[:, ::2])"}),
        Row("near zero", "x", "x.mean()", "512x512", "bfloat16", right={"by rows": "x.mean(-1).mean()"}),
        Row("log-softmax", "x", "x.log_softmax(-1)", "16x2048", wrong={"log": "x.softmax(-1).log()"},
            right={"lse": "x - x.logsumexp(-1, True)"}),
        Row("float64", "x", "x.sum(-1)", "8x512", "float64", wrong={"float32": "x.float().sum(-1).double()"},
            right={"flipped": "x.flip(-1).sum(-1)"}),
    ],
    ids=lambda row: row.name,
)  # fmt: skip
def test_other_kinds_of_function(row, tmp_path):
    test_each_wrong_kernel_fails_and_each_right_one_passes(row, tmp_path)


def test_a_fault_is_found_and_named_in_any_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "PIECE", 2048)
    judged = Judged(SOFTMAX_ROW.write(tmp_path))
    assert judged.fault(kernel(SOFTMAX_ROW, "f(x.double()).float()")) == ""
    assert "output[7, 4095] is" in judged.fault(kernel(SOFTMAX_ROW, "y = f(x)\ny[-1, -1] *= 1.5\ny"))


def test_a_lower_precision_is_allowed_by_the_flag_alone(tmp_path):
    half = kernel(SOFTMAX_ROW, "f(x.half()).float()")
    assert Judged(SOFTMAX_ROW.write(tmp_path / "a")).fault(half)
    judged = Judged(SOFTMAX_ROW.write(tmp_path / "b", precision="float16"))
    assert judged.fault(half) == "" and "float16" in judged.assurance.verified_by
    assert judged.fault(kernel(SOFTMAX_ROW, "f(x.bfloat16()).float()"))


@pytest.mark.parametrize("name", ["efficient", "flash", "cudnn"])
def test_a_gpus_attention_is_not_taken_for_one_sum_over_everything(name):
    attention = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
    q = torch.empty(2, 9, 512, 64, device="meta")
    with Watching() as seen:
        attention(q, q, q, *(() if name == "flash" else (None, False)))
    assert seen.longest_sum == 512


def test_a_loss_adds_up_one_row_and_then_one_term_of_each():
    with Watching() as seen:
        torch.nn.functional.cross_entropy(torch.randn(128, 2048), torch.arange(128))
    assert seen.longest_sum == 2048


def test_values_on_which_a_gpu_would_assert_never_reach_the_operation():
    reference = Reference(lambda data: torch.nn.functional.binary_cross_entropy(*data))
    legal = (torch.rand(8), torch.ones(8))
    reference.call(legal)
    with pytest.raises(ValueError, match="only values from 0 to 1"):
        reference.call((legal[0], legal[1] * 30))
    with pytest.raises(ValueError, match="only values from 0 to 1"):
        reference.other_results(legal, True, Jitter(1e-3, 0, 0))


def test_without_memory_to_measure_coarse_roundings_only_a_plain_error_is_wrong():
    def coarse(x):
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError
        return x.half().square().float()

    x = torch.linspace(1, 2, 1000)
    check = ResultCheck(Reference(coarse), x, Precision())
    assert check.by_measure("output", coarse(x)) == ""
    assert "not close" in check.by_measure("output", 1.01 * x.square())
    with pytest.raises(torch.OutOfMemoryError, match="too little memory to measure"):
        check.by_measure("output", x.square())


def test_given_tolerances_keep_their_meaning(tmp_path):
    row = Row("product", "a, b", "a @ b", "16x16")
    judged = Judged(row.write(tmp_path / "a", rtol=0, atol=0.05))
    assert judged.fault(kernel(row, "a @ b + 0.04")) == ""
    assert judged.fault(kernel(row, "a.half().float() @ b")) == "", "also where the inputs are far larger"
    assert "atol 0.05" in judged.fault(kernel(row, "a @ b + 0.06"))
    exact = Judged(row.write(tmp_path / "b", rtol=0, atol=0))
    assert exact.fault(kernel(row, "(a.double() @ b.double()).float()"))


@pytest.mark.parametrize("atol", [0.05, 0.2])
def test_a_folder_of_the_first_release_works_and_no_longer_passes_zeros(tmp_path, atol):
    row = replace(SOFTMAX_ROW, dtype="bfloat16")
    folder = as_first_released(row.write(tmp_path), 0.05, atol)
    zeros, judged = kernel(row, "torch.zeros_like(x)"), Judged(folder)
    assert judged.fault(zeros) and judged.fault(kernel(row, "f(x.float()).bfloat16()")) == ""
    assert bool(judged.assurance.notices) == (atol != 0.05), "a tolerance of the user's own is named"
    contest = Judged(folder, "contest")
    (data,) = contest.oracle.generate(contest.tests[0], 1, contest.device)
    assert contest.oracle.check([data], [zeros(*data)]).error == ""
    assert any("passes zeros" in notice for notice in contest.assurance.notices)


def test_inputs_outside_the_functions_domain_are_excused_or_skipped(tmp_path):
    row = Row("log", "x", "x.log()", "8x64")
    judged = Judged(edit(row.write(tmp_path / "a"), "torch.randn(", "0.1 + torch.rand("))
    assert judged.fault(kernel(row, "x.abs().log()")) == ""
    row = Row("rms", "x, w", RMS, "8x64,64")
    no_eps = kernel(row, "x * torch.rsqrt(x.square().mean(-1, keepdim=True)) * w")
    folder = edit(row.write(tmp_path / "b"), "SKIP = []", 'SKIP = ["scaled down", "zero rows"]')
    assert Judged(folder).fault(no_eps) == ""
    with pytest.raises(UsageError, match="`SKIP` must be a list of some of 'scaled up'"):
        load_problem(str(edit(folder, "zero rows", "zero rose")))


@pytest.mark.parametrize(
    ("top", "body", "words"),
    [
        ("", "x.log()", "gives NaN in .* outside its domain"),
        ("", "F.dropout(x, 0.01)", "draws random numbers"),
        ("layer = torch.nn.Linear(64, 8)\n", "layer(x)", "each time that it is imported"),
        ("layer = torch.nn.Linear(64, 64)\n", "x + 1e-3 * layer(x)", "each time that it is imported"),
        ("calls = []\n", "calls.append(1)\nx * len(calls)", "keeps state between calls"),
        ("", "x[x > 0]", "shape depends on the input's values"),
        ("", "torch.ones_like(x)", "passes the output of another input"),
    ],
)
def test_a_function_that_cannot_be_judged_is_refused_with_the_cause(tmp_path, top, body, words):
    folder = edit(Row("", "x", body, "32x64").write(tmp_path), IMPORTS, IMPORTS + top, "original.py")
    with pytest.raises(UsageError, match=words):
        Judged(folder)


def test_a_module_with_seeded_weights_is_judged_in_float64_too(tmp_path):
    top = "torch.manual_seed(0)\nlayer = torch.nn.Linear(64, 8)\n"
    judged = Judged(
        edit(Row("", "x", "layer(x)", "8x64").write(tmp_path), IMPORTS, IMPORTS + top, "original.py")
    )
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 8).double().requires_grad_(False)
    assert judged.fault(lambda x: layer(x.double()).float()) == ""
    assert judged.fault(lambda x: layer(x.half().double()).float())


def test_a_function_that_cannot_be_watched_is_judged_all_the_same(tmp_path):
    row = Row("", "x", "assert not torch._C._len_torch_dispatch_stack()\nx.sum(-1)", "8x512")
    judged = Judged(row.write(tmp_path))
    assert judged.fault(lambda x: x.flip(-1).sum(-1)) == "" and judged.fault(lambda x: x[:, 1:].sum(-1))


def test_a_case_that_cannot_fit_is_refused_with_the_memory_that_it_needs(tmp_path):
    with pytest.raises(HarnessError, match=r"shapes=1048576x1048576 needs at least 8,192.0 GiB .* cpu"):
        Judged(replace(SOFTMAX_ROW, shapes="1048576x1048576").write(tmp_path / "a"))
    with pytest.raises(HarnessError, match=r"needs at least 4,096.0 GiB"):
        Judged(Row("", "x", "x[:, None] * x", "1048576").write(tmp_path / "b"))
