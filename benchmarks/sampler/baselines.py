"""The methods that ours is compared with. Each is a generator that makes one attempt per step.

The peers' own databases choose parents and context, at the defaults of the installed release. What a peer
does with a language or embedding model (novelty judging, meta notes) has no counterpart here, for any method.
"""

import itertools
import logging
import random
from collections.abc import Iterator

from benchmarks.sampler.proposer import Kernel, Proposer


def greedy(proposer: Proposer, seed: int) -> Iterator[Kernel]:
    """Keep or revert."""
    best = proposer.seed
    while True:
        child = proposer.propose(best)
        best = min(best, child, key=lambda kernel: kernel.score)
        yield child


def restarts(proposer: Proposer, seed: int, patience: int = 10) -> Iterator[Kernel]:
    """Greedy, until `patience` attempts in a row gain under 1%; then a rewrite. It sees the best so far."""
    best = current = proposer.seed
    dry = 0
    while True:
        restart = dry >= patience
        child = proposer.propose(current, "rewrite" if restart else "edit", [best])
        dry = 0 if child.score < current.score - 0.01 else dry + 1
        if restart and child.measured:
            current, dry = child, 0
        current = min(current, child, key=lambda kernel: kernel.score)
        best = min(best, child, key=lambda kernel: kernel.score)
        yield child


def openevolve(proposer: Proposer, seed: int) -> Iterator[Kernel]:
    """MAP-Elites over islands, called in the order that its controller calls it."""
    from openevolve.config import Config
    from openevolve.database import Program, ProgramDatabase

    logging.getLogger("openevolve").setLevel(logging.ERROR)
    config = Config()
    config.database.random_seed = seed
    database = ProgramDatabase(config.database)

    def program(kernel: Kernel, parent=None):
        return Program(
            id=kernel.id,
            code=kernel.text,
            parent_id=parent and parent.id,
            generation=parent.generation + 1 if parent else 0,
            metrics={"combined_score": kernel.speedup},
            metadata={"kernel": kernel.id},  # a migrant is a copy under another id
        )

    def kernel_of(stored) -> Kernel:
        return proposer.kernels[stored.metadata["kernel"]]

    database.add(program(proposer.seed))
    shown = config.prompt.num_top_programs + config.prompt.num_diverse_programs
    for iteration in itertools.count(1):
        island = (iteration - 1) % config.database.num_islands
        parent, inspirations = database.sample_from_island(island, config.prompt.num_diverse_programs)
        neighbours = [database.get(id) for id in database.islands[parent.metadata.get("island", island)]]
        top = sorted(map(kernel_of, filter(None, neighbours)), key=lambda k: (k.score, k.id))[:shown]
        child = proposer.propose(kernel_of(parent), "edit", [*top, *map(kernel_of, inspirations)])
        database.add(program(child, parent), iteration=iteration, target_island=island)
        database.increment_island_generation(island_idx=island)
        if database.should_migrate():
            database.migrate_programs()
        yield child


def shinka(proposer: Proposer, seed: int) -> Iterator[Kernel]:
    """Weighted parents on islands, with its default mix of diffs, full rewrites and crossovers."""
    import numpy
    from shinka.database import DatabaseConfig, Program, ProgramDatabase
    from shinka.defaults import default_patch_type_probs, default_patch_types

    logging.getLogger("shinka").setLevel(logging.ERROR)
    random.seed(seed)
    numpy.random.seed(seed)
    database = ProgramDatabase(DatabaseConfig(), embedding_model="")
    database._print_sampling_summary_helper = lambda *args, **kwargs: None  # a table per step

    def add(kernel: Kernel, generation: int, parent=None) -> None:
        program = Program(
            id=kernel.id,
            code=kernel.text,
            parent_id=parent and parent.id,
            generation=generation,
            combined_score=kernel.speedup,
            correct=kernel.measured is not None,
            complexity=len(kernel.text),
            public_metrics={"kernel": kernel.id},  # each island gets a copy of the seed under another id
        )
        database.add(program)

    def kernel_of(stored) -> Kernel:
        return proposer.kernels[stored.public_metrics["kernel"]]

    add(proposer.seed, 0)
    try:
        for generation in itertools.count(1):
            parent, archived, top, _ = database.sample_with_fix_mode(target_generation=generation)
            context = [kernel_of(stored) for stored in archived + top]
            mix = dict(zip(default_patch_types(), default_patch_type_probs(), strict=True))
            if not context:
                del mix["cross"]
            (patch,) = random.choices(list(mix), list(mix.values()))
            # Three of its five prompts for a full rewrite ask for another algorithm or structure.
            full = "rewrite" if random.random() < 3 / 5 else "edit"
            request = {"diff": "edit", "full": full, "cross": "cross"}[patch]
            child = proposer.propose(kernel_of(parent), request, context)
            add(child, generation, parent)
            yield child
    finally:
        database.close()
