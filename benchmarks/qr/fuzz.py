"""Breeds structured matrices towards a kernel's limits, and prints the worst that it finds.

python -m benchmarks.qr.fuzz --seconds 60 [--kernel FOLDER] [--timed-shapes]
"""

import argparse
import json
import random
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks.qr.seeds import HOPPER, TIMED_BATCHES, kernel_of
from harness.problems.qr_v2.residuals import fast_shares
from tests.support.problems.recipes import BASES, DIALS_PER_WORD, JOINS, STEPS, cook

SIZES = (3, 32, 100, 129, 176, 256, 352, 448, 476, 512, 576, 768, 1024, 1536, 2048, 4096)
LIMITS = ("residual", "orthogonality")
MOST_WORDS = 9
FRESH_SHARE = 0.3  # of the batches, which have no parent


@dataclass(frozen=True)
class Find:
    share: float
    limit: str
    n: int
    words: list[str]
    dials: list[list[float]]


def random_phrase(dice, names):
    """Words with their dials: one step, or a join and its base."""
    words = [dice.choice(list(names))]
    words += [dice.choice(list(BASES))] * (words[0] in JOINS)
    return [(word, [dice.random() for _ in range(DIALS_PER_WORD)]) for word in words]


def phrases_of(find):
    phrases = []
    for word in zip(find.words, find.dials, strict=True):
        if phrases and word[0] in BASES:
            phrases[-1].append(word)
        else:
            phrases.append([word])
    return phrases


def breed(dice, parent):
    """The words and dials of a child, and how far its matrices may turn the dials."""
    steps = [*STEPS, *JOINS, *JOINS]
    if parent is None:
        phrases = [
            random_phrase(dice, BASES),
            *(random_phrase(dice, steps) for _ in range(dice.randrange(4))),
        ]
        return [word for phrase in phrases for word in phrase], 1.0
    phrases, change = phrases_of(parent), dice.random()
    if change < 0.35 and len(parent.words) + 2 <= MOST_WORDS:
        phrases.insert(dice.randint(1, len(phrases)), random_phrase(dice, steps))
    elif change < 0.5 and len(phrases) > 1:
        del phrases[dice.randrange(1, len(phrases))]
    elif change < 0.65:
        place = dice.randrange(len(phrases))
        phrases[place] = random_phrase(dice, steps if place else BASES)
    return [word for phrase in phrases for word in phrase], dice.choice((0.01, 0.05, 0.3))


def try_batch(kernel, recipe, spread, count, n, device):
    """The worst of the matrices for each limit."""
    words, centre = zip(*recipe, strict=True)
    centre = torch.tensor(centre, device=device).expand(count, -1, -1)
    dials = centre + spread * torch.randn_like(centre)
    dials = 1 - (dials % 2 - 1).abs()  # reflected at both ends
    a = cook(words, dials, n)
    worst = fast_shares(a, *kernel(a)).nan_to_num(torch.inf).max(dim=0)
    found = zip(worst.values.tolist(), LIMITS, dials[worst.indices].tolist(), strict=True)
    return [Find(share, limit, n, list(words), own) for share, limit, own in found]


def search(kernel, seconds, batches, seed, device, starts=()):
    """Keeps the worst find for each limit, size and base, so that no one weakness draws all the effort.

    `batches` gives the batch for each n.
    """
    dice, worst, matrices = random.Random(seed), {}, 0
    torch.manual_seed(seed)
    for n, count in batches.items():
        kernel(torch.eye(n, device=device).repeat(count, 1, 1))  # builds it
    waiting, end = [start for start in starts if start.n in batches], time.monotonic() + seconds
    while time.monotonic() < end:
        if waiting:
            start = waiting.pop()
            recipe, spread, n = list(zip(start.words, start.dials, strict=True)), 0.002, start.n
        else:
            rivals = dice.sample(list(worst.values()), min(len(worst), 12))
            parent = max(rivals, key=lambda find: find.share, default=None)
            parent = None if dice.random() < FRESH_SHARE else parent
            n = parent.n if parent and dice.random() < 0.7 else dice.choice(list(batches))
            recipe, spread = breed(dice, parent)
        matrices += batches[n]
        for find in try_batch(kernel, recipe, spread, batches[n], n, device):
            niche = find.limit, n, find.words[0]
            worst[niche] = max(find, worst.get(niche, find), key=lambda each: each.share)
    return matrices, sorted(worst.values(), key=lambda find: -find.share)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", type=Path, default=HOPPER, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--timed-shapes", action="store_true", help="the timed batches and sizes instead")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--save", type=Path, help="write the finds to this file")
    parser.add_argument("--start", type=Path, help="begin with the finds in this file")
    arguments = parser.parse_args()
    starts = [Find(**find) for find in json.loads(arguments.start.read_text())] if arguments.start else []
    batches = {n: max(1, min(256, 2**23 // n**2)) for n in arguments.sizes}
    kernel, batches = kernel_of(arguments.kernel), TIMED_BATCHES if arguments.timed_shapes else batches
    matrices, finds = search(kernel, arguments.seconds, batches, arguments.seed, arguments.device, starts)
    if arguments.save:
        arguments.save.write_text(json.dumps([asdict(find) for find in finds]))
    print(f"The largest share of each limit at each size, in {matrices:,} matrices")
    for limit in LIMITS:
        for find in sorted({f.n: f for f in reversed(finds) if f.limit == limit}.values(), key=lambda f: f.n):
            print(f"  {find.share:5.2f}  {limit:13}  {find.n:4}  {' '.join(find.words)}")
    raise SystemExit(any(find.share >= 1 for find in finds))


if __name__ == "__main__":
    main()
