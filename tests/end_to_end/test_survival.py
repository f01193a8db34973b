"""A real search, with a scripted model, meets what a night can bring."""

import json
import os
import pty
import signal

from tests.support.cli import CHEAP, finish, harness, harness_json, wait_for
from tests.support.killing import fsck, kill_a_search, scripted_search
from tests.support.scripted_model import ScriptedModel, fenced, tinker


def test_kills_and_interrupts_lose_nothing_and_leave_nothing(tmp_path):
    workspace = tmp_path / "workspace"
    moments = [
        ("Limits:", 0.3, signal.SIGKILL),
        ("  model ", 0.2, signal.SIGKILL),
        ("  model ", 0.1, signal.SIGTERM),
    ]
    with ScriptedModel(tinker()) as model:
        for after, seconds, number in moments:
            outcome = kill_a_search(workspace, model.url, seconds, after, number)
            assert (outcome["lost"], outcome["left"], fsck(workspace)) == ([], [], "")
        assert outcome["reported"] and outcome["status"] == 130
        before = harness_json(workspace, "status")
        limit = before["spent"]["candidates"] + 1
        resumed = harness_json(workspace, "search", "--resume", "--max-candidates", limit)
    assert (resumed["run"], resumed["evaluated"]) == (before["run"], limit)
    assert resumed["tokens"] > before["spent"]["tokens"]
    assert "pending" not in [row["status"] for row in harness_json(workspace, "leaderboard", "--all")]


def test_a_running_search_is_read_steered_and_stopped_after_its_terminal_has_closed(tmp_path):
    near, far = pty.openpty()
    with ScriptedModel(tinker()) as model:
        process = scripted_search(tmp_path, model.url, "--json", stderr=far, env={"TERM": "xterm"})
        try:
            os.close(far)
            screen = b""
            while b"left." not in screen:  # the live view's last line
                screen += os.read(near, 65536)
            os.close(near)
            process.send_signal(signal.SIGHUP)

            refusal = harness(tmp_path, "search", *CHEAP, status=1).stderr
            assert f"process {process.pid}" in refusal
            harness(tmp_path, "steer", "Try a ladder of pairs.")
            wait_for(
                lambda: any("Try a ladder of pairs." in request.prompt for request in list(model.requests))
            )
            assert harness_json(tmp_path, "status")["running"]
            assert harness_json(tmp_path, "stop")["stopped"]
            assert json.loads(finish(process).stdout)["stopped"] == "stop"
        finally:
            process.kill()
    assert not harness_json(tmp_path, "status")["running"]


def test_each_failure_gets_its_record_and_the_search_goes_on(tmp_path):
    bodies = {
        "build_error": "return (",
        "crash": "import os; os._exit(3)",
        "timeout": "while True: pass",
        "wrong": "return data * 0",
        "ok": "return data.cumsum(1)",
    }
    replies = iter(fenced(f"def custom_kernel(data):\n    {body}") for body in bodies.values())
    with ScriptedModel(lambda request: next(replies)) as model:
        flags = ["--agents", 1, "--no-tune", "--no-compose", "--build-timeout", 8, "--max-candidates", 5]
        finish(scripted_search(tmp_path, model.url, *flags))
    rows = [row for row in harness_json(tmp_path, "leaderboard", "--all") if row["origin"] == "model"]
    assert [row["status"] for row in sorted(rows, key=lambda row: row["time"])] == list(bodies)
