"""A search and a worker, each a real process, with a folder that is copied between them."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.archive import Archive
from harness.core.codec import to_json
from harness.core.events import Comparison, Measurement
from harness.core.probes import Findings, Probe
from harness.core.sources import Source
from harness.evaluate.backends import open_backend
from harness.evaluate.backends.queue.folder import QueueFolder, key_of
from harness.evaluate.protocol import BackendOptions, Job
from tests.support.cli import CHEAP, CHEAP_PROBLEM, ROOT, finish, harness, harness_json, start, wait_for
from tests.support.scripted_model import ScriptedModel, call

# As on a GPU node: the search's libraries cannot be imported.
BARE = """
import importlib.machinery, sys
sys.modules.update(dict.fromkeys(["typer", "click", "rich", "pydantic", "git", "openai", "psutil"]))

class WithoutInstalledYaml:
    def find_spec(name, path, target=None):
        if name == "yaml":
            brought = [folder for folder in sys.path if "kernel-harness-run-" in folder]
            return importlib.machinery.PathFinder.find_spec(name, brought) or 1 / 0

sys.meta_path.insert(0, WithoutInstalledYaml)
from harness.__main__ import main
main()
"""


def kernel(seconds, body=""):
    return (
        f"import time\n\n\ndef custom_kernel(data):\n    {body or 'pass'}\n"
        f"    time.sleep({seconds})\n    return data.cumsum(dim=1)\n"
    )


def copy(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))


def start_worker(folder, idle_seconds=0):
    command = [sys.executable, "-c", BARE, "work", str(folder), "--idle-seconds", str(idle_seconds), "--json"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def open_jobs(root):
    folder = QueueFolder(root)
    return [job for job in folder.jobs() if not folder.is_taken(job)]


def visit(here, there):
    copy(here, there)
    done = json.loads(finish(start_worker(there)).stdout)
    copy(there, here)
    return done["jobs"]


def test_a_search_runs_through_a_copied_folder_and_survives_a_killed_worker(tmp_path):
    here, there, workspace = tmp_path / "here", tmp_path / "there", tmp_path / "workspace"
    (tmp_path / "seed.py").write_text(kernel(0.004))
    steps = [
        call("write_file", path="kernel.py", text=kernel(0.001)),
        call("name_idea", name="shorter-sleep", hypothesis="It sleeps less."),
        call("evaluate", note="Sleeps less."),
        call("finish", note="Done."),
    ]
    with ScriptedModel(steps) as model:
        flags = ("--seed-kernel", tmp_path / "seed.py", "--agents", 1, "--max-candidates", 1, "--no-tune")
        server = ("--base-url", model.url, "--model", "scripted", "--backend", f"queue://{here}")
        search = start(workspace, "search", *CHEAP, *flags, *server, "--json")
        try:
            wait_for(lambda: QueueFolder(here).problems())
            assert visit(here, there) == 0  # it only names its device
            wait_for(lambda: len(open_jobs(here)) == 2)

            copy(here, there)
            worker = start_worker(there)
            wait_for(lambda: list(there.glob("locks/*")))
            worker.send_signal(signal.SIGKILL)
            worker.communicate()
            damaged = there / "jobs" / open_jobs(here)[0]
            damaged.write_bytes(damaged.read_bytes()[:50])
            copy(there, here)  # half a job now lies on both sides
            wait_for(lambda: QueueFolder(here).request(damaged.name))

            while search.poll() is None:
                wait_for(lambda: search.poll() is not None or open_jobs(here))
                if search.poll() is None:
                    visit(here, there)
                    copy(there, here)
            summary = json.loads(finish(search).stdout)
        finally:
            search.kill()
    assert (summary["stopped"], summary["evaluated"]) == ("max_candidates", 1)
    with Archive(workspace / "candidates") as archive:
        history = archive.history()
        measured = [(each.source, each.verdict.verified) for each in history.events(Measurement)]
        assert len(measured) == len(set(measured))
        assert (Source({"kernel.py": kernel(0.001)}).id, False) in measured
        assert {each.verdict.status for each in history.events(Measurement)} == {"ok"}


def test_one_visit_also_pairs_and_verifies_a_contender_and_checks_the_machine_after_a_crash(tmp_path):
    here, there, workspace = tmp_path / "here", tmp_path / "there", tmp_path / "workspace"
    for name, text in {"slow": kernel(0.004), "fast": kernel(0.0005), "crash": kernel(0, "1 / 0")}.items():
        (tmp_path / f"{name}.py").write_text(text)
    flags = (*CHEAP, "--backend", f"queue://{here}", "--json")
    worker = start_worker(here, idle_seconds=600)  # on a shared folder at first
    try:
        assert json.loads(harness(workspace, "submit", tmp_path / "slow.py", *flags).stdout)["verified"]
    finally:
        worker.terminate()
        finish(worker, status=130)
    fast, crash = (start(workspace, "submit", tmp_path / name, *flags) for name in ("fast.py", "crash.py"))
    try:
        wait_for(lambda: len(open_jobs(here)) == 2)
        assert visit(here, there) == 5
        record = json.loads(finish(fast).stdout)
        assert json.loads(finish(crash, status=1).stdout)["status"] == "crash"
    finally:
        fast.kill()
        crash.kill()
    assert record["verified"] and harness_json(workspace, "leaderboard")[0]["id"] == record["id"]
    with Archive(workspace / "candidates") as archive:
        assert [each.gain for each in archive.history().events(Comparison)] == [True]
    assert not open_jobs(here)


def test_stop_ends_a_search_that_no_worker_has_visited(tmp_path):
    search = start(tmp_path, "search", *CHEAP, "--backend", f"queue://{tmp_path}/q")
    wait_for(lambda: list(tmp_path.glob("q/problems/*")))
    harness(tmp_path, "stop")
    assert "harness work" in finish(search, status=1).stderr


@pytest.mark.parametrize("seed", range(3))
def test_every_question_gets_one_answer_of_its_own_however_the_files_are_copied(tmp_path, seed):
    """Here the worker is a loop that does jobs twice, and the copies are cut short at random."""
    here, there, chance = tmp_path / "here", QueueFolder(tmp_path / "there"), random.Random(seed)
    there.create()
    backend = open_backend(f"queue://{here}", BackendOptions(problem=str(CHEAP_PROBLEM)))
    scripts = ["a", "a", "a", "b", "c"]
    done = threading.Event()

    def copy_badly(source, target):
        for path in filter(lambda path: path.is_file() and path.name[0] != ".", list(source.rglob("*"))):
            data, copied = path.read_bytes(), target / path.relative_to(source)
            copied.parent.mkdir(exist_ok=True)
            if chance.random() < 0.8:
                copied.write_bytes(data[: len(data) // 2] if chance.random() < 0.1 else data)

    def work():
        while not done.wait(0.25):
            copy_badly(here, there.root)
            for job in there.jobs():
                if (request := there.request(job)) and not there.is_taken(job):
                    text = f"{request['arguments']['probe']['script']} {job}"
                    there.post_answer(job, {"result": to_json(Findings(text))})
            copy_badly(there.root, here)

    source = Source({"kernel.py": ""})
    with ThreadPoolExecutor(8) as pool, closing(backend):
        working = pool.submit(work)
        try:
            texts = list(
                pool.map(lambda script: backend.probe(Probe("script", source, script=script)).text, scripts)
            )
        finally:
            done.set()
        working.result()
    assert [text.split()[0] for text in texts] == scripts
    assert len(set(texts)) == len(scripts)


def test_only_what_changes_a_verdict_changes_a_jobs_key():
    def key(**details):
        return key_of({"method": "evaluate", "arguments": {"job": Job(Source({"kernel.py": ""}), **details)}})

    assert key() == key(parent="ab", leader_us={"a": 1.0}, failure_dir="/logs", diagnose=True)
    assert len({key(), key(verify=True), key(cases=("a",))}) == 3


@pytest.mark.parametrize("flags", [(), ("q", "--device", "tpu"), ("q", "--idle-seconds", "-1")])
def test_bad_arguments_are_named(tmp_path, flags):
    assert harness_json(tmp_path, "work", *flags, status=2)["error"]["code"] == "usage"
