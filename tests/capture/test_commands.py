"""`capture` and `init`, through the real commands."""

import psutil
import pytest
import torch

from harness.capture.process import Script
from harness.problems import load_problem
from tests.support.cli import harness, harness_json
from tests.support.recorded import judged, promoted, record
from tests.support.tiny_model import MODEL, SCRIPT

SLOW_BACKWARD = """\
import sys, time, torch
from torch import nn

class Slow(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: (time.sleep(0.2), gradient)[1])

class Hidden(nn.Module):
    def forward(self, x):
        return Slow.apply(x)

def squared(x, label):
    return x.square().sum()

assert sys.argv[1:] == ["--json", "two words"] and __name__ == "__main__"
first, hidden, losses = nn.Linear(4, 4), Hidden(), {"mine": squared}
optimiser = torch.optim.SGD(first.parameters(), lr=0.01)
print("noise on stdout")
while True:
    for _ in range(2):
        losses["mine"](hidden(first(torch.randn(4))), "a").backward()
    optimiser.step()
"""


def test_the_backward_counts_and_a_step_ends_with_the_optimiser(tmp_path):
    (tmp_path / "train.py").write_text(SLOW_BACKWARD)
    flags = ("--steps", "1", "--function", "squared", "--", "--json", "two words")
    rows = [line.split() for line in harness(tmp_path, "capture", "train.py", *flags).stdout.splitlines()]
    assert rows[1][0] == "Hidden"
    assert {row[0]: row[-1] for row in rows[1:4]} == {"Hidden": "2", "Linear": "2", "squared": "2"}


@pytest.mark.parametrize(
    ("script", "flags", "code", "words"),
    [
        ("import torch\ntorch.ones(2) @ torch.ones(3)", (), "script_failed", "line 2 raised RuntimeError"),
        ("import os\nprint('bye', flush=True)\nos.abort()", (), "script_failed", "SIGABRT"),
        ("import torch\ntorch.ones(2).sum()", (), "no_module", "--function"),
        (f"class RmsNorm: pass\n{SCRIPT}", ("--target", "RmsNorm"), "never_called", "It called RMSNorm"),
        (
            SCRIPT.replace("return x * _", "self.last = x\n        return x * _"),
            ("--target", "RMSNorm"),
            "unrecordable",
            "self.last",
        ),
    ],
    ids=["raises", "aborts", "no module", "never called", "side effect"],
)
def test_what_goes_wrong_is_named_and_nothing_is_written(tmp_path, script, flags, code, words):
    (tmp_path / "train.py").write_text(script)
    error = harness_json(tmp_path, "capture", "train.py", *flags, status=2)["error"]
    assert error["code"] == code and words in error["message"]
    assert not list(tmp_path.glob("*_problem"))


def test_a_script_that_never_ends_is_stopped(tmp_path):
    (tmp_path / "train.py").write_text("while True: pass")
    error = harness_json(tmp_path, "capture", "train.py", "--timeout", "1", status=2)["error"]
    assert error["code"] == "script_timeout" and "--timeout" in error["message"]
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)]


def test_init_takes_a_module_with_an_example_of_integers(tmp_path):
    (tmp_path / "model.py").write_text(f"{MODEL}\n\ndef make():\n    return Model()\n")
    (tmp_path / "data.py").write_text(
        "import torch\n\ndef tokens():\n    return (torch.randint(50, (4, 8)),)\n"
    )
    made = harness_json(
        tmp_path, "init", "model.py:make", "whole", "--example", "data.py:tokens", "--backward"
    )
    problem = load_problem(made["path"])
    assert problem.function.backward and problem.function.is_module and made["notices"] == []


def test_init_does_not_call_done_what_does_not_run(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    error = harness_json(tmp_path, "init", "model.py:loss_of", "--shape", "4x8x5,4x8", status=2)["error"]
    assert "does not work yet" in error["message"] and "line" in error["message"]
    assert (tmp_path / "loss_of_problem" / "reference.py").exists()


def test_a_promoted_function_runs_once_a_step_in_a_compiled_script(tmp_path, imported):
    compiling = 'loss_of = torch.compile(loss_of, fullgraph=True, backend="aot_eager")\n    while True:'
    (tmp_path / "train.py").write_text(SCRIPT.replace("while True:", compiling))
    logits, labels = torch.randn(4, 8, 50).bfloat16().requires_grad_(), torch.randint(50, (4, 8))
    with torch.autocast("cpu", torch.bfloat16):
        recorded = record(imported(MODEL).loss_of, logits, labels, ignore_index=-100)
    file = promoted(judged(tmp_path / "loss", recorded), imported)
    script = Script(str(tmp_path / "train.py"), [], str(tmp_path), 200)
    result = script.run("time", {"TORCH_COMPILE_DISABLE": "0"}, promoted={file.__file__: "loss_of"}, steps=2)
    assert result["kernel_calls"] == [4] and len(result["losses"]) == 4 and len(result["seconds"]) == 2
    assert result["compiles"]


IN_A_PACKAGE = """\
import torch
from .model import RMSNorm

norm = RMSNorm(16)
for length in range(1, 9):
    norm(torch.ones(length, 16)).sum().backward()
    with torch.no_grad():  # the kind that takes longer is kept, and on a busy machine that may be either
        norm(torch.ones(length, 16))
"""


def test_a_script_in_a_package_whose_shapes_vary(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "model.py").write_text(MODEL)
    (tmp_path / "package" / "train.py").write_text(IN_A_PACKAGE)
    script = Script(str(tmp_path / "package" / "train.py"), [], str(tmp_path), 200)
    problem = script.run("capture", target="RMSNorm", functions=[], steps=2)["problem"]
    assert problem["shapes_vary"] and problem["calls_left_out"] == 1


SCALED = f"""\
{MODEL}

@torch.compile
def doubled(x):
    return 2 * x

norm, scaler = RMSNorm(16), torch.amp.GradScaler("cpu")
optimiser = torch.optim.SGD(norm.parameters(), lr=0.1)
for _ in range(9):
    scaler.scale(doubled(norm(torch.ones(4, 16))).mean()).backward()
    norm.weight.grad[0] = torch.inf
    scaler.step(optimiser)
    scaler.update()
"""


def test_a_script_that_compiles_a_helper_first_and_whose_scaler_skips_steps(tmp_path, imported):
    (tmp_path / "train.py").write_text(SCALED)
    file = promoted(
        judged(tmp_path / "norm", record(imported(MODEL).RMSNorm(16), torch.ones(4, 16))), imported
    )
    # The norm's kernel calls its own copy of _scale, which no user could replace.
    inner = promoted(judged(tmp_path / "scale", record(imported(MODEL)._scale, torch.ones(4, 16))), imported)
    script = Script(str(tmp_path / "train.py"), [], str(tmp_path), 200)
    result = script.run("time", promoted={file.__file__: None, inner.__file__: "_scale"}, steps=1)
    assert result["kernel_calls"] == [3, 0] and result["losses"] == pytest.approx([3, 3, 3], rel=1e-4)
