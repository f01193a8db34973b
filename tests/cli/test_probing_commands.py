"""What profile, compile and compare make of their arguments and of a failure. The backend is a stand-in."""

import pytest
from typer.testing import CliRunner

from harness.cli import app
from harness.core.probes import Findings
from harness.core.records import Environment, Pairing, Ranking, Verdict
from harness.evaluate.protocol import BackendInfo
from harness.lab import opening


class Failing:
    def __init__(self, device_type):
        self.device_type, self.probes = device_type, []

    def info(self):
        return BackendInfo(Ranking("qr_v2", "0", "strict", "", "Card", self.device_type), Environment(), 1)

    def probe(self, probe):
        self.probes.append(probe)
        return Findings("It does not build.", ok=False)

    def compare(self, challenger, incumbent, cases, most_rows):
        return Pairing(failure=Verdict("wrong", "It is off."), failed_source=incumbent.id)

    def close(self):
        pass


@pytest.fixture
def failure_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(f"custom_kernel = {name}\n")

    def run(backend, *arguments):
        monkeypatch.setattr(opening, "open_backend", lambda *_: backend)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 1
        return result.stdout

    return run


@pytest.mark.parametrize("flags", [(), ("--sanitize", "memcheck")])
def test_a_profile_that_did_not_run_is_a_failure(failure_of, flags):
    assert "does not build" in failure_of(Failing("cuda"), "profile", "a.py", *flags)


def test_compile_takes_its_choices_in_capitals(failure_of):
    failure_of(backend := Failing("cuda"), "compile", "a.py", "--architecture", "SM_90", "--listing", "PTX")
    assert [(probe.architecture, probe.tool) for probe in backend.probes] == [("sm_90", "ptx")]


def test_an_architecture_without_a_gpu_names_the_remedy(failure_of):
    assert "queue://DIR" in failure_of(Failing("cpu"), "compile", "a.py", "--architecture", "sm_90")


def test_compare_names_the_kernel_that_the_firsts_failure_left_untimed(failure_of):
    assert "b.py was not timed: a.py ended as wrong" in failure_of(Failing("cpu"), "compare", "a.py", "b.py")
