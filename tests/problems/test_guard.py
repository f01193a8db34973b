"""A promoted function treats its caller's tensors as the original does."""

import pytest
import torch
from torch.autograd import forward_ad

from harness.problems.standalone.forms import may_overlap
from tests.capture.conftest import imported  # noqa: F401
from tests.problems.test_measured import edit
from tests.support.in_process import Judged
from tests.support.problems.wrong_and_right import IMPORTS, Row
from tests.support.recorded import promoted

STATS = "import collections\n\nStats = collections.namedtuple('Stats', 'mean top')\n"
BY_ROWS = """\
def custom_kernel(data):
    y, x = data
    for row in range(len(y)):
        y.data[row] += x[-1 - row]
    return y.clone()
"""


@pytest.fixture
def promote(tmp_path, imported):  # noqa: F811
    def file(parameters, body, kernel=None):
        folder = Row("", parameters, body, "4x8").write(tmp_path)
        return promoted(Judged(edit(folder, IMPORTS, IMPORTS + STATS, "original.py")), imported, kernel)

    return file


def numbers():
    return torch.arange(32.0).view(4, 8).clone()


def test_named_tuples_keep_their_classes(promote):
    file = promote("x", "{'all': [Stats(x.mean(-1), x.topk(2))]}")
    (ours,), (theirs,) = (file.f(x)["all"] for x in (numbers(), numbers().double()))
    assert file.kernel_calls() == 1
    assert (type(ours), type(ours.top)) == (type(theirs), torch.return_types.topk)
    assert torch.equal(ours.top.indices, theirs.top.indices)


def test_an_update_in_place_is_the_originals(promote):
    file, y = promote("y, x", "y.add_(x.flip(0))", BY_ROWS), numbers()
    loss = (y * numbers().requires_grad_()).sum()
    assert file.f(y, numbers()) is y and file.kernel_calls() == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    both = numbers()
    assert torch.equal(file.f(both, both), y) and file.kernel_calls() == 1


def test_a_new_result_is_no_view_and_lazy_signs_and_tangents_reach_no_kernel(promote):
    file = promote("x", "x.flatten().clone()", "def custom_kernel(data):\n    return data[0].flatten()\n")
    file.f(x := numbers()).zero_()
    assert torch.equal(x, numbers())
    file.f(torch._neg_view(x))
    with forward_ad.dual_level():
        file.f(x)
    torch.jit._trace.trace(file.f, (x,), check_trace=False)
    assert file.kernel_calls() == 1


def test_parts_of_one_buffer_overlap_only_where_they_share_an_element():
    whole = torch.arange(48).view(4, 2, 6)
    parts = [whole[:2], whole[2:], whole[1:3], whole[:, 0], whole[:, 1], whole[..., :3], whole[..., 2:]]
    for first in parts:
        for second in parts:
            assert may_overlap(first, second) == bool(torch.isin(first, second).any())
    assert not may_overlap(whole, whole.clone())
