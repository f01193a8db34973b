import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from harness.problems import load_problem
from harness.problems.protocol import Case
from harness.problems.qr_v2 import gallery, kinds
from harness.problems.qr_v2.cases import ALIGNED_SIZE, EPS, GALLERY_SIZE, KINDS
from harness.problems.qr_v2.draws import Draws

CPU = torch.device("cpu")
QR = load_problem("qr_v2")


def draw(kind, cond=0, batch=400, n=16, seed=1, **params):
    case = Case("", {"batch": batch, "n": n, "kind": kind, "cond": cond, **params})
    return QR.oracle().generate(case, seed, CPU)[0]


def family(name, n=24, count=1, rescaled=False):
    return gallery.matrices(Draws(3, CPU), count, n, name, rescaled).double()


def test_the_timed_cases_are_the_contests():
    assert [case.name for case in QR.benchmarks("cuda")] == [
        "20x32 dense", "40x176 dense", "40x352 dense", "640x512 dense", "60x1024 dense", "8x2048 dense",
        "2x4096 dense", "640x512 mixed", "60x1024 mixed", "640x512 rankdef", "640x512 clustered",
        "60x1024 nearrank",
    ]  # fmt: skip
    assert QR.digest("cuda") != QR.digest("cpu")


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_the_lists_are_complete_and_their_names_unique(device_type):
    tests, timed, robust = QR.tests(device_type), QR.benchmarks(device_type), QR.robustness(device_type)
    assert (len(tests), len(timed)) == (22, 12)
    for cases in (tests, timed, robust):
        assert len({case.name for case in cases}) == len(cases)
    names = {case.name for case in robust}
    assert {f"{case.name.split()[0]} {kind}" for case in timed for kind in KINDS} <= names
    assert "1x1 gallery" in names


@pytest.mark.parametrize(
    ("kind", "families", "size"),
    [("gallery", gallery.FAMILIES, GALLERY_SIZE), ("aligned", gallery.ALIGNED, ALIGNED_SIZE)],
)
def test_every_family_meets_every_timed_shape_on_a_gpu(kind, families, size):
    assert len(families) == size
    seen = {(case.params["batch"], case.params["n"]): set() for case in QR.benchmarks("cuda")}
    for params in (case.params for case in QR.robustness("cuda")):
        shape = (params["batch"], params["n"])
        if shape in seen and params["kind"] == kind and not params["rescaled"]:
            part, parts = params["part"], params["parts"]
            seen[shape].update(gallery.selection(Draws(0, CPU), shape[0], part, parts, families))
    assert all(names == set(families) for names in seen.values())


def test_listing_cases_imports_no_torch():
    script = (
        "import sys; from harness.problems import load_problem, scaffold\n"
        "for problem in map(load_problem, ['qr_v2', 'examples/nearest_point']):\n"
        "    problem.robustness('cuda'), problem.digest('cpu'), problem.reference(), problem.seeds()\n"
        "assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_every_bit_of_the_seed_counts():
    inputs = [draw("dense", batch=1, n=2, seed=seed) for seed in (0, *(1 << bit for bit in range(63)))]
    assert len({tuple(a.flatten().tolist()) for a in inputs}) == 64


@pytest.mark.parametrize("name", ["16x64 dense", "16x64 mixed", "20x16 gallery 1 of 6"])
def test_a_seed_determines_calls_that_all_differ(name):
    (case,) = (case for case in QR.robustness("cpu") if case.name == name)
    first, again = (QR.oracle().generate(case, 2**62 + 1, CPU, calls=3) for _ in range(2))
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[1], first[2])


def test_scaled_kinds_have_their_scales():
    def rms(a, over):
        return a.square().mean(dim=(0, over)).sqrt()

    clustered = torch.tensor([1] * 6 + [EPS**0.5] * 4 + [4 * EPS] * 6)
    for found, expected in (
        (rms(draw("dense", 2), 1), torch.logspace(0, -2, 16)),
        (rms(draw("rowscale", 2), 2), torch.logspace(0, -4, 16)),
        (rms(draw("clustered", 2), 1), clustered),
        (rms(draw("rankdef"), 1), torch.tensor([1.0] * 12 + [0] * 4)),
        (draw("diagonal").abs().mean(dim=0), torch.logspace(0, -2, 16).diag()),
    ):
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


def test_structured_kinds_have_their_structure():
    ones = torch.ones(16, 16, dtype=torch.bool)
    for kind, pattern, last in (("upper", ones.triu(), 0.25), ("band", ones.triu(-2).tril(2), 0.5)):
        a = draw(kind, batch=2000)
        assert torch.equal(a.any(dim=0), pattern)
        torch.testing.assert_close(a.mean(dim=0).diag(), torch.linspace(1, last, 16), rtol=0, atol=0.1)
    a = draw("nearrank")
    assert (a[:, :, 12:] - a[:, :, :4]).std() == pytest.approx(1e-5, rel=0.05)
    assert draw("nearcollinear").diff(dim=2).std() == pytest.approx(2**0.5 * 1e-4, rel=0.05)


def test_a_mixed_batch_is_half_dense_and_never_of_one_sort():
    host = random.Random(0)
    counts = Counter(kinds.mixture(host, 12000))
    assert counts.pop("dense") == pytest.approx(6000, rel=0.05)
    assert list(counts.values()) == pytest.approx([1000] * 6, rel=0.15)
    assert all(kinds.mixture(host, 2).count("dense") == 1 for _ in range(100))


def test_exactly_one_matrix_is_odd():
    a = draw("dense", batch=9, odd="times-1e30", at="last")
    assert (a.abs().amax(dim=(1, 2)) > 1e29).tolist() == [False] * 8 + [True]


def test_families_are_what_their_names_say():
    assert torch.linalg.cond(family("condition-1e4")).item() == pytest.approx(1e4, rel=0.01)
    assert torch.linalg.cond(family("orthogonal")).item() == pytest.approx(1, abs=1e-5)
    assert torch.linalg.cond(family("hadamard", n=32)).item() == pytest.approx(1)
    assert torch.linalg.cond(family("permutation")).item() == pytest.approx(1)
    for name, rank in (("rank-5", 5), ("repeated-columns", 12), ("sums-of-neighbours", 16), ("zero", 0)):
        assert torch.linalg.matrix_rank(family(name), rtol=1e-6).item() == rank
    largest = family("hilbert", count=500, rescaled=True).amax(dim=(1, 2))
    assert 0.9e-30 < largest.min() < 1e-28 and 1e28 < largest.max() < 1.1e30
