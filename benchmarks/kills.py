"""Kills a search with SIGKILL at random moments, and counts what was lost or left behind.

    python -m benchmarks.kills [--kills 200]

The search is real, on the CPU, with a cheap test problem and a scripted model.
"""

import argparse
import random
import tempfile
from pathlib import Path

from tests.support.killing import fsck, kill_a_search
from tests.support.scripted_model import ScriptedModel, tinker


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    totals = {"kills": 0, "reported": 0, "lost": 0, "left": 0, "damaged": 0}
    with tempfile.TemporaryDirectory() as folder, ScriptedModel(tinker(options.seed)) as model:
        workspace = Path(folder) / "workspace"
        for _ in range(options.kills):
            # A fifth fall in start-up, the rest while candidates are proposed, evaluated and stored.
            after = "" if chance.random() < 0.2 else "agent 1:"
            outcome = kill_a_search(workspace, model.url, chance.uniform(0, 3), after)
            damage = fsck(workspace)
            totals["kills"] += 1
            totals["reported"] += outcome["reported"]
            totals["lost"] += len(outcome["lost"])
            totals["left"] += len(outcome["left"])
            totals["damaged"] += bool(damage)
            print(totals, *outcome["lost"], *outcome["left"], damage, flush=True)
    return int(totals["lost"] + totals["left"] + totals["damaged"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
