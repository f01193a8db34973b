"""Wrong folders, bad copies and jobs that were left behind. The worker's evaluator is a stand-in."""

import json
import shutil
from contextlib import closing

import pytest

from harness.config import load_settings
from harness.core.codec import to_json
from harness.core.probes import Findings, Probe
from harness.core.records import Environment, Ranking
from harness.core.sources import Source
from harness.errors import UsageError
from harness.evaluate.backends import open_backend
from harness.evaluate.backends.queue import backend, command, worker
from harness.evaluate.backends.queue.folder import QueueFolder, digest
from harness.evaluate.backends.server import Service
from harness.evaluate.protocol import BackendInfo, BackendOptions, Job
from harness.lab import doctor
from harness.workspace import Workspace

INFO = BackendInfo(
    Ranking(problem="qr_v2", device="Card", device_type="cpu", contract="strict", cases="0", timing=""),
    Environment(),
    1,
)
PROBLEM = digest("a problem")
PROBE = Probe("script", Source({"kernel.py": ""}))


class StandIn:
    def __init__(self, options):
        self.options = options

    def info(self):
        if self.options.device == "cuda:3":
            raise UsageError("no_device", "There is no cuda:3.")
        return INFO

    def probe(self, probe):
        if probe.script == "fail":
            raise RuntimeError("The judge is gone.")
        return Findings("done")

    def close(self):
        pass


class Said(Exception):
    pass


def stop_at(notice):
    raise Said(notice)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(worker, "LocalBackend", StandIn)
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)


@pytest.fixture
def queue(tmp_path):
    folder = QueueFolder(tmp_path / "a queue")
    folder.offer_problem(PROBLEM, {"files": {}, "options": BackendOptions()})
    return folder


def add_job(queue, script="", **options):
    arguments = {"probe": Probe("script", PROBE.source, script=script)}
    return queue.add_job(
        {"problem": PROBLEM, "options": BackendOptions(**options), "method": "probe", "arguments": arguments}
    )


def visit(root):
    said = []
    return worker.work(root, "", 0, said.append), "\n".join(said)


def halve(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize("name", ["typo/q", ".", "notes.txt", "~nobody-at-all/q"])
def test_a_folder_that_is_no_queue_is_refused_and_left_as_it_was(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    assert command.main([name, "--idle-seconds", "0", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "no_queue"
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_work_takes_the_searchs_address_and_a_unit_and_quotes_a_mistake_as_typed(queue, capsys):
    add_job(queue)
    assert command.main([f"queue://{queue.root}", "--idle-seconds", "0min", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["jobs"] == 1
    assert command.main([str(queue.root), "--Foo"]) == 2
    assert "--Foo" in capsys.readouterr().err


def test_backups_and_litter_are_no_problems_jobs_or_answers(queue):
    job = add_job(queue)
    for path in (queue.root / "problems" / PROBLEM, queue.root / "jobs" / job):
        for name in (f"{path.name}.bak", f"{path.name}.1", f"._{path.name}", f"{path.stem}.orig", "README"):
            shutil.copy(path, path.with_name(name))
    assert (queue.problems(), queue.jobs()) == ([PROBLEM], [job])
    assert visit(queue.root)[0].jobs == 1


def test_both_sides_name_a_copy_that_landed_inside_the_queue(queue, tmp_path):
    shutil.copytree(queue.root, tmp_path / "copy")
    (tmp_path / "copy").rename(queue.root / "copy")
    assert "copy is a queue inside" in visit(queue.root)[1]
    waiting = open_backend(f"queue://{queue.root}", BackendOptions(), say=stop_at)
    with closing(waiting), pytest.raises(Said, match="copy is a queue inside"):
        waiting.probe(PROBE)


def test_a_worker_says_what_was_not_copied_whole_and_why_a_job_failed(queue):
    halve(queue.root / "jobs" / add_job(queue))
    add_job(queue, "fail")
    said = visit(queue.root)[1]
    assert "not copied whole: 1" in said and "The judge is gone." in said


def test_a_worker_that_stays_writes_again_what_a_copy_has_damaged(queue, monkeypatch):
    monkeypatch.setattr(worker, "RECHECK_SECONDS", 0)
    job, staying = add_job(queue), worker.QueueWorker(queue.root, "", print)

    def settle():
        for _ in range(3):
            busy = staying._look()
            for thread in staying._threads:
                thread.join()
        assert not busy

    settle()
    for path in [*queue.root.glob("answers/*/*"), *queue.root.glob("devices/*")]:
        halve(path)
    settle()
    assert queue.device(PROBLEM) and list(queue.answers(job.partition(".")[0])) == [job]


def test_a_job_whose_flags_fail_here_stops_no_other(queue):
    queue.post_device(PROBLEM, INFO)
    add_job(queue, device="cuda:3")
    with pytest.raises(UsageError, match="no cuda:3"):
        visit(queue.root)
    add_job(queue)
    done, said = visit(queue.root)
    assert (done.jobs, done.left, said.count("no cuda:3")) == (1, 1, 1)


def test_a_problem_that_never_started_does_not_end_the_wait_for_anothers_jobs(queue):
    queue.post_device(PROBLEM, INFO)
    queue.offer_problem(digest("given up"), {"files": {}, "options": BackendOptions(device="cuda:3")})
    assert "no cuda:3" in visit(queue.root)[1]


def test_flags_that_failed_the_first_worker_can_be_corrected(tmp_path):
    def wait_with(device):
        with pytest.raises(Said):
            open_backend(f"queue://{tmp_path}", BackendOptions(device=device), stop_at).info()

    wait_with("cuda:3")
    with pytest.raises(UsageError, match="no cuda:3"):
        visit(tmp_path)
    wait_with("auto")
    assert "Working on" in visit(tmp_path)[1]


def test_doctor_says_what_it_waits_for_before_and_after_the_first_visit(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "SILENT_SECONDS", 0)
    workspace, root = Workspace(tmp_path), tmp_path / "a queue"
    settings = load_settings(workspace, {"backend": f"queue://{root}"})
    with pytest.raises(Said, match=r"first worker. Run `harness work '.*/a queue'`"):
        doctor.examine(workspace, settings, say=stop_at)
    visit(root)
    with pytest.raises(Said, match=r"No worker has answered yet.* at the Card"):
        doctor.examine(workspace, settings, say=stop_at)


def test_a_refused_replay_is_named_by_the_callers_path():
    class Refusing(StandIn):
        def evaluate(self, job):
            raise UsageError("bad_replay", f"Cannot replay {job.replay}.")

    service = Service(Refusing)
    service.open(to_json(BackendOptions()))
    answer = service.answer(
        "evaluate", {"job": to_json(Job(PROBE.source, replay="/home/a.pt")), "replay": ""}
    )
    assert (answer["message"], answer["usage"]) == ("Cannot replay /home/a.pt.", True)
