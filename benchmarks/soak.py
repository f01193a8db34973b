"""Runs a long search, and shows whether memory, open files and time per candidate stay flat.

    python -m benchmarks.soak [--candidates 2000]

The search is real, on the CPU, with a cheap test problem. The model is scripted: a tenth of its replies
are server faults, and a tenth of its kernels fail.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.cli import harness_json
from tests.support.killing import RESULT_LINE, fsck, scripted_search
from tests.support.scripted_model import (
    Request,
    ScriptedModel,
    Step,
    call,
    each_assignment,
    together,
    with_faults,
)

STRETCHES = 8
FAILURES = (
    "return (",
    "return data * 0",
    "raise ValueError",
    "import os; os._exit(1)",
    "import os; os.abort()",
)
RIGHT = "return torch.cat([rows.cumsum(1) for rows in data.split(1)]) + 0 * data + 0 * data"


def faulty_model() -> ScriptedModel:
    chance, serial = random.Random(0), itertools.count()

    def write(request: Request) -> Step:
        number, body = next(serial), chance.choice(FAILURES) if chance.random() < 0.1 else RIGHT
        text = f"import torch\n\n\ndef custom_kernel(data):\n    {body}  # {number}\n"
        naming = call("name_idea", name=f"idea-{number}", hypothesis=f"Variant{number}.")
        return together(
            *([naming] if "`name_idea`" in request.prompt else []),
            call("write_file", path="kernel.py", text=text),
            call("evaluate", note="Scripted."),
        )

    return ScriptedModel(with_faults(each_assignment(write, call("finish", note="Scripted.")), 0.1))


def sample(search: psutil.Process) -> tuple[float, ...]:
    """MB and open files of the supervisor, then MB of its direct children, then all its processes."""
    children = sum(child.memory_info().rss for child in search.children())
    return (
        search.memory_info().rss / 1e6,
        search.num_fds(),
        children / 1e6,
        len(search.children(recursive=True)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=2000)
    candidates = parser.parse_args().candidates
    stretch = max(1, candidates // STRETCHES)
    print("candidates  s each  CPU s each  supervisor MB  open files  evaluator MB  processes", flush=True)
    with tempfile.TemporaryDirectory() as folder, faulty_model() as model:
        workspace, log = Path(folder) / "workspace", Path(folder) / "log"
        limits = ["--max-candidates", candidates, "--max-tokens", 10**10, "--agents", 3, "--json"]
        with log.open("w") as output:
            process = scripted_search(workspace, model.url, *limits, stderr=output)
        search, samples = psutil.Process(process.pid), []
        done, clock, cpu = 0, time.monotonic(), 0.0
        while process.poll() is None:
            time.sleep(1)
            with contextlib.suppress(psutil.Error):
                samples.append(sample(search))
                used = sum(search.cpu_times()[:2])
            seen = len(dict(RESULT_LINE.findall(log.read_text())))
            if seen // stretch > done // stretch:
                each = (time.monotonic() - clock) / (seen - done), (used - cpu) / (seen - done)
                medians = (statistics.median(column) for column in zip(*samples, strict=True))
                row = "{:10} {:7.2f} {:11.3f} {:14.0f} {:11.0f} {:13.0f} {:10.0f}"
                print(row.format(seen, *each, *medians), flush=True)
                done, clock, cpu, samples = seen, time.monotonic(), used, []
        result = json.loads(process.communicate()[0])
        statuses = Counter(row["status"] for row in harness_json(workspace, "leaderboard", "--all"))
        print(f"stopped: {result['stopped']} {result.get('error', '')}")
        print(f"{dict(statuses)}, {model.count} model calls")
        return int(result["stopped"] != "max_candidates" or bool(fsck(workspace)))


if __name__ == "__main__":
    raise SystemExit(main())
