"""The measured check where one scale of normal numbers would not show a fault."""

import pytest

from tests.problems.test_measured import kernel, one_thread  # noqa: F401
from tests.support.in_process import Judged
from tests.support.problems.wrong_and_right import Row


def misjudged(row, folder):
    judged = Judged(folder)
    passed = [name for name, body in row.wrong.items() if not judged.fault(kernel(row, body))]
    return passed + [fault for body in row.right.values() if (fault := judged.fault(kernel(row, body)))]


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
