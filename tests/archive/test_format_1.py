"""format-1.archive was exported from real runs on an H200. It never changes, and must always open whole."""

from collections import Counter
from pathlib import Path

import pytest

from harness.archive import Archive
from harness.events import Promotion
from tests.support.cli import ROOT, harness_json

FIXTURE = Path(__file__).with_name("format-1.archive")


def test_it_opens_whole(tmp_path):
    with Archive(tmp_path / "candidates") as archive:
        assert archive.merge(FIXTURE) == 17
        history = archive.history()
        (ranking,) = history.rankings()
        records = history.records(ranking.name)
        assert all(archive.source(record.id).id == record.id for record in records)
    assert ranking.name == "qr_v2/NVIDIA H200/strict/e2935d"
    assert Counter(record.status for record in records) == {"ok": 15, "wrong": 1, "build_error": 1}
    best = records[0]
    assert (best.id, best.parents, best.verified) == ("b21168c7103a6997", ("50e4f8fd26afa680",), True)
    assert (best.score_us, best.speedup) == pytest.approx((549.9, 212.2), abs=0.1)
    assert [promotion.source for promotion in history.events(Promotion)] == [best.id]


def test_the_readmes_sample_gives_a_report(tmp_path):
    harness_json(tmp_path, "import", ROOT / "examples" / "sample.archive")
    leader = harness_json(tmp_path, "leaderboard")[0]
    assert leader["id"][:8] in Path(harness_json(tmp_path, "report")["path"]).read_text()
