"""What a promotion says of a script's steps, on stated times and losses."""

import math

import pytest

from harness.capture.comparing import judge_runs


def runs(*seconds, losses=(4.0, 3.0), compiles=False):
    common = {"losses": losses, "has_loss": True, "steps": 5, "compiles": compiles}
    return [{"seconds": [each, each, 9 * each], **common} for each in seconds]


@pytest.mark.parametrize(
    ("ours", "verdict", "words"),
    [
        ((0.8, 0.9, 0.85), "faster", "1.18× as fast"),
        ((0.8, 0.9, 1.05), "unclear", "wins alone (2.00×), but the model is not measurably faster"),
        ((1.2, 1.3, 1.2), "slower", "wins alone (2.00×), but the model is slower"),
        ((0.5,), "unclear", "It takes 3 runs"),
    ],
)
def test_a_step_is_faster_only_if_every_run_is(ours, verdict, words):
    step = judge_runs("train.py", runs(1.0, 1.1, 0.95), runs(*ours), 2.0, 0.1)
    assert step.verdict == verdict and words in step.message and step.losses_agree
    assert "over 5 steps" in step.message


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gain_over_an_eager_script_is_not_passed_off_as_one_over_a_compiled_model(compiles):
    step = judge_runs("train.py", runs(2, 2, 2, compiles=compiles), runs(1, 1, 1), 2.0, 0.5)
    assert ("does not use torch.compile" in step.message) != compiles


@pytest.mark.parametrize("losses", [(4.0, 3.1), (4.0, math.nan), (4.0,)])
def test_losses_that_part_are_called_out(losses):
    step = judge_runs("train.py", runs(1, 1, 1), runs(1, 1, 1, losses=losses), None, 0.1)
    assert step.losses_agree is False and "DO NOT AGREE" in step.message


def test_the_kernel_is_not_blamed_for_a_script_that_diverges_alone():
    diverged = runs(1, 1, 1, losses=(4.0, math.nan))
    step = judge_runs("train.py", diverged, diverged, None, 0.1)
    assert step.losses_agree is None and "even without the kernel" in step.message
