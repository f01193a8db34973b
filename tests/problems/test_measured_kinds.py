"""The measured check where one scale of normal numbers would not show a fault."""

import pytest
import torch

from harness.errors import UsageError
from harness.problems.standalone.drawing import Like, Mask, draw
from tests.problems.test_measured import edit, kernel
from tests.support.in_process import Judged
from tests.support.problems.wrong_and_right import Row
from tests.support.recorded import judged, record


def misjudged(row, folder):
    fault_of = Judged(folder).fault
    passed = [name for name, body in row.wrong.items() if not fault_of(kernel(row, body))]
    return passed + [fault for body in row.right.values() if (fault := fault_of(kernel(row, body)))]


@pytest.mark.parametrize(
    "row",
    [
        Row("top-k", "x", "x.topk(4).indices", "8x64", "bfloat16",
            wrong={"a tie's index twice": "(x[:, None] == x.topk(4).values[..., None]).byte().argmax(-1)"},
            right={"sorted": "x.argsort(dim=-1, descending=True, stable=True)[:, :4]"}),
        Row("the first of a sort", "x", "(x * 3).argsort(0)[:5]", "64x4", "bfloat16",
            wrong={"far off at a tie": "v = (x * 3).sort(0).values\nf(x).where(v[:5] != v[1:6], 0)"},
            right={"unscaled": "x.argsort(0)[:5]"}),
        Row("stable", "x", "x.argsort(dim=-1, stable=True)", "4x32",
            wrong={"unstable": "x.shape[-1] - 1 - f(x.flip(-1))"}),
        Row("a router", "x, w", "(x @ w).softmax(-1).topk(2).indices.int()", "16x8,8x8",
            wrong={"swapped": "f(x, w).flip(-1)"}, right={"by logits": "(x @ w).topk(2).indices.int()"}),
    ],
    ids=lambda row: row.name,
)  # fmt: skip
def test_an_index_is_judged_by_the_key_that_it_points_at(row, tmp_path):
    assert misjudged(row, row.write(tmp_path)) == []


@pytest.mark.parametrize(
    "row",
    [
        Row("a tiny epsilon", "x", "F.normalize(x, dim=-1)", "8x32", "bfloat16",
            wrong={"another": "F.normalize(x, dim=-1, eps=1e-6)"}),
        Row("no epsilon", "x", "x.tanh()", "8x32", "bfloat16",
            right={"by a sigmoid": "(2 * (2 * x.float()).sigmoid() - 1).bfloat16()"}),
        Row("a small update", "x, y", "x + 1e-3 * F.silu(y)", "8x32", "bfloat16",
            wrong={"another": "x + 1e-3 * y.relu()"}),
        Row("zeros in one argument", "g, x", "g * (x > 0)", "8x32", wrong={"at zero too": "g * (x >= 0)"}),
    ],
    ids=lambda row: row.name,
)  # fmt: skip
def test_a_fault_that_the_usual_sizes_hide_is_found(row, tmp_path):
    assert misjudged(row, row.write(tmp_path)) == []


@pytest.mark.parametrize(
    ("body", "is_tried"), [("F.normalize(x, dim=-1)", True), ("F.layer_norm(x + 1, x.shape[-1:]) + 1", False)]
)
def test_tiny_inputs_are_tried_only_where_they_move_the_result(tmp_path, body, is_tried):
    problem = Judged(Row("", "x", body, "8x32").write(tmp_path))
    case = next(each for each in problem.problem.robustness("cpu") if each.variation == "scaled far down")
    ((x,),) = problem.oracle.generate(case, 0, problem.device)
    assert (x.abs().max() < 1e-4) == is_tried


def with_indices(row, folder, indices):
    return edit(row.write(folder), "for size in sizes)", f"for size in sizes[:1]) + ({indices},)")


@pytest.mark.parametrize(
    ("row", "indices"),
    [
        (Row("", "x, i", "x.new_zeros(4).index_add_(0, i, x) / i.bincount(minlength=4).clamp(min=1)", "256",
            wrong={"empty bins": "x.new_zeros(4).index_add_(0, i, x) / i.bincount(minlength=4)"},
            right={"backwards": "f(x.flip(0), i.flip(0))"}), "torch.randint(4, (256,))"),
        (Row("", "x, p", "x * p.cos()", "32", wrong={"counted": "f(x, torch.arange(len(p)))"}),
            "torch.arange(32)"),
        (Row("", "x, p", "torch.zeros_like(x).index_copy_(0, p, x)", "32",
            right={"backwards": "f(x.flip(0), p.flip(0))"}), "torch.arange(32)"),
        (Row("", "x, n", "x * torch.arange(16).repeat_interleave(n)[torch.arange(64) % n.sum()]", "64",
            right={"in full": "x * torch.arange(16).repeat_interleave(n)"}),
            "torch.randint(16, (64,)).bincount(minlength=16)"),
    ],
    ids=["bins", "positions", "places to write stay distinct", "counts keep their sum"],
)  # fmt: skip
def test_indices_are_made_uneven_where_that_is_legal(row, indices, tmp_path):
    assert misjudged(row, with_indices(row, tmp_path, indices)) == []


def test_a_recorded_argument_that_never_varies_is_named(tmp_path):
    x, positions, lengths = torch.linspace(-1, 1, 32).view(4, 8), torch.arange(8), torch.full((4, 1), 8)
    assurance = judged(tmp_path / "problem", record(padded_mean, x, positions, lengths)).assurance
    assert "The values of data[2] never vary" in assurance.verified_by
    assert "data[2] never vary" in assurance.notices[0]


def padded_mean(x, positions, lengths):
    return (x * (positions < lengths) * positions).sum(-1, keepdim=True) / lengths


def test_a_padding_mask_takes_every_length_and_keeps_its_share():
    mask = draw(Like((512, 32), torch.bool, Mask(1, 0, 0.6, "prefix")), 0)
    assert set(mask.sum(-1).tolist()) == set(range(1, 33))
    assert float(mask.float().mean()) == pytest.approx(0.6, abs=0.05)


def test_a_function_that_overflows_is_told_so(tmp_path):
    with pytest.raises(UsageError, match="The function itself overflows"):
        Judged(Row("", "x", "(x.abs() * 100).sum() / x.numel()", "32x32", "float16").write(tmp_path))


MASKED = "x.masked_fill(torch.ones_like(x).triu({}) > 0, torch.finfo(x.dtype).min / 2)"


@pytest.mark.parametrize(
    "row",
    [
        Row("a mask of the least number", "x", MASKED.format(1), "8x8", wrong={"off": MASKED.format(2)}),
        Row("the dtype's epsilon", "x", "F.rms_norm(x, x.shape[-1:])", "8x32",
            wrong={"a smaller one": "F.rms_norm(x, x.shape[-1:], eps=1e-8)"},
            right={"float64": "F.rms_norm(x.double(), x.shape[-1:], eps=2**-23).float()"}),
        Row("some overflow", "x", "(x * 10).exp()", "8x64", "float16",
            wrong={"small ones lost": "f(x) * (x > 0.9)"}, right={"float32": "f(x.float()).half()"}),
    ],
    ids=lambda row: row.name,
)  # fmt: skip
def test_the_truth_keeps_the_limits_of_the_functions_dtype(row, tmp_path):
    assert misjudged(row, row.write(tmp_path)) == []


ROTATED = "x * (torch.arange(len(x))[:, None] * {}).cos()"
STEPS = "torch.linspace(0, 1, x.shape[-1])"
KEPT = "torch.zeros_like(x).scatter(-1, *reversed({}))"


@pytest.mark.parametrize(
    "row",
    [
        Row("a magnified power", "x", ROTATED.format(f"1e4 ** -{STEPS}"), "1024x8",
            wrong={"another base": ROTATED.format(f"10001 ** -{STEPS}")},
            right={"by exp": ROTATED.format(f"({STEPS} * -9.210340371976184).exp()")}),
        Row("a mask from ties", "x", KEPT.format("x.topk(2)"), "32x64", "bfloat16",
            wrong={"one too few": KEPT.format("x.topk(1)")},
            right={"the first": KEPT.format("[y[:, :2] for y in x.sort(descending=True, stable=True)]"),
                   "the last": KEPT.format("[y[:, -2:] for y in x.sort(stable=True)]")}),
    ],
    ids=lambda row: row.name,
)  # fmt: skip
def test_another_way_to_take_a_power_or_to_break_a_tie_passes(row, tmp_path):
    assert misjudged(row, row.write(tmp_path)) == []


def test_no_variation_changes_the_shape_that_a_kernel_must_return(tmp_path):
    problem = Judged(Row("", "x", "x[x != 0] * 2", "8x8").write(tmp_path))
    assert problem.fault(lambda x: x.flatten() * 2) == ""


ATTENTION = "(q @ k.mT * 0.25).softmax(-1) @ v"


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_a_fused_attentions_backward_passes_and_a_wrong_one_fails(autocast, tmp_path):
    row = Row("", "q, k, v", ATTENTION, "1x1x16x16")
    problem = Judged(row.write(tmp_path, backward=True, autocast=autocast))
    fused = kernel(row, "F.scaled_dot_product_attention(q, k, v, scale=0.25)")
    assert problem.training_fault(lambda data: fused(*data)) == ""
    wrong = kernel(row, "q.register_hook(lambda gradient: gradient * 1.1)\nf(q, k, v)")
    assert "gradient of data[0]" in problem.training_fault(lambda data: wrong(*data))


@pytest.mark.parametrize(("large", "is_told"), [(1, False), (2**21, True)])
def test_the_user_is_told_when_the_functions_own_error_hides_a_plain_one(tmp_path, large, is_told):
    body = f"x * (x.new_full((), {large}) + 1.1 - {large})"  # beside 2**21, float32 rounds 1.1 to 1
    assurance = Judged(Row("", "x", body, "8x64").write(tmp_path)).assurance
    assert ("5% too large" in assurance.verified_by) == is_told
    assert any("magnifies its own roundings" in notice for notice in assurance.notices) == is_told
