import pytest

from harness.core.compositions import OTHER_SHAPES, split
from harness.core.sources import Source
from tests.support.cli import ROOT, harness, harness_json

BASE = ROOT / "seed_kernels" / "reference.py"


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("night")
    harness(workspace, "import", ROOT / "examples" / "night.archive")
    return workspace


def routes_in(folder):
    return {shape: part.source.id[:8] for shape, part in split(Source.read(folder)).items()}


def test_each_shape_goes_to_the_last_kernel_named_for_it_and_nothing_nests(night, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    made = harness_json(
        night, "compose", BASE, "x1024=f396bb9b", "2×4096=f396", "1024 mixed=1c09", "--to", first
    )
    routes = {OTHER_SHAPES: Source.read(BASE).id[:8], "60x1024x1024": "1c09b4b4", "2x4096x4096": "f396bb9b"}
    assert routes_in(first) == routes and made["id"] == Source.read(first).id
    assert made["routes"]["2x4096x4096"].startswith("f396bb9b")

    harness(night, "compose", first, "20x32=1c09b4b4", "--to", second)
    assert routes_in(second) == routes | {"20x32x32": "1c09b4b4"}


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("f396bb9b", "as CASE=ID"), ("9x9=f396bb9b", "matches no timed case"), ("20x32=94805400", "is wrong")],
)
def test_a_bad_choice_is_named_and_nothing_is_written(night, tmp_path, choice, cause):
    assert cause in harness(night, "compose", BASE, choice, "--to", tmp_path / "new", status=2).stderr
    assert not (tmp_path / "new").exists()
