"""A search that is left alone: the real command and evaluator on the CPU, with a scripted model."""

import contextlib
import fcntl
import json
import os
import pty
import shlex
import signal
import sys
import termios
from pathlib import Path

import psutil

from harness.local_state import LocalState
from harness.workspace import Workspace
from tests.support.cli import CHEAP, finish, harness, harness_json, start, wait_for
from tests.support.killing import scripted_search
from tests.support.scripted_model import BAD_KEY, ScriptedModel, call, say, tinker

# It also shows where it runs, and that the search has let go of the workspace by then.
HOOK = "cat >> ended.jsonl; flock -n candidates/.state/search.lock echo the lock is free"
QUIET = ("--agents", 1, "--no-tune", "--no-compose")


def ready_then(script):
    return lambda request: (
        call("ready", word="ok") if '"ready"' in json.dumps(request.body) else script(request)
    )


def endings(workspace):
    path = workspace / "ended.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines()] if text.endswith("\n") else []


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_detached_search_outlives_its_terminal_and_its_command_runs_once_after_stop(tmp_path):
    near, far = pty.openpty()
    terminal = {
        "stdin": far,
        "stderr": far,
        "start_new_session": True,
        "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    }
    with ScriptedModel(ready_then(tinker())) as model:
        flags = [*QUIET, "--detach", "--on-end", HOOK, "--hours", "4m", "--json"]
        command = scripted_search(tmp_path, model.url, *flags, **terminal)
        os.close(far)
        started = json.loads(finish(command).stdout)  # this also waits until nothing holds its stdout
        search = psutil.Process(started["pid"])
        try:
            screen = os.read(near, 65536).decode()
            assert "called the tool" in screen and "Limits: 4 min" in screen
            assert search.terminal() is None and os.getsid(search.pid) == search.pid
            os.close(near)
            before = model.count
            wait_for(lambda: model.count > before + 3)
            status = harness_json(tmp_path, "status")
            assert (status["running"], status["pid"], status["run"]) == (True, search.pid, started["run"])
            assert status["per_assignment"]["tokens"] == 3300 and not endings(tmp_path)

            second = harness_json(tmp_path, "search", "--detach", "--on-end", HOOK, status=1)
            assert second["error"]["code"] == "already_running"
            assert harness_json(tmp_path, "stop")["stopped"]
            wait_for(lambda: has_ended(search))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                search.kill()
    (ended,) = endings(tmp_path)
    assert (ended["stopped"], ended["run"]) == ("stop", started["run"])
    output = (tmp_path / "logs" / started["run"] / "output.log").read_text()
    assert "Limits: 4 min" in output and "  model " in output and "the lock is free" in output

    made = min(
        (row for row in harness_json(tmp_path, "leaderboard", "--all") if row["origin"] == "model"),
        key=lambda row: row["time"],
    )
    log = harness(tmp_path, "log", made["id"]).stdout
    steps = ["\nbrief\n", "\ncall search_files\n", "\nresult of evaluate\n", "<- this one", "3,300 tokens"]
    assert sorted(steps, key=log.index) == steps


def test_the_command_runs_once_after_a_limit_even_if_it_searches_again_and_fails(tmp_path):
    again = f"{shlex.quote(sys.executable)} -m harness search --resume --json > resumed.json"
    flags = ["--max-candidates", 0, "--on-end", f"{HOOK}; test -e resumed.json || {again}; exit 7", "--json"]
    done = harness(tmp_path, "search", *CHEAP, *flags)
    assert endings(tmp_path) == [json.loads(done.stdout)]
    assert endings(tmp_path)[0]["stopped"] == "max_candidates"
    assert json.loads((tmp_path / "resumed.json").read_text())["run"] == endings(tmp_path)[0]["run"]
    assert "the lock is free" in done.stderr and "status 7" in done.stderr


def test_a_refused_search_leaves_the_flags_of_the_last_one(tmp_path):
    LocalState(Workspace(tmp_path)).write("flags", {"hours": 3})
    harness(tmp_path, "search", *CHEAP, "--case", "no such case", status=2)
    assert LocalState(Workspace(tmp_path)).read("flags") == {"hours": 3}


def test_the_command_runs_once_after_an_error_and_once_after_a_kill(tmp_path):
    with ScriptedModel(lambda request: BAD_KEY) as model:
        done = finish(scripted_search(tmp_path, model.url, *QUIET, "--on-end", HOOK, "--json"), status=1)
        assert endings(tmp_path) == [json.loads(done.stdout)]
    with ScriptedModel(lambda request: say("Later.", delay=200)) as model:
        process = start(tmp_path, "search", "--resume", "--base-url", model.url)
        try:
            wait_for(lambda: model.count)
        finally:
            process.kill()
        finish(process, -signal.SIGKILL)
    wait_for(lambda: len(endings(tmp_path)) == 2)
    assert [ended["stopped"] for ended in endings(tmp_path)] == ["error", "killed"]


def test_detach_keeps_the_terminal_for_a_bad_key(tmp_path):
    with ScriptedModel(lambda request: BAD_KEY) as model:
        done = finish(scripted_search(tmp_path, model.url, "--detach", "--on-end", HOOK, "--json"), status=1)
    assert (
        "OPENAI_API_KEY" in json.loads(done.stdout)["error"]["message"] and done.stderr.count("error:") == 1
    )
    status = harness_json(tmp_path, "status")
    assert (model.count, status["running"], status["run"], endings(tmp_path)) == (1, False, None, [])


def test_detach_keeps_the_exit_status_of_a_bad_argument(tmp_path):
    error = harness_json(tmp_path, "search", "--detach", "--seed-kernel", "missing.py", status=2)["error"]
    assert error["code"] == "not_found"


def test_an_interrupt_before_it_lets_go_leaves_no_search(tmp_path):
    with ScriptedModel(lambda request: say("Later.", delay=200)) as model:
        process = scripted_search(tmp_path, model.url, "--detach")
        try:
            wait_for(lambda: model.count)
            (fork,) = psutil.Process(process.pid).children()
        finally:
            process.send_signal(signal.SIGTERM)
        assert finish(process, status=130).stderr == "error: Interrupted.\n"
    assert has_ended(fork)


def test_detach_does_not_wait_for_a_queues_first_worker(tmp_path):
    flags = ["--backend", f"queue://{tmp_path}/q", "--detach", "--on-end", HOOK]
    started = harness_json(tmp_path, "search", *CHEAP, *flags)
    search = psutil.Process(started["pid"])
    try:
        assert "Waiting for a first worker" in Path(started["output"]).read_text()
        assert harness_json(tmp_path, "status")["pid"] == search.pid and not endings(tmp_path)
        search.terminate()
        assert wait_for(lambda: endings(tmp_path)) == [{"stopped": "interrupted"}]
        wait_for(lambda: has_ended(search))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            search.kill()
