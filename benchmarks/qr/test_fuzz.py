"""The search for hard matrices must be able to find a fault."""

import pytest
import torch

from benchmarks.qr import fuzz
from tests.support.problems.recipes import BASES, DIALS_PER_WORD, JOINS, STEPS, cook

RECIPES = [[base] for base in BASES] + [["normal", step] for step in STEPS]
RECIPES += [["ones", join, "identity"] for join in JOINS]


@pytest.mark.parametrize("n", [3, 70])
def test_every_word_gives_finite_matrices_at_both_ends_of_its_dials(n):
    torch.manual_seed(0)
    for words in RECIPES:
        dials = torch.tensor([0.0, 0.5, 1.0])[:, None, None].expand(3, len(words), DIALS_PER_WORD)
        a = cook(words, dials, n)
        assert a.shape == (3, n, n)
        assert a.isfinite().all(), words


def test_it_tells_a_sloppy_kernel_from_a_right_one():
    def worst(kernel):
        return fuzz.search(kernel, 0.5, {8: 256}, 0, torch.device("cpu"))[1][0].share

    assert worst(torch.geqrf) < 1
    assert worst(lambda a: torch.geqrf(a.half().float())) > 1
