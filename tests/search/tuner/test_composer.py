import runpy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.core.bundle import bundle
from harness.core.compositions import OTHER_SHAPES, Part, join, split
from harness.core.events import Comparison
from harness.core.records import CaseTime, Pairing, Record, Verdict
from harness.core.sources import MAX_FILES, Source
from harness.results.shape_winners import shape_winners, wins_a_shape
from harness.search.composer.proposer import Composer
from tests.search.tuner.world import RANKING, SHAPES, World, kernel

GOOD_SMALL, GOOD_LARGE = kernel(small="50", large="200"), kernel(small="100", large="100")


def routed(world):
    return {shape: part.source for shape, part in split(world.sources[world.leader.id]).items()}


@pytest.fixture
def world():
    world = World()
    world.add(GOOD_SMALL, idea="One warp, 2 passes!")
    world.add(GOOD_LARGE, idea="../import")
    return world


def test_it_joins_the_winners_and_gives_other_shapes_to_the_best(world):
    assert len(world.exhaust(Composer)) == 1
    assert routed(world) == {"2x4": GOOD_SMALL, "2x64": GOOD_LARGE, OTHER_SHAPES: GOOD_LARGE}
    assert (world.leader.parents, world.leader.idea) == ((GOOD_LARGE.id, GOOD_SMALL.id), "composition")
    assert f"parts/one_warp_passes_{GOOD_SMALL.id[:8]}/kernel.py" in world.sources[world.leader.id].files


def test_noise_and_unverified_candidates_are_not_composed():
    world = World()
    world.add(GOOD_LARGE)
    world.add(kernel(small="99", large="200"))
    world.add(GOOD_SMALL, verified=False)
    assert world.exhaust(Composer) == []


@pytest.mark.parametrize("leader_challenged", [True, False])
@pytest.mark.parametrize(("paired_us", "compositions"), [(50, 1), (99, 0), (120, 0)])
def test_a_shape_is_not_handed_over_against_a_pairing(world, leader_challenged, paired_us, compositions):
    rows = {GOOD_LARGE.id: ((100, 100, 100),) * 4, GOOD_SMALL.id: ((paired_us, 200, 200),) * 4}
    challenger, incumbent = list(rows)[:: 1 if leader_challenged else -1]
    pairing = Pairing(tuple(SHAPES), rows[challenger], rows[incumbent])
    met = {"gain": leader_challenged, "ratio": 0.7 if leader_challenged else 1.4, "p_value": 0.0}
    world.history.add(
        [Comparison(challenger=challenger, incumbent=incumbent, ranking=RANKING, pairing=pairing, **met)]
    )
    assert world.leader.id == GOOD_LARGE.id
    assert len(world.exhaust(Composer)) == compositions


def test_an_earlier_composition_is_flattened_even_after_an_edit(world):
    world.exhaust(Composer)
    first = world.sources[world.leader.id]
    edited = world.add(Source({n: text.replace("(50)", "(25)") for n, text in first.files.items()}), first.id)
    better = kernel(small="300", large="80")
    world.add(better)
    assert len(world.exhaust(Composer)) == 1
    assert routed(world) == {"2x4": kernel(small="25", large="200"), "2x64": better, OTHER_SHAPES: better}
    assert set(world.leader.parents) == {edited.id, better.id}


@pytest.mark.parametrize("status", ["wrong", "inconclusive"])
def test_a_composition_that_failed_is_not_offered_again(world, status):
    world.verdict_on = lambda source: status
    assert len(world.exhaust(Composer)) == 1


def test_it_ends_when_every_assignment_is_interrupted(world):
    world.submits_left = 0
    assert world.exhaust(Composer) == []


def test_a_part_that_turned_out_wrong_is_not_used_again(world):
    world.exhaust(Composer)
    world.measure(GOOD_SMALL, Verdict("wrong"))
    world.add(kernel(small="300", large="80"))
    ((source, _),) = world.exhaust(Composer)
    assert split(source)["2x4"].source == GOOD_LARGE


def test_parts_that_do_not_fit_together_are_left_alone():
    world = World()
    for source in (GOOD_SMALL, GOOD_LARGE):
        world.add(Source({**source.files, **{f"{i}.py": "" for i in range(MAX_FILES // 2)}}))
    assert world.exhaust(Composer) == []


def test_the_dispatcher_runs_the_right_part_and_imports_no_other(tmp_path):
    def part(name):
        entry = "from . import helper\n\n\ndef custom_kernel(data):\n    return helper.NAME\n"
        return Part(name, Source({"kernel.py": entry, "helper.py": f"NAME = {name!r}\n"}))

    routes = {"2x4": part("one"), "2x4,3,": part("three"), OTHER_SHAPES: part("other")}
    assert split(join(routes)) == routes
    (tmp_path / "submission.py").write_text(bundle(join(routes)))
    run = runpy.run_path(str(tmp_path / "submission.py"))["custom_kernel"]
    assert run(torch.zeros(2, 4)) == "one"
    assert not [name for name in sys.modules if name.endswith(".parts.three.kernel")]
    assert run((torch.zeros(2, 4), 7, {"b": [torch.zeros(3)]}, torch.zeros(()))) == "three"
    assert run(torch.zeros(4, 2)) == "other"


def test_a_dispatcher_that_was_changed_is_not_taken_apart():
    source = join({"2x4": Part("a", GOOD_SMALL), OTHER_SHAPES: Part("b", GOOD_LARGE)})
    assert split(source.with_file("kernel.py", source.files["kernel.py"] + "setup()\n")) is None
    assert split(source.with_file("shared.py", "")) is None


def record(name, *us, error=0.0, verified=True):
    cases = tuple(
        CaseTime(f"{i}", t, t * error, shape) for i, (t, shape) in enumerate(zip(us, "abb", strict=True))
    )
    return Record(name, (), "", "model", "", "", "", "", "ok", verified, "", 1.0, 1.0, cases)


def test_a_shape_is_won_over_all_its_cases_and_only_beyond_noise():
    holder = record("holder", 100, 100, 100)
    assert wins_a_shape(record("new", 95, 500, 500, verified=False), [holder])
    assert not wins_a_shape(record("new", 95, 500, 500, error=0.05), [holder])
    assert not wins_a_shape(record("new", 99, 50, 300), [holder])
    assert wins_a_shape(holder, [holder, record("unverified", 1, 1, 1, verified=False)])


@given(st.lists(st.tuples(*[st.sampled_from([1.0, 2.0, 4.0])] * 3), min_size=1, max_size=6), st.randoms())
def test_winners_are_the_fastest_in_any_order(times, random):
    records = [record(str(i), *us) for i, us in enumerate(times)]
    winners = shape_winners(records)
    assert winners == shape_winners(random.sample(records, len(records)))
    assert winners["a"].cases[0].us == min(us[0] for us in times)
