from dataclasses import replace
from pathlib import Path

import pytest

from harness.errors import UsageError
from harness.lab.promote import promote
from tests.support.simulated_lab import add, kernel, simulated_lab


@pytest.fixture
def target(tmp_path):
    return tmp_path / "submission.py"


def test_an_empty_archive_has_nothing_to_promote(lab, target):
    outcome = promote(lab, None, target, False)
    assert not outcome.promoted and "harness search" in outcome.reason and not target.exists()


def test_a_first_promotion_only_has_to_be_right(lab, target):
    add(lab, kernel(10, 10))
    slow = add(lab, kernel(5000, 5000))
    assert promote(lab, slow.id, target, False).promoted
    assert [job.verify for job in lab.backend.jobs if job.source.id == slow.id] == [False, True]
    assert lab.record(slow.id).verified and lab.leader().id != slow.id
    assert target.read_text().endswith(kernel(5000, 5000).files["kernel.py"])


@pytest.mark.parametrize(("us", "promoted"), [(80, True), (100, False), (120, False)])
def test_a_later_one_must_be_measurably_faster(lab, target, us, promoted):
    first = add(lab, kernel(100, 100))
    assert promote(lab, None, target, False).promoted
    second = add(lab, kernel(us, us, lucky=0.9, tag="second"))
    assert promote(lab, second.id, target, True).promoted == promoted
    assert (second.id if promoted else first.id) in target.read_text()


def test_beating_an_old_promotion_does_not_undo_a_loss_to_the_leader(lab, target):
    add(lab, kernel(200, 200))
    promote(lab, None, target, False)
    leader, lucky = add(lab, kernel(100, 100)), add(lab, kernel(110, 110, lucky=0.8))
    assert promote(lab, lucky.id, target, False).promoted
    assert lab.leader().id == leader.id


def test_one_that_fails_when_measured_again_is_refused(lab, target):
    leader = add(lab, kernel())
    lab.backend.turned_wrong.add(leader.id)
    outcome = promote(lab, None, target, True)
    assert not outcome.promoted and "wrong" in outcome.reason and not target.exists()


def test_a_wrong_predecessor_sets_no_bar(lab, target):
    first = add(lab, kernel(10, 10))
    promote(lab, None, target, False)
    slow = add(lab, kernel(50, 50))
    lab.backend.turned_wrong.add(first.id)
    assert promote(lab, slow.id, target, False).promoted


def test_only_its_own_unchanged_file_is_overwritten(lab, target):
    add(lab, kernel(100, 100))
    target.write_text("mine")
    assert "--force" in promote(lab, None, target, False).reason and target.read_text() == "mine"
    assert promote(lab, None, target, True).promoted
    assert "already" in promote(lab, None, target, False).reason
    target.write_text(edited := target.read_text() + "# mine\n")
    add(lab, kernel(50, 50))
    assert not promote(lab, None, target, False).promoted and target.read_text() == edited


def test_a_note_stays_a_comment(lab, target):
    add(lab, kernel(), note="coding: rot13\nraise SystemExit\rraise SystemExit\x0c\x00", idea="a\nb()")
    promote(lab, None, target, False)
    names = {}
    exec(compile(target.read_bytes(), "submission.py", "exec"), names)
    assert names["FACTS"]["status"] == "ok"


def import_promotion(lab, folder, source):
    with simulated_lab(folder / "other") as other:
        add(other, source)
        assert promote(other, None, folder / "theirs.py", False).promoted
        other.archive.export(folder / "file")
    lab.archive.merge(folder / "file")
    return folder / "theirs.py"


def test_an_imported_promotion_does_not_lower_the_bar(tmp_path, lab, target):
    first = add(lab, kernel(50, 50))
    promote(lab, None, target, False)
    import_promotion(lab, tmp_path, kernel(100, 100))
    assert not promote(lab, add(lab, kernel(80, 80)).id, target, False).promoted
    assert first.id in target.read_text()


def test_an_imported_promotion_sets_a_bar_only_for_its_own_file(tmp_path, lab, target):
    theirs = import_promotion(lab, tmp_path, kernel(50, 50))
    slower = add(lab, kernel(80, 80))
    assert not promote(lab, slower.id, theirs, False).promoted
    assert promote(lab, slower.id, target, False).promoted
    assert not promote(lab, slower.id, theirs, False).promoted


def test_a_target_that_cannot_be_written_is_named_before_anything_is_measured(lab, target):
    add(lab, kernel())
    target.write_text("a file, not a folder")
    jobs = len(lab.backend.jobs)
    with pytest.raises(UsageError, match="--to"):
        promote(lab, None, target / "kernel.py", False)
    assert len(lab.backend.jobs) == jobs


def test_a_file_that_was_promoted_in_another_ranking_or_by_nobody_is_kept_and_named(lab, target):
    target.write_text("mine")
    add(lab, kernel(100, 100))
    assert Path(promote(lab, None, target, True).kept).read_text() == "mine"
    add(lab, kernel(50, 50))
    assert promote(lab, None, target, False).kept is None
    before, lab.ranking = target.read_text(), replace(lab.ranking, contract="contest")
    add(lab, kernel(80, 80))
    outcome = promote(lab, None, target, False)
    assert outcome.promoted and outcome.kept in outcome.reason
    assert Path(outcome.kept).read_text() == before != target.read_text()
