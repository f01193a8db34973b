"""Kills a real search at a chosen moment, and finds out what that cost."""

import re
import signal
import subprocess
import time

import psutil

from tests.support.cli import CHEAP, harness_json, start, wait_for

RESULT_LINE = re.compile(r"(?m)^([0-9a-f]{8})  (\w+) ")


def scripted_search(workspace, url, *more, **options):
    return start(workspace, "search", *CHEAP, "--base-url", url, "--model", "scripted", *more, **options)


def kill_a_search(workspace, url, seconds, after="Limits:", number=signal.SIGKILL):
    """Returns what it had reported but the archive lacks, the processes that it left, and its status."""
    log = workspace.with_name(f"{workspace.name}.log")
    with log.open("w") as output:
        process = scripted_search(workspace, url, stdout=output, stderr=output)
    try:
        wait_for(lambda: after in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        time.sleep(seconds)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.wait(timeout=100)
    finally:
        process.kill()
    deadline = time.monotonic() + 30
    while (left := [member for member in family if _is_alive(member)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    stored = {row["id"][:8]: row["status"] for row in harness_json(workspace, "leaderboard", "--all")}
    reported = dict(RESULT_LINE.findall(log.read_text()))
    lost = [
        id for id, state in reported.items() if state != "pending" and stored.get(id, "pending") == "pending"
    ]
    return {"reported": len(reported), "lost": lost, "left": left, "status": process.returncode}


def fsck(workspace):
    """What git holds against the archive. An object that nothing points to is no damage."""
    command = ["git", "-C", workspace / "candidates" / "archive", "fsck", "--strict", "--no-dangling"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else ""


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
