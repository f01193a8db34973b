"""How long an edit waits for its times, and how busy four agents keep the device.

    python -m benchmarks.evaluator.inner_loop one-case [--kernel FILE] [--case TEXT] [--device D]
    python -m benchmarks.evaluator.inner_loop four-agents [--kernel FILE] [--gpu-minutes M] [--device D]

The model is scripted: it answers at once, and changes only a comment.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from harness.archive import Archive
from harness.config import Settings
from harness.core.events import Assignment, Comparison, Measurement
from harness.core.sources import Source
from harness.lab import open_lab
from harness.workspace import Workspace
from tests.support.cli import ROOT, harness
from tests.support.scripted_model import ScriptedModel, call, together


def one_case(root: Path, kernel: Path, case: str, device: str) -> None:
    with open_lab(Workspace(root), Settings(device=device)) as lab:
        for state in ("unbuilt", "built", "built"):
            start = time.monotonic()
            status = lab.evaluate(Source.read(kernel), [case]).status
            print(f"One case, {state}, in a running process: {time.monotonic() - start:.1f} s ({status})")
    start = time.monotonic()
    harness(root, "evaluate", kernel, "--case", case, "--device", device)
    print(f"One case, built, as a fresh command: {time.monotonic() - start:.1f} s")


def four_agents(root: Path, kernel: Path, minutes: float, device: str) -> None:
    numbers = itertools.count()

    def answer(request):
        if any(message["role"] == "tool" for message in request.body["messages"]):
            return call("finish", note="Done.")
        number = next(numbers)
        return together(
            call("write_file", path="kernel.py", text=f"{kernel.read_text()}# edit {number}\n"),
            call("evaluate", note="Changes a comment."),
        )

    with ScriptedModel(answer) as model:
        flags = ("--base-url", model.url, "--model", "scripted", "--agents", 4, "--no-tune", "--no-compose")
        harness(root, "search", "--device", device, "--seed-kernel", kernel, "--gpu-minutes", minutes, *flags)
    with Archive(Workspace(root).candidates) as archive:
        history = archive.history()
        start = history.events(Assignment)[0].time
        uses = [(each.time, each.verdict.device_seconds) for each in history.events(Measurement)]
        uses += [(each.time, each.pairing.device_seconds) for each in history.events(Comparison)]
    busy, seconds = sum(used for end, used in uses if end > start), max(uses)[0] - start
    print(f"Four agents: the device was at work for {busy:.1f} of {seconds:.1f} s, {busy / seconds:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("one-case", "four-agents"))
    parser.add_argument("--kernel", type=Path, default=ROOT / "seed_kernels" / "blocked_triton.py")
    parser.add_argument("--case", default="40x352 dense")
    parser.add_argument("--gpu-minutes", type=float, default=1.4, help="of the search, with its seeds")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "one-case":
            one_case(Path(folder), given.kernel.resolve(), given.case, given.device)
        else:
            four_agents(Path(folder), given.kernel.resolve(), given.gpu_minutes, given.device)


if __name__ == "__main__":
    main()
