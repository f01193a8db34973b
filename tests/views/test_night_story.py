import re
from pathlib import Path

from harness.archive import Archive
from harness.views.report.story import story_of
from tests.support.cli import ROOT, harness, harness_json


def test_neither_an_empty_last_search_nor_a_shapes_winner_changes_the_nights_story(tmp_path):
    harness(tmp_path, "import", ROOT / "examples" / "night.archive")
    with Archive(tmp_path / "candidates") as archive:
        history = archive.history()
        ranking = history.rankings()[0].name
        story = story_of(history, ranking, sorted(history.records(ranking), key=lambda record: record.time))
    assert story.start.origin == "seed" and story.spent.tokens
    assert {step.record.id for step in story.steps}.isdisjoint(history.unpaired(ranking))


def test_the_sentences_under_the_headline_are_spaced(tmp_path):
    harness(tmp_path, "import", ROOT / "examples" / "night.archive")
    page = Path(harness_json(tmp_path, "report")["path"]).read_text(encoding="utf-8")
    caveats = re.search(r'<p id="caveats".*?</p>', page, re.DOTALL)[0]
    assert "single timings" in caveats and not re.search(r"\.(</b>)?[A-Z]", caveats)
