import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

from harness.core.sources import Source
from harness.errors import UsageError
from harness.evaluate.protocol import BackendOptions, Job
from harness.evaluate.supervisor.local import LocalBackend
from harness.problems import load_problem
from harness.results.significance import decide
from tests.conftest import has_gpu
from tests.support.cli import CHEAP_PROBLEM
from tests.support.probing import profile, run_script

QR = load_problem("qr_v2")
SMALL = ("20x16 dense",)
GEQRF = "import torch\ncustom_kernel = torch.geqrf\n"


def kernel(text, **siblings):
    return Source({"kernel.py": textwrap.dedent(text), **siblings})


def test_the_reference_gets_a_time_for_every_case_and_is_verified(cpu):
    verdict = cpu.evaluate(Job(QR.reference(), verify=True))
    assert (verdict.status, verdict.verified, verdict.message) == ("ok", True, "")
    assert [case.name for case in verdict.cases] == [case.name for case in QR.benchmarks("cpu")]
    assert all(case.us > 0 and case.passes >= 3 for case in verdict.cases)
    assert verdict.cases[0].shape == "20x16x16"
    assert 0 < verdict.limit_shares["residual"] < 1
    assert set(verdict.stage_seconds) == {"static", "build", "tests", "timing", "robustness"}
    assert verdict.environment == cpu.info().environment
    assert verdict.checks_version == QR.checks_version


def test_only_verification_under_the_strict_contract_finds_a_rare_fault(backends, cpu):
    source = kernel("""
        import torch
        def custom_kernel(data):
            h, tau = torch.geqrf(data)
            return (h * 2 if data[0].abs().max() > 1e20 else h), tau
    """)
    verdict = cpu.evaluate(Job(source, verify=True))
    assert (verdict.status, verdict.stage, verdict.verified) == ("wrong", "robustness", False)
    contest = backends(device="cpu", contract="contest", timeout=2.0, build_timeout=20.0)
    verdict = contest.evaluate(Job(source, verify=True))
    assert (verdict.status, verdict.verified) == ("ok", True)
    assert contest.info().ranking != cpu.info().ranking


def spoiling(first, later):
    """R of 33 × 33 matrices is off by so many limits: in the first call on them, and in later ones."""
    return kernel(f"""
        import itertools, torch
        calls = itertools.count()
        def custom_kernel(data):
            h, tau = torch.geqrf(data)
            if data.shape[1] == 33:
                share = {first} if next(calls) == 0 else {later}
                h[:, 0, 0] += share * 20 * 33 * 2**-23 * torch.linalg.matrix_norm(data, 1)
            return h, tau
    """)


def test_a_hard_case_and_one_near_a_limit_are_drawn_again(cpu):
    names = (next(case.name for case in QR.robustness("cpu") if case.params["n"] == 33),)

    def outcome(source, hard_cases=()):
        verdict = cpu.evaluate(Job(source, names, hard_cases=hard_cases))
        return verdict.status, verdict.redrawn

    assert outcome(spoiling(0, 2)) == ("partial", ())
    assert outcome(spoiling(0, 2), names) == ("wrong", ())
    assert outcome(spoiling(0, 0), names) == ("partial", names)
    assert outcome(spoiling(0.8, 2)) == ("wrong", ())
    assert outcome(spoiling(0.8, 0.8)) == ("partial", names)


def test_a_further_draw_that_the_reference_fails_too_does_not_count(backends, tmp_path):
    folder, marker = shutil.copytree(CHEAP_PROBLEM, tmp_path / "problem"), tmp_path / "spoil"
    with (folder / "reference.py").open("a") as file:
        file.write(f"""
import os
usual_input = generate_input
def generate_input(rows, columns, seed):
    if os.path.exists({str(marker)!r}):
        os.remove({str(marker)!r})
        return torch.full((rows, columns), torch.inf)
    return usual_input(rows, columns, seed)
""")
    problem = load_problem(str(folder))
    names = (problem.robustness("cpu")[0].name,)
    backend = backends(device="cpu", problem=str(folder))
    backend.info()
    marker.touch()
    assert "reference fails on this input too" in backend.evaluate(Job(problem.reference(), names)).message
    marker.touch()
    verdict = backend.evaluate(Job(problem.reference(), names, hard_cases=names))
    assert (verdict.status, verdict.redrawn, marker.exists()) == ("partial", names, False)


def test_a_kernels_author_is_told_the_compilers_and_vector_instructions_that_a_script_finds(cpu):
    script = "import shutil, torch; print(torch.backends.cpu.get_cpu_capability(), bool(shutil.which('g++')))"
    found = run_script(cpu, Source({"kernel.py": "custom_kernel = print"}), script).split()
    facts = cpu.info().facts
    assert found == [facts["vector instructions"], str("g++" in facts["compilers and build tools"])]


def test_a_subset_is_partial_and_never_verified(cpu):
    verdict = cpu.evaluate(Job(kernel(GEQRF), cases=SMALL, verify=True))
    assert (verdict.status, verdict.verified, len(verdict.cases)) == ("partial", False, 1)
    with pytest.raises(UsageError, match="Did you mean '20x16 dense'"):
        cpu.evaluate(Job(kernel(GEQRF), cases=("20x16 dens",)))


def test_a_candidate_is_a_package_of_real_files(cpu):
    source = kernel(
        """
        import inspect
        from pathlib import Path
        from .parts.factor import factor as custom_kernel
        assert "geqrf" in inspect.getsource(custom_kernel)
        assert (Path(__file__).parent / "parts/panel.cu").read_text() == "// é"
        """,
        **{
            "parts/factor.py": "import torch\ndef factor(a):\n    return torch.geqrf(a)",
            "parts/panel.cu": "// é",
        },
    )
    assert cpu.evaluate(Job(source, cases=SMALL)).status == "partial"


@pytest.mark.parametrize(
    ("line", "last"),
    [
        ("from panel import WIDTH", "Write `from . import panel` or `from .panel import ...`."),
        ("open('panel.py')", "Open `Path(__file__).parent / 'panel.py'`."),
        ("import other", "No module named 'other'"),
        ("open('other.py')", "No such file or directory: 'other.py'"),
    ],
)
def test_a_kernel_that_misses_its_own_file_is_told_how_to_reach_it(cpu, line, last):
    verdict = cpu.evaluate(Job(kernel(GEQRF + line, **{"panel.py": "WIDTH = 32"}), cases=SMALL))
    assert verdict.status == "build_error"
    assert verdict.message.endswith(last)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("return None", "wrong", "returned None where a tuple of 2 is due"),
        ("return [h, tau]", "wrong", "a list of 2 where a tuple of 2"),
        ("return h.double(), tau", "wrong", "torch.float64 of shape [20, 16, 16]"),
        ("return h, tau[:, 1:]", "wrong", "of shape [20, 16] on cpu is due"),
        ("return h.to('meta'), tau", "wrong", "on meta"),
        ("return h, tau * float('nan')", "wrong", "tau holds NaN"),
        ("return h[99]", "crash", "kernel.py:4: return h[99]\nIndexError"),
        ("import no_such_module", "build_error", "No module named 'no_such_module'"),
        ("__import__('harness.problems')", "build_error", "harness"),
    ],
)
def test_a_failure_says_what_the_author_needs(cpu, body, status, said):
    source = kernel(f"import torch\ndef custom_kernel(data):\n    h, tau = torch.geqrf(data)\n    {body}\n")
    verdict = cpu.evaluate(Job(source, cases=SMALL))
    assert (verdict.status, verdict.cases) == (status, ())
    assert verdict.message.startswith("20x16 dense: ")
    assert said in verdict.message
    assert "bench-" not in verdict.message


def test_a_failing_input_is_saved_with_the_command_that_replays_it(cpu, tmp_path):
    source = kernel("""
        import torch
        def custom_kernel(data):
            h, tau = torch.geqrf(data)
            h[7:8] = 0  # the saved matrix passes alone, so the replay must bring its batch back
            return h, tau
    """)
    verdict = cpu.evaluate(Job(source, failure_dir=str(tmp_path / "a b"), label="my kernel.py"))
    *command, saved = shlex.split(verdict.message.partition("Replay it with: ")[2])
    assert command == ["harness", "evaluate", "my kernel.py", "--replay"]
    again = cpu.evaluate(Job(source, replay=saved))
    assert again.status == "wrong"
    assert again.message == verdict.message.splitlines()[0]
    assert cpu.evaluate(Job(kernel(GEQRF), replay=saved)).status == "partial"
    Path(saved).write_text("rubbish")
    with pytest.raises(UsageError, match="Cannot replay"):
        cpu.evaluate(Job(source, replay=saved))


def test_a_child_starts_from_a_private_copy_of_its_parents_cache_and_verification_from_none(cpu):
    def reporting(name):
        return kernel(f"""
            from pathlib import Path
            Path(".cache").mkdir(exist_ok=True)
            found = sorted(path.name for path in Path(".cache").iterdir())
            Path(".cache/{name}").write_text("")
            def custom_kernel(data): ...
            raise ImportError(found)
        """)

    def found(job):
        return cpu.evaluate(job).message.rpartition("ImportError: ")[2]

    parent = reporting("parent")
    assert found(Job(parent)) == "[]"
    assert found(Job(reporting("first"), parent=parent.id)) == "['parent']"
    assert found(Job(reporting("second"), parent=parent.id)) == "['parent']"
    assert found(Job(reporting("second"), parent=parent.id, verify=True)) == "[]"


def test_a_triton_kernel_is_checked_on_the_cpu_and_not_ranked(cpu):
    text = """
        import torch, triton, triton.language as tl
        @triton.jit
        def scale(tau, factor):
            tl.store(tau, tl.load(tau) * factor)
        def custom_kernel(data):
            h, tau = torch.geqrf(data)
            scale[(1,)](tau, FACTOR)
            return h, tau
    """
    verdict = cpu.evaluate(Job(kernel(text.replace("FACTOR", "1.0")), verify=True))
    assert (verdict.status, verdict.cases, verdict.verified) == ("partial", (), False)
    assert "interpreter" in verdict.message
    assert cpu.evaluate(Job(kernel(text.replace("FACTOR", "2.0")))).status == "wrong"


def test_a_problem_folder_runs_with_its_tuples_strides_and_modules(tmp_path):
    (tmp_path / "task.yml").write_text(
        "files: [{name: submission.py, source: '@SUBMISSION@'}, {name: reference.py, source: reference.py}]\n"
        "tests: [{n: 3, seed: 1}]\nbenchmarks: [{n: 8, seed: 2}]\n"
    )
    (tmp_path / "reference.py").write_text(
        textwrap.dedent("""
        import torch
        def generate_input(n, seed):
            x = torch.randn(n, 2 * n, generator=torch.Generator().manual_seed(seed))
            return x[:, ::2].T, {"times": 3, "mask": x[0, :n] > 0}, torch.empty((), dtype=torch.float64)
        def ref_kernel(data):
            x, more, out = data
            return out.copy_((x * more["mask"]).sum() * more["times"])
        def check_implementation(data, output):
            return bool(torch.allclose(output.clone(), ref_kernel(data), atol=1e-4)), "differs"
        """)
    )
    backend = LocalBackend(BackendOptions(problem=str(tmp_path), device="cpu"))
    try:
        source = kernel("""
            from reference import ref_kernel
            def custom_kernel(data):
                assert data[0].stride() == (2, 2 * len(data[0]))
                return ref_kernel(data)
        """)
        verdict = backend.evaluate(Job(source))
        assert (verdict.status, verdict.message) == ("ok", "")
        assert (
            backend.evaluate(Job(kernel("def custom_kernel(data): return data[2].zero_()"))).status == "wrong"
        )
    finally:
        backend.close()


def burning(seconds, extra=""):
    return kernel(f"""
        import time, torch
        def custom_kernel(data):
            end = time.thread_time() + {seconds}
            while time.thread_time() < end: pass
            return torch.geqrf(data{extra})
    """)


def test_a_pairing_finds_a_gain_in_one_direction_only(cpu):
    quick, slow = burning(0.004), burning(0.02)
    assert decide(cpu.compare(quick, slow, SMALL)).gain
    pairing = cpu.compare(slow, quick, SMALL)
    assert (pairing.cases, len(pairing.challenger_us)) == (SMALL, 4)
    assert not decide(pairing).gain
    assert decide(pairing).ratio > 2


def test_a_pairing_names_whose_failure_ended_it(cpu):
    right, wrong = burning(0), burning(0, " * 2")
    for pair in ((right, wrong), (wrong, right)):
        pairing = cpu.compare(*pair, SMALL)
        assert (pairing.failure.status, pairing.failed_source) == ("wrong", wrong.id)


@pytest.mark.parametrize("where", ["", "def custom_kernel(data): "])
def test_a_lack_of_memory_in_a_pairing_is_held_against_neither_kernel(cpu, where):
    short = kernel(f"{GEQRF}{where}raise torch.OutOfMemoryError('CUDA out of memory.')")
    pairing = cpu.compare(burning(0), short, SMALL)
    assert (pairing.failure.status, pairing.failed_source) == ("inconclusive", "")
    assert "side by side" in pairing.failure.message
    assert cpu.evaluate(Job(short, SMALL)).status in ("crash", "build_error")


def test_a_worker_is_stopped_while_its_rival_is_timed(cpu):
    watchful = kernel("""
        import os, signal, torch
        resumed = []
        signal.signal(signal.SIGCONT, lambda *_: resumed.append(1))
        def custom_kernel(data):
            assert resumed
            return torch.geqrf(data)
    """)
    assert cpu.compare(watchful, burning(0), SMALL).failure is None


def test_a_script_imports_the_kernel_and_its_output_is_bounded(cpu):
    source = kernel(GEQRF + "WIDTH = 32")
    assert run_script(cpu, source, "import kernel\nprint(kernel.WIDTH)\nkernel.nothing").splitlines() == [
        "32",
        "script.py:3: kernel.nothing",
        "AttributeError: module 'candidate.kernel' has no attribute 'nothing'",
    ]
    flood = run_script(cpu, source, "print('first'); print('x' * 10**6); print('last')")
    assert (flood[:5], flood[-4:]) == ("first", "last")
    assert len(flood) < 13_000


def test_a_kernels_idle_threads_burn_no_time_that_the_judge_would_take_for_hidden_work(cpu):
    script = """
        import time, torch
        torch.set_num_threads(2)
        burnt = []
        for _ in range(9):
            torch.ones(1 << 18).exp()
            start = time.process_time()
            time.sleep(0.02)
            burnt.append(time.process_time() - start)
        print(sorted(burnt)[4])
    """
    assert float(run_script(cpu, kernel(GEQRF), textwrap.dedent(script))) < 1e-3


def test_a_profile_names_the_costly_operation(cpu):
    lines = profile(cpu, kernel(GEQRF), "16x64 dense").splitlines()
    assert lines[0].startswith("16x64 dense: ")
    assert any("aten::geqrf" in line for line in lines[2:])


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error_that_names_the_remedy():
    backend = LocalBackend(BackendOptions(device="cuda"))
    try:
        with pytest.raises(UsageError, match="--device cpu"):
            backend.info()
    finally:
        backend.close()
