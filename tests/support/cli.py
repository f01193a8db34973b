"""Runs the real command, in a real process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CHEAP_PROBLEM = ROOT / "tests" / "support" / "cheap_problem"
CHEAP = ("--device", "cpu", "--problem", CHEAP_PROBLEM)


def start(workspace, *arguments, env=None, module="harness", **options):
    command = [sys.executable, "-m", module, "-C", workspace, *arguments]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
    return subprocess.Popen(
        list(map(str, command)), env={**os.environ, "PYTHONPATH": path, **(env or {})}, text=True, **options
    )


def finish(process, status=0):
    """Waits for the command, and checks its exit status. No command ever shows a traceback of its own."""
    try:
        out, err = process.communicate(timeout=280)
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    assert 'harness/cli/__init__.py", line' not in (err or ""), err
    return subprocess.CompletedProcess(process.args, status, out, err)


def harness(workspace, *arguments, status=0, env=None):
    return finish(start(workspace, *arguments, env=env), status)


def harness_json(workspace, *arguments, status=0, env=None):
    return json.loads(harness(workspace, *arguments, "--json", status=status, env=env).stdout)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value
