"""Drawn inputs are new each time, and as legal as the recorded ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.capture.inside.resembling import resembling
from harness.problems.standalone.drawing import draw

SEEDS = st.integers(0, 2**31)


def again(tensor, seed, ignored=None):
    drawn = draw(resembling(tensor, False, ignored), seed)
    assert (drawn.shape, drawn.dtype, drawn.stride()) == (tensor.shape, tensor.dtype, tensor.stride())
    return drawn


@given(
    SEEDS, st.lists(st.integers(0, 5), max_size=3), st.integers(-3, 40), st.integers(1, 1000), st.booleans()
)
def test_integers_stay_in_their_range(seed, shape, low, span, transposed):
    recorded = torch.randint(low, low + span, shape, generator=torch.manual_seed(seed))
    drawn = again(recorded.transpose(0, -1) if transposed and shape else recorded, seed)
    if recorded.numel():  # ones alone are taken for a mask
        assert min(recorded.min(), 0 if recorded.max() == 1 else 99999) <= drawn.min()
        assert drawn.max() <= recorded.max()


@given(SEEDS)
def test_indices_keep_what_makes_them_legal(seed):
    torch.manual_seed(seed)
    assert again(torch.randperm(40), seed).sort().values.tolist() == list(range(40))
    assert again(torch.arange(12).expand(3, 12), seed).tolist() == [list(range(12))] * 3
    offsets = again(torch.tensor([0, 5, 9, 30], dtype=torch.int32), seed)
    assert offsets[0] == 0 and offsets[-1] == 30 and (offsets.diff() > 0).all()
    columns = again(torch.stack([torch.randint(3, (200,)), torch.randint(90, (200,))], 1), seed)
    assert columns[:, 0].max() < 3 < columns[:, 1].max()
    labels = torch.randint(10, (2000,))
    assert set(again(labels, seed, ignored=-100).tolist()) == {-100, *range(10)}
    assert set(again(labels.masked_fill(labels == 4, -100), seed).tolist()) == {-100, *range(10)}


@given(SEEDS)
def test_masks_keep_their_pattern_and_leave_no_row_empty(seed):
    causal = torch.full((2, 9, 9), -torch.inf).triu(1)
    drawn = again(causal, seed)
    assert (drawn[causal != 0] == -torch.inf).all() and drawn.softmax(-1).isfinite().all()
    padding = again(torch.arange(8) < torch.tensor([[8], [3], [5]]), seed)
    assert padding[:, 0].all() and (padding.long().diff() <= 0).all()
    hidden = again(torch.arange(8) >= torch.tensor([[8], [3], [5]]), seed)
    assert not hidden[:, 0].any() and (hidden.long().diff() >= 0).all()


@pytest.mark.parametrize(
    "constant", [torch.ones(400), torch.zeros(400), torch.ones(20, 20, dtype=torch.bool)]
)
def test_a_constant_varies_so_that_no_kernel_can_ignore_it(constant):
    assert len(again(constant, 1).unique()) > 1


def test_reals_keep_their_size_their_sign_and_their_layout():
    torch.manual_seed(0)
    recorded = (torch.randn(64, 96) * 3 + 5).bfloat16()[:, :32].t()
    first, second = again(recorded, 1), again(recorded, 2)
    assert first.float().mean() == pytest.approx(5, abs=0.5) and first.float().std() == pytest.approx(
        3, abs=0.5
    )
    assert not torch.equal(first, second)
    assert again(torch.randn(500).exp(), 1).min() >= 0
    assert 0 <= (shares := again(torch.rand(500), 1)).min() <= shares.max() <= 1
    torch.testing.assert_close(again(torch.randn(9, 7).softmax(-1), 1).sum(-1), torch.ones(9))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("is_causal", [False, True])
def test_masked_logits_stay_masked_and_leave_no_row_empty(hidden, is_causal):
    torch.manual_seed(0)
    kept = torch.ones(4, 32, 32).tril() > 0 if is_causal else torch.rand(4, 32, 32) < 0.7
    drawn = again((3 * torch.randn(4, 32, 32)).masked_fill(~kept, hidden), 1)
    shown = drawn != hidden
    assert shown.any(-1).all() and abs(shown.float().mean() - kept.float().mean()) < 0.07
    assert float(drawn[shown].std()) == pytest.approx(3, rel=0.1)
    assert not (is_causal and shown.triu(1).any())
