import codecs
import contextlib
import runpy
from pathlib import Path

import jinja2
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import UsageError
from harness.problems import load_problem
from harness.workspace import packaged
from tests.support.cli import harness_json

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]

REFERENCE = """\
import torch
from utils import same


def generate_input(size, seed, scale=1):
    x = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return x, {"bias": torch.randn(size), "scale": scale}, torch.empty(size)


def ref_kernel(data):
    x, extra, out = data
    out[...] = x * extra["scale"] + extra["bias"]
    return out


def check_implementation(data, output):
    return same(output, ref_kernel(data)), "differs"
"""
TASK = {
    "description": "Scale and shift. {{ not_a_variable }}",
    "files": [
        {"name": "submission.py", "source": "@SUBMISSION@"},
        {"name": "reference.py", "source": "reference.py"},
        {"name": "utils.py", "source": "../shared helpers.py"},
        {"name": "eval.py", "source": "../absent.py"},
    ],
    "config": {"main": "eval.py"},
    "ranking_by": "geom",
    "tests": [{"size": 3, "seed": 1}, {"size": 3, "seed": 2}, {"size": 5, "scale": 2, "seed": 1}],
    "benchmarks": [{"size": 64, "seed": 1}, {"size": 128, "seed": 1}],
}


def write(root, extra="", **keys):
    folder = root / "my problem"
    folder.mkdir(exist_ok=True)
    (root / "shared helpers.py").write_text("from torch import equal as same\n")
    (folder / "reference.py").write_text(f"{REFERENCE}\n{extra}\n")
    table = {key: value for key, value in (TASK | keys).items() if value is not None}
    (folder / "task.yml").write_text(yaml.safe_dump(table, sort_keys=False))
    return folder


def load(root, extra="", **keys):
    return load_problem(str(write(root, extra, **keys)))


def started(problem, calls=1):
    oracle = problem.oracle()
    return oracle, oracle.generate(problem.benchmarks("cpu")[0], 2**62 + 9, CPU, calls)


def answer(data):
    return data[0] + data[1]["bias"]


def test_cases_are_named_by_their_parameters(tmp_path):
    problem = load(tmp_path)
    assert [case.name for case in problem.tests("cpu")] == ["size=3", "size=5 scale=2"]
    assert len({case.name for case in problem.robustness("cpu")}) == 8
    assert set(problem.support_files()) == {"reference.py", "utils.py"}
    assert problem.notices("cpu") == []
    assert "geometric mean" in load(tmp_path, ranking_by="last").notices("cuda")[0]


def test_the_folders_checker_judges_and_nothing_is_written(tmp_path):
    oracle, inputs = started(load(tmp_path), calls=3)
    outputs = [answer(data) for data in inputs]
    assert oracle.output_like(inputs[0]).is_meta and oracle.output_like(inputs[0]).shape == (64,)
    assert oracle.check(inputs, outputs).error == ""
    outputs[1][7] += 1
    finding = oracle.check(inputs, outputs)
    assert (finding.error, finding.call) == ("differs", 1)
    assert not any(data[2].any() for data in inputs), "an output buffer shows an answer or old memory"
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_seed_determines_even_what_comes_from_the_global_generator(tmp_path):
    (_, first), (_, again) = (started(load(tmp_path), calls=2) for _ in range(2))
    assert torch.equal(answer(first[1]), answer(again[1]))
    assert not torch.equal(first[0][1]["bias"], first[1][1]["bias"])


def test_a_generator_that_adds_its_seed_to_the_data_gets_small_seeds(tmp_path):
    _, inputs = started(
        load(tmp_path, "def generate_input(size, seed, scale=1): return torch.randn(size) + seed"), 20
    )
    assert all(len(data.unique()) > 32 for data in inputs)


@pytest.mark.parametrize(
    ("result", "error"),
    [
        ("''", ""),
        ("'too far'", "too far"),
        ("True, 'largest error 0'", ""),
        ("False, ['SIZE']", "['SIZE']"),
        ("False, ''", "The output does not match the reference."),
        ("False", "The output does not match the reference."),
        ("torch.tensor(False), 'no'", "no"),
    ],
)
def test_each_form_of_a_checkers_answer(tmp_path, result, error):
    oracle, inputs = started(load(tmp_path, f"def check_implementation(data, output): return {result}"))
    assert oracle.check(inputs, [answer(inputs[0])]).error == error


def test_a_checker_that_raises_blames_the_output_only_if_it_takes_the_references(tmp_path):
    extra = "def check_implementation(data, output): return int(output[0]) < 99, ''"
    oracle, inputs = started(load(tmp_path, extra))
    assert "could not judge this output: ValueError" in oracle.check(inputs, [inputs[0][0] * torch.nan]).error


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("import no_such_package", r"reference.py, line 19: .*no_such_package.*Install it"),
        ("raise SystemExit(3)", "reference.py, line 19: Importing it raised SystemExit"),
        ("ref_kernel = 3", "`ref_kernel` must be a function"),
        ("def generate_input(**_): return 1 / 0", r"line 19: generate_input\(size=64\) raised ZeroDivision"),
        ("def generate_input(**_): return torch.nn.ReLU()", "`generate_input` returned a ReLU"),
        ("def ref_kernel(data): pass", "`ref_kernel` returned None"),
        ("def check_implementation(data, output): pass", r"must return \(passed, message\), not None"),
        ("def check_implementation(data, output): typo", "check_implementation raised NameError"),
        ("def broken(:", "reference.py, line 19"),
    ],
)
def test_a_fault_in_the_folders_code_is_named(tmp_path, extra, words):
    with pytest.raises(UsageError, match=words):
        oracle, inputs = started(load(tmp_path, extra))
        oracle.output_like(inputs[0])
        oracle.check(inputs, [answer(inputs[0])])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tests": None}, "`tests` is missing"),
        ({"benchmarks": []}, "`benchmarks` must be a list"),
        ({"tests": [3]}, "`tests[0]` must be an entry"),
        ({"tests": [{"sise": 3, "seed": 1}]}, "`tests[0].sise` is not a parameter"),
        ({"tests": [{"seed": 1}]}, "`tests[0].size` is missing"),
        ({"tests": [{"size": [[1]], "seed": 1}]}, "`tests[0].size` must be a number"),
        ({"files": [{"name": "../up.py", "source": "reference.py"}]}, "`files[0].name` must be a plain"),
        ({"files": [{"name": "task.py", "source": "task.py"}]}, "`files[0].source` cannot be used"),
        ({"files": TASK["files"][:1]}, "`files` must include"),
        ({"files": TASK["files"] * 2}, "`files[5].name` repeats"),
        ({"lang": "cu"}, "`lang` must be py"),
        ({"multi_gpu": True}, "`multi_gpu` is set"),
    ],
)
def test_a_malformed_task_names_the_file_and_the_key(tmp_path, keys, words):
    with pytest.raises(UsageError) as raised:
        load(tmp_path, **keys)
    assert f"task.yml: {words}" in raised.value.message


@pytest.mark.parametrize("text", ["tests: [", "- 1", "", "a: 2026-13-45", "a: \x07", "[" * 5000])
def test_what_is_no_table_of_yaml_is_refused(tmp_path, text):
    (tmp_path / "task.yml").write_text(text)
    with pytest.raises(UsageError, match=r"task\.yml"):
        load_problem(str(tmp_path))


@pytest.mark.parametrize("locator", ["qr_v3", "", "a\0b", "x" * 5000, "~nobody-here/x"])
def test_an_unknown_problem_is_refused(locator):
    with pytest.raises(UsageError, match="no problem"):
        load_problem(locator)


WORDS = st.sampled_from(["name", "source", "main", "size", "seed", "reference.py"]) | st.text(max_size=4)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.dates() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(), inner, max_size=3),
    max_leaves=6,
)


@given(key=st.sampled_from([*TASK, "gpus", "lang"]), value=VALUES)
def test_any_value_loads_or_is_refused_cleanly(tmp_path_factory, key, value):
    with contextlib.suppress(UsageError):
        assert len(load(tmp_path_factory.mktemp("any"), **{key: value}).digest("cpu")) == 12


def test_the_digest_follows_the_code_and_not_the_editor_or_the_place(tmp_path):
    problem = load(tmp_path)
    copy = tmp_path / "copy"
    copy.mkdir()
    for name, text in problem.portable_files().items():
        (copy / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    moved = load_problem(str(copy))
    assert (moved.digest("cpu"), moved.tests("cpu")) == (problem.digest("cpu"), problem.tests("cpu"))
    assert load(tmp_path, "TOLERANCE = 1").digest("cpu") != problem.digest("cpu")


def test_a_cpu_gets_smaller_cases_of_a_folder_sized_for_gpus_and_says_so(tmp_path):
    cases = [{"batch": 20, "n": 32}, {"batch": 640, "n": 512}, {"batch": 8, "n": 2048}]
    keys = {"extra": "def generate_input(batch, n): pass", "tests": cases, "benchmarks": cases}
    problem = load(tmp_path, gpus=["B200"], **keys)
    assert [case.name for case in problem.benchmarks("cpu")] == ["batch=20 n=32", "batch=4 n=128"]
    assert "2 timed cases of 3" in problem.notices("cpu")[0]
    assert [case.params for case in problem.benchmarks("cuda")] == cases and not problem.notices("cuda")
    assert [case.params for case in load(tmp_path, **keys).benchmarks("cpu")] == cases


def test_the_statement_shows_the_description_and_the_code(tmp_path):
    name, variables = load(tmp_path).statement()
    loader = jinja2.FileSystemLoader(packaged("prompts"))
    text = (
        jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined)
        .get_template(name)
        .render(variables)
    )
    assert TASK["description"] in text and REFERENCE.strip() in text


@pytest.mark.parametrize("folder", ["examples/nearest_point", "tests/support/cheap_problem"])
def test_the_seeds_of_our_own_folders_pass_and_zeros_do_not(folder, tmp_path):
    problem = load_problem(str(ROOT / folder))
    oracle = problem.oracle()
    assert [seed.idea for seed in problem.seeds()] == ["reference", "submission"]
    for seed in problem.seeds():
        seed.source.write(tmp_path)
        kernel = runpy.run_path(str(tmp_path / "kernel.py"))["custom_kernel"]
        for case in problem.robustness("cpu"):
            (data,) = oracle.generate(case, 5, CPU)
            assert oracle.check([data], [kernel(data)]).error == ""
            assert oracle.check([data], [0 * kernel(data)]).error


def test_a_kernel_that_fills_the_output_buffer_is_verified_through_the_command(tmp_path):
    kernel = tmp_path / "mine.py"
    kernel.write_text(
        "import utils\n"
        "def custom_kernel(data):\n"
        "    x, extra, out = data\n"
        "    return out.copy_(x * extra['scale'] + extra['bias'])\n"
    )
    record = harness_json(
        tmp_path / "work", "evaluate", kernel, "--problem", write(tmp_path), "--device", "cpu"
    )
    assert (record["problem"], record["status"], record["verified"]) == ("my problem", "ok", True)
    assert [case["name"] for case in record["cases"]] == ["size=64", "size=128"]
