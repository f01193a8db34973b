import json
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from harness.problems import load_problem
from harness.problems.qr_v2 import gallery, oracle, residuals
from harness.problems.qr_v2.cases import EPS
from harness.problems.qr_v2.draws import Draws

QR = load_problem("qr_v2")
check = QR.oracle().check


def factored(batch=3, n=20, seed=0):
    a = torch.randn(batch, n, n, generator=torch.Generator().manual_seed(seed))
    return a, *torch.geqrf(a)


def defined_shares(a, h, tau):
    """The contract, a reflector at a time."""
    a, h, n = a.double(), h.double(), len(a)
    q = eye = torch.eye(n, dtype=torch.float64, device=a.device)
    for v, scale in zip((h.tril(-1) + eye).T, tau.double(), strict=True):
        q = q - (q @ v).outer(scale * v)
    residual, size, defect = (torch.linalg.norm(x, 1).item() for x in (h.triu() - q.T @ a, a, q.T @ q - eye))
    return [residual and residual / (20 * n * EPS * size), defect / (100 * n * EPS)]


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_geqrf_passes_every_case(device_type, monkeypatch):
    if device_type == "cpu":  # LAPACK needs no excuses, so none may hide a fault of the check
        monkeypatch.setattr(oracle, "_geqrf_fails", lambda a, chosen, batch: chosen < 0)
    judge = QR.oracle()
    cases = [*QR.tests(device_type), *QR.benchmarks(device_type), *QR.robustness(device_type)]
    for seed, case in enumerate(cases):
        (a,) = judge.generate(case, seed, torch.device(device_type))
        assert a.shape == (case.params["batch"], case.params["n"], case.params["n"]), case.name
        assert a.dtype == torch.float32 and a.is_contiguous() and a.isfinite().all(), case.name
        output = torch.geqrf(a)
        assert [x.shape for x in judge.output_like(a)] == [x.shape for x in output]
        assert judge.check([a], [output]).error == "", case.name


@given(n=st.integers(1, 70), seed=st.integers(0, 1000))
@example(n=150, seed=3)  # three strips of QᵀQ
def test_the_blocked_check_equals_the_definition(n, seed):
    a, h, tau = factored(2, n, seed)
    h += 1e-4 * a
    tau[:, seed % n] = 0
    expected = torch.tensor(
        [defined_shares(*each) for each in zip(a, h, tau, strict=True)], dtype=torch.float64
    )
    torch.testing.assert_close(residuals.fast_shares(a, h, tau), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("device", "n"), [("cpu", 67), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (5, 301))]
)
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_the_blocked_check_equals_the_definition_on_the_gallery(device, n, noise):
    draws = Draws(0, torch.device(device))
    a = torch.cat([gallery.matrices(draws, 1, n, name) for name in (*gallery.FAMILIES, *gallery.ALIGNED)])
    h, tau = (x.to(device) * (1 + noise * draws.normal(*x.shape)) for x in torch.geqrf(a.cpu()))
    expected = torch.tensor([defined_shares(*each) for each in zip(a, h, tau, strict=True)]).double()
    torch.testing.assert_close(residuals.fast_shares(a, h, tau).cpu(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("n", [8, 70])
@pytest.mark.parametrize("share", [0.5, 0.97, 1.03, 3])
def test_each_limit_is_where_the_contract_puts_it(n, share):
    a, h, tau = factored(1, n)
    h[0, 0, -1] += share * 20 * n * EPS * torch.linalg.norm(a[0], 1)
    finding = check([a], [(h, tau)])
    assert finding.limit_shares["residual"] == pytest.approx(share, abs=0.02)
    assert ("‖R − QᵀA‖₁" in finding.error) == (share > 1)

    # The last reflector only scales the last row of QᵀA, which is zero here.
    a, tau = a.triu(), torch.zeros(1, n)
    a[0, -1, -1], tau[0, -1] = 0, share * 50 * n * EPS
    finding = check([a], [(a, tau)])
    assert finding.limit_shares == pytest.approx({"residual": 0, "orthogonality": share}, abs=0.02)
    assert ("‖QᵀQ − I‖₁" in finding.error) == (share > 1)


def test_a_failure_names_its_call_matrix_and_family():
    judge = QR.oracle()
    (case,) = (case for case in QR.robustness("cpu") if case.name == "16x64 one times-1e-30 among dense")
    inputs = judge.generate(case, 1, torch.device("cpu"), calls=4)
    outputs = [torch.geqrf(a) for a in inputs]
    outputs[2][0][0, 3, 5] += 1e-31  # nothing beside the other matrices, but each is judged alone
    finding = judge.check(inputs, outputs)
    assert finding.error.startswith("Matrix 0 of 16 (times-1e-30): ‖R − QᵀA‖₁ is 1e-31")
    assert finding.call == 2
    assert torch.equal(finding.excerpt, inputs[2][:1])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 1e10])
@pytest.mark.parametrize("place", ["r", "tail", "tau", "last tau", "everywhere"])
def test_rubbish_fails_with_a_finite_report(value, place):
    a, h, tau = factored()
    targets = {"r": h[1, 2, 7:8], "tail": h[1, 7, 2:3], "tau": tau[1, :1], "last tau": tau[1, -1:]}
    targets.get(place, h[1]).fill_(value)
    finding = check([a], [(h, tau)])
    assert finding.error.startswith("Matrix 1 of 3")
    assert ("NaN or infinity" in finding.error) == (not math.isfinite(value))
    json.dumps(finding.limit_shares, allow_nan=False)


def test_a_tail_whose_tau_is_zero_is_ignored_if_finite():
    a = factored()[0].triu()
    h, tau = a + torch.full_like(a, 1e10).tril(-1), torch.zeros(3, 20)
    assert check([a], [(h, tau)]).error == ""
    h[2, 9, 4] = math.nan
    assert "H holds NaN or infinity, first in column 4" in check([a], [(h, tau)]).error


def test_a_zero_matrix_allows_no_error():
    a, tau = torch.zeros(1, 4, 4), torch.zeros(1, 4)
    assert check([a], [(a, tau)]).error == ""
    assert "exactly zero" in check([a], [(a + 1e-44, tau)]).error


def test_a_matrix_that_geqrf_fails_is_excused_but_not_its_neighbours():
    a = factored()[0]
    a[0] *= 1e-44
    h, tau = torch.geqrf(a)
    h[0] = math.nan
    finding = check([a], [(h, tau)])
    assert finding.error == "" and max(finding.limit_shares.values()) < 0.5
    h[2, 0, 0] += 1
    assert check([a], [(h, tau)]).error.startswith("Matrix 2 of 3")


def test_excused_matrices_cannot_crowd_out_a_wrong_one(monkeypatch):
    monkeypatch.setattr(oracle, "_SETTLED_AT_ONCE", 1)
    a = factored(batch=6)[0]
    a[:5] *= 1e-44
    h, tau = torch.geqrf(a)
    h[:5] = math.nan
    h[5, 0, 0] += 1
    assert check([a], [(h, tau)]).error.startswith("Matrix 5 of 6")


def test_every_slice_of_a_large_batch_is_checked():
    a, h, tau = factored(batch=70, n=64)
    h[69, 63, 63] += 1
    assert check([a], [(h, tau)]).error.startswith("Matrix 69 of 70")


def test_the_gallery_catches_unscaled_norms():
    def naive(a):
        h, tau = a.clone(), torch.zeros(a.shape[:2])
        for k in range(a.shape[1]):
            x = h[:, k:, k].clone()
            beta = -x.square().sum(dim=1).sqrt().copysign(x[:, 0])
            tau[:, k] = torch.where(beta == 0, 0, 1 - x[:, 0] / beta)
            v = x / torch.where(beta == 0, 1, x[:, 0] - beta)[:, None]
            v[:, 0] = 1
            h[:, k:, k:] -= (tau[:, k, None] * v)[:, :, None] * (v[:, None] @ h[:, k:, k:])
            h[:, k + 1 :, k] = v[:, 1:]
        return h, tau

    judge, cases = QR.oracle(), {case.name: case for case in QR.robustness("cpu")}
    for name, right in (("20x16 mixed", True), ("113x17 gallery", False), ("113x3 rescaled gallery", False)):
        (a,) = judge.generate(cases[name], 1, torch.device("cpu"))
        assert (judge.check([a], [naive(a)]).error == "") == right
