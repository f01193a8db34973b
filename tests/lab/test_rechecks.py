"""A case that one kernel has failed is held against the others. The backend is simulated."""

from dataclasses import replace

import pytest

from harness.core.compositions import OTHER_SHAPES, Part, join
from harness.core.records import CaseTime, Verdict
from harness.core.sources import Source
from harness.lab import Proposal
from harness.lab.promote import promote
from harness.lab.rechecks import cases_due
from harness.lab.upkeep import RetryQueue, refresh
from harness.results.hard_cases import doubt_about_leader
from tests.support.simulated_lab import CASES, PROBLEM, add, kernel

HARD, OTHER = (case.name for case in PROBLEM.robustness("cpu")[:2])


def failure_on(case):
    return Verdict("wrong", f"{case}: It is over its limit.", "robustness")


def fail_on(lab, case):
    lab.store_verdict(add(lab, kernel(900, 900, tag=case)).id, failure_on(case))


def test_a_later_verification_draws_that_case_many_times(lab):
    fail_on(lab, OTHER)
    fail_on(lab, HARD)
    assert lab.hard_cases() == (HARD, OTHER)
    lab.backend.rarely_wrong[kernel().id] = OTHER
    assert add(lab, kernel()).status == "wrong"


def test_a_search_deposes_each_leader_that_shares_the_fault(lab):
    right, *relatives = (add(lab, kernel(us, us)) for us in (800, 700, 600, 500, 400, 300, 200))
    lab.backend.rarely_wrong = {record.id: HARD for record in relatives}
    reported = []
    queue = RetryQueue(lab, reported.append)
    assert queue.next(hurry=False) is None
    fail_on(lab, HARD)
    while work := queue.next(hurry=False):
        work()
    assert {record.id for record in reported} == lab.backend.rarely_wrong.keys()
    assert lab.leader() == right


def test_a_shapes_winner_is_checked_too_and_nobody_twice(lab):
    for us in (140, 130, 120, 110, 100):
        add(lab, kernel(us, us))
    part = add(lab, kernel(50, 800))
    assert part.verified
    lab.backend.rarely_wrong[part.id] = HARD
    fail_on(lab, HARD)
    refresh(lab)
    assert lab.record(part.id).status == "wrong"
    jobs = len(lab.backend.jobs)
    refresh(lab)
    assert len(lab.backend.jobs) == jobs


def test_a_promotion_passes_over_a_leader_that_shares_the_fault(lab, tmp_path):
    right, relative = add(lab, kernel(200, 200)), add(lab, kernel(100, 100))
    lab.backend.rarely_wrong[relative.id] = HARD
    fail_on(lab, HARD)
    assert promote(lab, None, tmp_path / "submission.py", False).id == right.id


def test_a_part_is_checked_again_when_its_composition_fails_and_the_reverse(lab):
    fail_on(lab, HARD)
    faulty, right = add(lab, kernel(100, 800)), add(lab, kernel(800, 100))
    first, second = (add(lab, kernel(us, us), faulty, right) for us in (150, 120))
    assert not cases_due(lab)  # all have passed many draws, by luck
    lab.backend.rarely_wrong = dict.fromkeys((faulty.id, first.id), HARD)
    lab.store_verdict(second.id, failure_on(HARD))
    assert cases_due(lab) == {faulty.id: (HARD,), right.id: (HARD,)}
    refresh(lab)
    assert [record.id for record in lab.records() if record.verified] == [right.id]
    assert not cases_due(lab)


@pytest.mark.parametrize(("passed_before", "status"), [(True, "wrong"), (False, "ok")])
def test_a_compositions_rare_failure_on_a_timed_case_is_that_of_the_part_that_ran(lab, passed_before, status):
    parts = kernel(100, 800), kernel(700, 100)
    right, faulty = (add(lab, part) for part in parts)
    whole = join({OTHER_SHAPES: Part("a", parts[0]), "7x7": Part("b", parts[1])})
    lab.store(Proposal(whole, "composer", parents=[right.id, faulty.id]))
    queue = RetryQueue(lab, lambda record: None)
    if passed_before:
        lab.store_verdict(whole.id, Verdict("ok", cases=(CaseTime(CASES[1], 100, 1, shape="7x7"),)))
    lab.store_verdict(whole.id, replace(failure_on(CASES[1]), stage="timing"))
    while work := queue.next(hurry=False):
        work()
    assert (lab.record(right.id).status, lab.record(faulty.id).status) == ("ok", status)
    assert lab.leader().id == (right.id if passed_before else faulty.id)


def test_a_promoted_kernel_that_fails_a_recheck_sets_no_bar(lab, tmp_path):
    slower, promoted = add(lab, kernel(200, 200)), add(lab, kernel(100, 100))
    assert promote(lab, None, tmp_path / "submission.py", False).id == promoted.id
    lab.backend.rarely_wrong[promoted.id] = HARD
    fail_on(lab, HARD)
    assert promote(lab, slower.id, tmp_path / "submission.py", False).promoted


@pytest.mark.parametrize(("stage", "status"), [("robustness", "wrong"), ("tests", "ok")])
def test_a_promoted_files_failure_is_the_kernels_once_the_file_has_passed_the_tests(
    lab, tmp_path, stage, status
):
    leader = add(lab, Source({**kernel().files, "more.py": ""}))
    lab.backend.wrong_as_a_file[leader.id] = replace(failure_on(HARD), stage=stage)
    outcome = promote(lab, None, tmp_path / "submission.py", False)
    assert not outcome.promoted and HARD in outcome.reason
    assert lab.record(leader.id).status == status


def test_the_leader_is_in_doubt_until_it_has_met_a_new_hard_case(lab):
    def doubt():
        return doubt_about_leader(lab.history(), lab.ranking.name)

    add(lab, kernel())
    assert not doubt()
    fail_on(lab, HARD)
    assert HARD in doubt()
    refresh(lab)
    assert not doubt()
