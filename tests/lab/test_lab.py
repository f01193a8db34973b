from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness.errors import HarnessError, UsageError
from harness.lab import Proposal
from harness.lab.retrying import TRIES
from harness.lab.upkeep import default_seeds, prepare, refresh
from tests.support.simulated_lab import CASES, REFERENCE_US, add, kernel, simulated_lab


def test_score_and_speedup(lab):
    lab.ensure_baseline()
    record = add(lab, kernel(50, 200))
    assert (record.score_us, record.speedup) == pytest.approx((100, 10))
    assert [each.id for each in lab.records()] == [record.id], "the baseline alone is no candidate"


@pytest.mark.parametrize("robust", [True, False])
def test_threads_that_want_one_verification_share_it(lab, robust):
    source = kernel(robust=robust)
    lab.store(Proposal(source, "submitted"))
    lab.measure(source)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: lab.verify(source, unpaired=False), range(4)))
    assert sum(job.verify for job in lab.backend.jobs) == 1
    assert lab.record(source.id).verified == robust


def test_only_what_would_lead_is_verified(lab):
    first, slower, faster = (add(lab, kernel(us, us)) for us in (100, 150, 80))
    assert (first.verified, slower.verified, faster.verified) == (True, False, True)
    assert lab.backend.pairs == [(faster.id, first.id)]
    assert lab.leader().id == faster.id


def test_a_lucky_timing_takes_no_lead_and_gets_no_second_try(lab):
    first = add(lab, kernel(100, 100))
    lucky = kernel(100, 100, lucky=0.8)
    assert add(lab, lucky).score_us < first.score_us
    add(lab, lucky)
    assert lab.leader().id == first.id == lab.records()[0].id
    assert len(lab.backend.pairs) == 1


def test_a_gain_on_one_case_is_found_though_the_score_hides_it(lab):
    add(lab, kernel(100, 100))
    assert add(lab, kernel(94, 100, lucky=1.031)).id == lab.leader().id


def test_the_winner_of_a_shape_is_verified_but_does_not_lead(lab):
    first = add(lab, kernel(100, 100))
    assert add(lab, kernel(50, 900)).verified
    assert lab.leader().id == first.id


def test_a_kernel_that_fails_the_robustness_set_is_wrong_for_good(lab):
    first, fragile = add(lab, kernel()), kernel(10, 10, robust=False)
    assert add(lab, fragile).status == "wrong"
    assert lab.measure(fragile).status == "ok"
    assert (lab.record(fragile.id).status, lab.record(fragile.id).score_us) == ("wrong", None)
    assert lab.leader().id == first.id


def test_a_challenger_leads_when_the_leader_fails_their_comparison(lab):
    first = add(lab, kernel(100, 100))
    lab.backend.turned_wrong.add(first.id)
    second = add(lab, kernel(90, 90))
    assert lab.record(first.id).status == "wrong"
    assert lab.leader().id == second.id


def test_a_revert_is_a_new_attempt_at_the_same_record(lab):
    first = add(lab, kernel(), idea="one")
    second = add(lab, kernel(120, 120), first)
    jobs = len(lab.backend.jobs)
    again = add(lab, kernel(), second, idea="two")
    assert (second.idea, second.parents) == ("one", (first.id,))
    assert (again.idea, again.parents) == ("one", ())
    assert [attempt.idea for attempt in lab.history().attempts(first.id)] == ["one", "two"]
    assert len(lab.backend.jobs) == jobs


def test_a_failure_of_the_machine_is_not_held_against_the_candidate(lab):
    lab.backend.broken_for = 2  # the candidate, then the reference
    assert add(lab, kernel()).status == "ok"
    lab.backend.broken_for = 1000
    assert add(lab, kernel(tag="later")).status == "inconclusive"
    assert lab.backend.broken_for == 1000 - 2 * TRIES


def test_a_crash_counts_while_the_reference_works(lab):
    assert add(lab, kernel(status="crash")).status == "crash"


def test_an_archived_message_names_no_folder_of_this_machine(lab):
    assert add(lab, kernel(status="wrong")).message == "Saved in logs/failures/input.pt"


def test_a_machine_that_stays_broken_ends_the_run_and_the_source_is_kept(lab):
    lab.evaluator.patience_seconds, lab.backend.broken_for = 0.05, 1000
    with pytest.raises(HarnessError, match="The device is gone"):
        add(lab, kernel())
    assert lab.record(kernel().id).status == "pending"


def test_evaluate_archives_nothing(lab):
    record = lab.evaluate(kernel(10, 10))
    assert (record.verified, record.speedup, len(lab.history())) == (True, pytest.approx(100), 0)


def test_cases_are_matched_by_any_part_of_their_name(lab):
    assert lab.match_cases(["ROWS=8"]) == (CASES[1],)
    with pytest.raises(UsageError, match=CASES[0]):
        lab.match_cases(["nothing"])


def test_a_search_finishes_what_a_killed_one_left(lab):
    lab.store(Proposal(kernel(5, 5), "model"))
    prepare(lab, default_seeds(lab), lambda record: None)
    assert lab.leader().id == kernel(5, 5).id


def test_a_seed_does_not_pass_the_reference_by_luck(lab):
    reference = lab.problem.reference()
    seeds = [Proposal(source, "seed") for source in (kernel(*REFERENCE_US, lucky=0.8), reference)]
    prepare(lab, seeds, lambda record: None)
    assert lab.leader().id == reference.id


@pytest.mark.parametrize("change", [{"torch_version": "2"}, {"checks_version": 2}])
def test_the_leader_is_verified_again_after_an_upgrade(tmp_path, change):
    with simulated_lab(tmp_path) as lab:
        second, first = add(lab, kernel(20, 20)), add(lab, kernel(10, 10))
    with simulated_lab(tmp_path, **change) as lab:
        lab.backend.turned_wrong.add(first.id)
        prepare(lab, [], lambda record: None)
        assert lab.leader().id == second.id
        assert lab.measured_here(second.id, verified=True)


def test_an_imported_result_is_shown_as_it_is_and_measured_before_it_is_relied_on(tmp_path, lab):
    with simulated_lab(tmp_path / "other") as other:
        imported = add(other, kernel(1, 1))
        other.archive.export(tmp_path / "file")
    own = add(lab, kernel(10, 10))
    lab.archive.merge(tmp_path / "file")
    assert lab.leader().id == imported.id
    lab.backend.turned_wrong.add(imported.id)
    prepare(lab, [], lambda record: None)
    assert lab.leader().id == own.id


def test_an_imported_leader_meets_the_one_from_here_before_it_leads(tmp_path, lab):
    with simulated_lab(tmp_path / "other") as other:
        add(other, kernel(100, 100, lucky=0.9))
        other.archive.export(tmp_path / "file")
    own = add(lab, kernel(100, 100))
    lab.archive.merge(tmp_path / "file")
    for _ in range(2):
        prepare(lab, [], lambda record: None)
        assert (lab.leader().id, len(lab.backend.pairs)) == (own.id, 1)


def test_a_worker_with_another_toolchain_does_not_make_remeasuring_endless(lab):
    lab.backend.environment = replace(lab.backend.environment, versions={"torch": "newer"})
    add(lab, kernel())
    evaluate = lab.backend.evaluate

    def counted(job):
        assert len(lab.backend.jobs) < 20
        return evaluate(job)

    lab.backend.evaluate = counted
    refresh(lab)
