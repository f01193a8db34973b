"""The real night goes on from its export. The queue's worker is scripted here, and its times are made up."""

from dataclasses import replace

import pytest

from harness.archive import Archive
from harness.core.codec import from_json, to_json
from harness.core.events import Measurement
from harness.core.records import Pairing, Verdict
from harness.core.sources import Source
from harness.evaluate.backends.queue.folder import QueueFolder
from harness.evaluate.protocol import BackendInfo, Job
from harness.results.spending import spending
from harness.views.report.story import story_of
from tests.support.archives import views
from tests.support.cli import ROOT, finish, harness, harness_json, start, wait_for

NIGHT = ROOT / "examples" / "night.archive"
RUN = "run-20261226-114335-2ad36d"
LEADER = "1c09b4b4"


@pytest.fixture
def restored(tmp_path):
    (tmp_path / "restored").mkdir()
    assert harness_json(tmp_path / "restored", "restore", NIGHT)["run"] == RUN
    return tmp_path / "restored"


def history_in(workspace):
    with Archive(workspace / "candidates") as archive:
        history = archive.history()
        history.arrivals(0)  # loads every kind of event
    return history, history.rankings()[0]


def story_in(workspace):
    history, ranking = history_in(workspace)
    return story_of(history, ranking.name, sorted(history.records(ranking.name), key=lambda each: each.time))


def test_it_shows_what_an_import_shows_but_as_its_own(restored, tmp_path):
    harness(tmp_path, "import", NIGHT)
    (ours, ranking), (theirs, _) = history_in(restored), history_in(tmp_path)
    records = ours.records(ranking.name)
    assert views(ours) == views(theirs) and records[0].id.startswith(LEADER)
    assert not any(map(ours.is_imported, records)) and theirs.is_imported(records[0])
    assert story_in(restored) == story_in(tmp_path)
    refused = harness_json(tmp_path, "search", "--resume-run", RUN, status=2)["error"]
    assert refused["code"] == "nothing_to_resume" and "harness restore" in refused["message"]
    assert RUN in harness_json(restored, "search", "--resume-run", "run-1", status=2)["error"]["message"]


def test_a_search_through_a_queue_does_only_new_work_and_stays_one_night(restored, tmp_path):
    (history, ranking), before = history_in(restored), story_in(restored)
    environment = history.baseline(ranking.name).verdict.environment
    known = {record.id: record.cases for record in history.records(ranking.name)}
    halved = tuple(replace(case, us=case.us / 2) for case in history.leader(ranking.name).cases)
    queue, answered, evaluated = QueueFolder(tmp_path / "queue"), set(), []

    def verdict_on(job):
        if job.cases:
            return Verdict("partial", redrawn=job.cases)
        if not job.verify:
            evaluated.append(job.source.id)
        return Verdict("ok", cases=known.get(job.source.id, halved), verified=job.verify)

    def answer(arguments):
        if job := arguments.get("job"):
            verdict = replace(verdict_on(from_json(Job, job)), environment=environment, device_seconds=5.0)
            return {"verdict": verdict, "files": {}}
        ids = (from_json(Source, arguments[role]).id for role in ("challenger", "incumbent"))
        rows = ((tuple(case.us for case in known.get(id) or halved),) * 12 for id in ids)
        return Pairing(tuple(case.name for case in halved), *rows)

    def work():
        for job in queue.jobs():
            if job not in answered and (request := queue.request(job)):
                answered.add(job)
                queue.post_answer(job, {"result": to_json(answer(request["arguments"]))})
        return search.poll() is not None

    flags = ["--backend", f"queue://{queue.root}", "--rules", "popcorn", "--no-tune", "--json"]
    flags += ["--max-tokens", "30M"]
    search = start(restored, "search", "--resume-run", RUN, *flags)
    try:
        info = BackendInfo(ranking, environment, history.checks_version(ranking.name))
        queue.post_device(wait_for(queue.problems)[0], info)
        wait_for(work)
        finish(search)
    finally:
        search.kill()
    assert evaluated and known.keys().isdisjoint(evaluated)

    harness(restored, "export", tmp_path / "longer.archive")
    harness(tmp_path, "import", "longer.archive")
    (later, _), after = history_in(tmp_path), story_in(tmp_path)
    new = set(later.sources()) - set(history.sources())
    assert {later.record(ranking.name, id).origin for id in new} == {"composer"}  # and no packaged seed
    more = later.events(Measurement)[len(history.events(Measurement)) :]
    assert {(each.site, each.run) for each in more} == {(history.site, RUN)}
    assert after.leader.id in new and before.leader.id in after.leader.parents
    assert (after.start.id, after.outside_gain) == (before.start.id, 1)
    assert after.spent.tokens == before.spent.tokens > 3_000_000
    seconds = spending(later, RUN).device_seconds - spending(history, RUN).device_seconds
    assert seconds == pytest.approx(5 * len(more))
