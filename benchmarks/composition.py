"""Times a workspace's fastest composition, in pairs, against the best of its parts on each shape.

python benchmarks/composition.py WORKSPACE
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from harness.config import Settings
from harness.lab.opening import open_lab
from harness.standings import shape_times
from harness.workspace import Workspace


def paired_us(pairing, cases):
    """The composition's time on these cases, and the part's."""
    columns = [pairing.cases.index(case) for case in cases]
    sides = (pairing.challenger_us, pairing.incumbent_us)
    return [geometric_mean(row[column] for row in rows for column in columns) for rows in sides]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    with open_lab(Workspace(parser.parse_args().workspace.resolve()), Settings()) as lab:
        whole = next((r for r in lab.records() if r.origin == "composer" and r.status == "ok"), None)
        if whole is None:
            raise SystemExit("This workspace has no composition that passed on this device.")
        shapes = shape_times(whole.cases)
        parts = {part: shape_times(lab.stored_record(part).cases) for part in whole.parents}
        best = {shape: min(parts, key=lambda part, shape=shape: parts[part][shape].us) for shape in shapes}
        print(f"{lab.ranking.device}, composition {whole.id[:8]}, microseconds per call\n")
        print("| shape | best part | its time | composition | ratio |\n|---|---|--:|--:|--:|")
        for part in dict.fromkeys(best.values()):
            won = {shape: time.cases for shape, time in shapes.items() if best[shape] == part}
            cases = tuple(case for cases in won.values() for case in cases)
            pairing = lab.backend.compare(lab.archive.source(whole.id), lab.archive.source(part), cases)
            if pairing.failure:
                raise SystemExit(pairing.failure.message)
            for shape, cases in won.items():
                ours, theirs = paired_us(pairing, cases)
                print(
                    f"| {shape} | {part[:8]} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
