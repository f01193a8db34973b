"""Several agents on a problem of several shapes. The kernels and their times are simulated."""

from collections import Counter
from dataclasses import replace

import pytest

from harness.core.compositions import split
from harness.core.events import AssignmentEnd, Comparison, Measurement, Steer
from harness.core.records import Pairing
from harness.search.steered_aim import steered_aim
from tests.search.sampler.shaped import SHAPES, SIZES, ShapedStory, cases_of, sizes_of
from tests.search.sampler.story import RANKING


@pytest.fixture
def story():
    return ShapedStory()


def parents_for(story, size, moves=("exploit", "near-miss", "structural")):
    """Of the assignments that the sampler draws when it is aimed at one size."""
    story.sampler = replace(story.sampler, aim=cases_of(size))
    return {(a.idea, a.parents[0]) for a in story.draws() if a.move in moves}


@pytest.mark.parametrize("seed", range(5))
def test_seven_agents_start_on_a_new_design_for_every_group_of_shapes(seed):
    story = ShapedStory(seed)
    wave = [story.take() for _ in range(7)]
    designs = sorted(sorted(sizes_of(each)) for each in wave if each.move == "structural")
    assert designs == [[32], [176, 352], [512], [1024], [2048, 4096]]
    assert len({each.cases for each in wave if each.move == "exploit"}) == 2


@pytest.mark.parametrize("seed", range(4))
def test_a_short_search_uses_every_move_and_shape_and_never_doubles_work(seed):
    story, moves, sizes = ShapedStory(seed, noise=0.01), Counter(), Counter()
    for assignment, others in story.run(agents=7, assignments=40):
        moves[assignment.move] += 1
        sizes.update(sizes_of(assignment))
        assert all(story.record(parent).origin != "composer" for parent in assignment.parents)
        beside = [other for other in others if sizes_of(other) & sizes_of(assignment)]
        assert len(beside) <= 3
        if assignment.move in ("exploit", "near-miss", "repair"):
            assert assignment.idea not in {other.idea for other in beside}
    assert set(moves) >= {"exploit", "near-miss", "structural", "combine"}
    assert min(sizes[n] for n in SIZES.values()) >= 2
    assert story.history.leader(RANKING.name).origin == "composer"


def test_an_idea_is_developed_on_its_shapes_even_when_a_later_one_inherits_them(story):
    fused = story.design("fused", {512: 0.5})
    warp = story.design("warp", {32: 0.5}, parent=fused)
    aimed = {(a.idea, a.parents[0], *sizes_of(a)) for a in (story.take() for _ in range(7)) if a.idea}
    assert {("fused", fused, 512), ("warp", warp, 32)} <= aimed
    assert not [each for each in aimed if each[0] == "blocked" or each[::2] == ("warp", 512)]


def test_a_design_that_changes_every_shape_is_developed_on_every_shape(story):
    opening = story.assign("", move="structural", parents=(story.seed,), cases=cases_of(32))
    whole = story.write("whole", story.seed, dict.fromkeys(SIZES.values(), 1.3), opening.id)
    story.add(AssignmentEnd(assignment=opening.id))
    assert parents_for(story, 1024) >= {("whole", whole)}


def test_a_new_idea_starts_from_the_part_that_serves_its_shape(story):
    fused, warp = story.design("fused", {512: 0.5}), story.design("warp", {32: 0.5})
    story.contend(story.compose())
    for name in ("fused", "warp"):
        story.decide(name, "retire", by="model")
    assert parents_for(story, 32) == {("", warp)}
    assert parents_for(story, 512) == {("", fused)}


def test_gains_made_side_by_side_are_both_built_on(story):
    first = story.contend(story.turn("blocked", story.seed, {512: 0.7}, "exploit"))
    second = story.contend(story.turn("blocked", story.seed, {1024: 0.8}, "exploit"))
    assert parents_for(story, 512) == {("blocked", first)}
    assert parents_for(story, 1024) == {("blocked", second)}
    for _ in range(2):  # a kernel that is not the idea's best is no parent for ever
        story.turn("blocked", second, {1024: 1.1}, "exploit", status="wrong")
    assert second not in {parent for _, parent in parents_for(story, 1024)}


def test_a_kernel_that_was_timed_on_its_own_shape_alone_is_carried_on(story):
    draft = story.turn("fused", story.seed, {512: 0.5}, "structural", only=cases_of(512))
    assignment = story.take()
    assert (assignment.idea, assignment.parents, assignment.cases) == ("fused", (draft,), cases_of(512))
    assert "fused" not in {each.idea for each in story.draws()}


def test_a_fast_kernel_that_fails_its_verification_is_repaired_until_a_slower_one_passes(story):
    fused = story.design("fused", {512: 0.8})
    fragile = story.turn("fused", fused, {512: 0.5})
    story.time(fragile, status="wrong")
    assignment = story.take()
    assert (assignment.move, assignment.parents, assignment.cases) == ("repair", (fragile,), cases_of(512))
    mended = story.write("fused", fragile, {512: 1.2}, assignment.id)
    story.add(AssignmentEnd(assignment=assignment.id))
    assert {a.parents[0] for a in story.draws() if a.idea == "fused"} == {mended}


def test_a_clear_gain_is_built_on_before_it_is_verified_and_noise_is_not(story):
    story.turn("blocked", story.seed, {512: 0.99}, "exploit")
    assert {parent for _, parent in parents_for(story, 512)} == {story.seed}
    faster = story.turn("blocked", story.seed, {512: 0.8}, "exploit")
    assert parents_for(story, 512) == {("blocked", faster)}


def test_a_lucky_timing_is_undone_by_a_pairing_or_by_repeats(story):
    for cure in (lambda s: story.pair(s, story.seed), lambda s: (story.time(s), story.time(s))):
        lucky = story.turn("blocked", story.seed, {32: 1.05}, "exploit", status="inconclusive")
        story.time(lucky, times=dict.fromkeys(cases_of(32), 700.0))
        assert parents_for(story, 32) == {("blocked", lucky)}
        cure(lucky)
        assert parents_for(story, 32) == {("blocked", story.seed)}


def test_the_fastest_idea_is_the_leaderboards_after_a_loss_and_then_a_win(story):
    other = story.turn("other", story.seed, dict.fromkeys(SIZES.values(), 0.9), "structural")
    story.time(other, verified=True)
    lost = {"pairing": Pairing(), "gain": False, "ratio": 1.1, "p_value": 1.0}
    story.add(Comparison(ranking=RANKING, challenger=other, incumbent=story.seed, **lost))
    assert (story.history.leader(RANKING.name).id, next(iter(story.ideas))) == (story.seed, "blocked")
    assert story.pair(other, story.seed).gain
    assert (story.history.leader(RANKING.name).id, next(iter(story.ideas))) == (other, "other")


def test_a_seed_that_takes_the_references_time_is_only_a_starting_point(story):
    verdict = story.history.measurements(RANKING.name, story.seed)[0].verdict
    story.add(Measurement(source="0" * 16, ranking=RANKING, verdict=verdict, is_reference=True))
    assert {(a.move, a.parents) for a in story.draws()} == {("structural", (story.seed,))}
    story.design("slow", {512: 1.5})
    assert "blocked" not in {a.idea for a in story.draws()}
    story.decide("blocked", "pin")
    assert "blocked" in {a.idea for a in story.draws()}


def test_an_exhausted_idea_gets_no_work_but_its_kernel_is_still_used(story):
    fused = story.design("fused", {512: 0.5})
    tall = story.design("tall", {1024: 0.6})
    for name in story.ideas:
        story.decide(name, "retire", by="model", text="At the limit.")
    assert {(idea.state, idea.reason) for idea in story.ideas.values()} == {("retired", "At the limit.")}
    work = [story.take() for _ in range(12)]
    assert {each.move for each in work} == {"structural", "combine"}
    assert {each.parents[0] for each in work} == {fused, tall}
    story.write("fused", fused, {512: 0.9}, origin="tuner")
    assert story.ideas["fused"].state == "retired"
    story.turn("fused", fused, {512: 0.7}, "combine")
    assert story.ideas["fused"].state == "active"


def test_a_model_cannot_end_a_pinned_idea(story):
    story.decide("blocked", "pin")
    story.decide("blocked", "retire", by="model")
    assert "blocked" in {each.idea for each in story.draws()}


def test_an_aim_holds_all_work_until_a_steer_names_another_shape(story):
    story.sampler = replace(story.sampler, aim=cases_of(176, 4096))
    assert set().union(*(sizes_of(a) for a, _ in story.run(agents=3, assignments=15))) == {176, 4096}
    story.add(Steer(text="Work on n=1024 now."))
    assert {each.cases for each in story.draws()} == {cases_of(1024)}
    story.add(Steer(text=""))
    assert set().union(*map(sizes_of, story.draws())) <= {176, 4096}


@pytest.mark.parametrize(
    ("steer", "sizes"),
    [
        ("Focus on n = 512.", {512}),
        ("The 2048 and 4096 shapes matter most", {2048, 4096}),
        ("Speed up 640 × 512", {512}),
        ("try 32x32 in registers", {32}),
        ("Work on 8x2048 dense, not n=4096", {2048}),
        ("Don't spend time on n=32 or 176.", {352, 512, 1024, 2048, 4096}),
        ("Do n=176, but n=512 must not get slower", {176}),
        ("The kernel must build for sm_80 and later.", set()),
        ("Use mixed precision, 32 threads and 32x32 tiles, and get under 1024 µs", set()),
        ("n=5120", set()),
    ],
)
def test_a_steer_aims_only_at_the_shapes_that_it_asks_for(steer, sizes):
    assert steered_aim([steer], SHAPES) == cases_of(*sizes)


def test_a_steer_may_name_one_case_or_a_kind_of_case():
    assert steered_aim(["n=32", "Look at 640x512 mixed"], SHAPES) == ("640x512 mixed",)
    assert steered_aim(["The mixed cases are slow"], SHAPES) == ("640x512 mixed", "60x1024 mixed")


def test_compositions_stay_flat_and_hold_only_the_parts_in_use(story):
    fused, warp = story.design("fused", {512: 0.5}), story.design("warp", {32: 0.5})
    story.contend(story.compose())
    tall = story.design("tall", {1024: 0.5})
    story.contend(story.compose())
    better = story.contend(story.turn("warp", warp, {32: 0.5}))
    source = story.sources[story.compose()]
    assert {part.source.id for part in split(source).values()} == {fused, tall, better}
    folders = [f"fused_{fused[:8]}", f"tall_{tall[:8]}", f"warp_{better[:8]}"]
    assert sorted(source.files) == ["kernel.py", *(f"parts/{name}/kernel.py" for name in folders)]


def test_beside_agents_the_composer_waits_for_a_worthwhile_gain(story):
    story.design("fused", {512: 0.5})
    story.design("warp", {32: 0.8})  # 1.8% of the score
    assert story.compose() is None
    story.design("square", {176: 0.8})
    assert story.compose()
    story.design("tall", {352: 0.9})  # little on top of the composition that has yet to be verified
    assert story.compose() is None
    assert story.compose(beside_agents=False)
