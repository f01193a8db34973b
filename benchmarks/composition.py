"""Times a workspace's fastest composition against the best of its parts on each shape.

python benchmarks/composition.py WORKSPACE [--one-process 40x352x352 ...]

By default each side has workers of its own, as in any paired measurement. Where launches take most of a call,
workers that run the same code can differ by a tenth. --one-process times such QR shapes within one worker.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from harness.config import Settings
from harness.lab.opening import open_lab
from harness.standings import shape_times
from harness.workspace import Workspace

HEAD = "| shape | best part | its time | composition | ratio |\n|---|---|--:|--:|--:|"
IN_ONE_PROCESS = """
import random, statistics, time, torch, kernel
parts = {{load.__name__[-8:]: load() for load in kernel.ROUTES.values()}}
for shape in {shapes}:
    a = torch.randn(*map(int, shape.split("x")), device={device!r})
    times = {{function: [] for function in (kernel.custom_kernel, *parts.values())}}
    for _ in range(60):
        for function in random.sample(list(times), len(times)):
            start = time.perf_counter()
            for _ in range(10):
                outputs = function(a)
            outputs[1][0, 0].item()
            times[function].append((time.perf_counter() - start) * 1e5)
    ours = statistics.median(times[kernel.custom_kernel])
    theirs, name = min((statistics.median(times[part]), name) for name, part in parts.items())
    print(f"| {{shape}} | {{name}} | {{theirs:,.1f}} | {{ours:,.1f}} | {{ours / theirs:.3f}} |")
"""


def paired_us(pairing, cases):
    """The composition's time on these cases, and the part's."""
    columns = [pairing.cases.index(case) for case in cases]
    sides = (pairing.challenger_us, pairing.incumbent_us)
    return [geometric_mean(row[column] for row in rows for column in columns) for rows in sides]


def print_pairings(lab, whole):
    shapes = shape_times(whole.cases)
    parts = {part: shape_times(lab.stored_record(part).cases) for part in whole.parents}
    best = {shape: min(parts, key=lambda part, shape=shape: parts[part][shape].us) for shape in shapes}
    for part in dict.fromkeys(best.values()):
        won = {shape: time.cases for shape, time in shapes.items() if best[shape] == part}
        cases = tuple(case for cases in won.values() for case in cases)
        pairing = lab.backend.compare(lab.archive.source(whole.id), lab.archive.source(part), cases)
        if pairing.failure:
            raise SystemExit(pairing.failure.message)
        for shape, cases in won.items():
            ours, theirs = paired_us(pairing, cases)
            print(f"| {shape} | {part[:8]} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--one-process", nargs="+", metavar="SHAPE")
    arguments = parser.parse_args()
    with open_lab(Workspace(arguments.workspace.resolve()), Settings()) as lab:
        whole = next((r for r in lab.records() if r.origin == "composer" and r.status == "ok"), None)
        if whole is None:
            raise SystemExit("This workspace has no composition that passed on this device.")
        print(f"{lab.ranking.device}, composition {whole.id[:8]}, microseconds per call\n\n{HEAD}")
        if arguments.one_process:
            script = IN_ONE_PROCESS.format(shapes=arguments.one_process, device=lab.ranking.device_type)
            print(lab.backend.run_script(lab.archive.source(whole.id), script))
        else:
            print_pairings(lab, whole)


if __name__ == "__main__":
    main()
