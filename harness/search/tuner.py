"""Sweeps the `# tune:` constants of the candidates that matter, with no model call.

All that it knows is in the archive, so a tuning goes on where a killed search left it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.events import Assignment, AssignmentEnd, Attempt
from harness.proposing import Desk, Evidence
from harness.records import Record
from harness.search.tunables import Setting, Space, find_tunables
from harness.sources import Source
from harness.standings import shape_winners

if TYPE_CHECKING:
    from harness.search.trials import Step, Tuning

TRIALS_PER_BURST = 6
TRIALS_PER_TUNABLE = 4
MOST_TRIALS = 48
MOST_SHAPE_WINNERS = 4
# Assignments that stored nothing, as when each was interrupted, after which a candidate is left alone.
MOST_BARREN = 3
PROMISING_WITHIN = 4.0  # times the score of the best candidate that has constants
MOST_IDEAS = 12
REWRITTEN_SHARE = 0.2  # of the lines, after which an ancestor's tuning no longer holds
MOST_ANCESTORS = 200
CACHED_SOURCES = 64

# These two are stored in the archive and read back from it.
FINISHED = "Tuning finished."
ON_REQUEST = "A whole tuning was asked for."


@dataclass(frozen=True)
class _Plan:
    free: tuple[int, ...]  # the tunables to sweep
    hints: tuple[Setting, ...]  # to try first
    trials: int


class _Past:
    """The tuner's earlier work in one ranking, by root: the candidate whose variants were tried."""

    def __init__(self, evidence: Evidence) -> None:
        self._history, self._ranking = evidence.history, evidence.ranking.name
        roots = {
            assignment.id: self.root(assignment.parents[0])
            for assignment in self._history.events(Assignment)
            if assignment.proposer == Tuner.name
            and assignment.parents
            and assignment.ranking.name == self._ranking
        }
        self.trials: dict[str, dict[str, None]] = defaultdict(dict)  # sources, oldest first
        fruitful = set()
        for attempt in self._history.events(Attempt):
            if (root := roots.get(attempt.assignment)) and attempt.source not in self.trials[root]:
                self.trials[root][attempt.source] = None
                fruitful.add(attempt.assignment)
        ends = self._history.events(AssignmentEnd)
        self.closed = {roots.get(end.assignment) for end in ends if end.note.startswith(FINISHED)}
        barren = Counter(root for assignment, root in roots.items() if assignment not in fruitful)
        self.closed |= {root for root, count in barren.items() if count >= MOST_BARREN}

    def record(self, source: str) -> Record | None:
        return self._history.record(self._ranking, source)

    def root(self, source: str) -> str:
        """A trial's one parent is its root."""
        record = self.record(source)
        return record.parents[0] if record and record.origin == "tuner" and record.parents else source

    def variants(self, root: str) -> list[Record]:
        return list(filter(None, map(self.record, dict.fromkeys([root, *self.trials.get(root, ())]))))

    def tuned_ancestor(self, source: str) -> str | None:
        """The nearest ancestor that was tuned, or is itself a trial."""
        queue, seen = deque([source]), {source}
        while queue and len(seen) <= MOST_ANCESTORS:
            record = self.record(queue.popleft())
            for parent in record.parents if record else ():
                if parent not in seen:
                    if self.trials.get(self.root(parent)):
                        return parent
                    seen.add(parent)
                    queue.append(parent)
        return None


class Tuner:
    name = "tuner"

    def __init__(self, seed: int, cases: Sequence[str] = ()) -> None:
        """With `cases`, only the timed cases whose names hold one of those texts count."""
        self._seed = seed
        self._cases = tuple(cases)
        self._spaces: dict[str, Space] = {}
        self._settings: dict[tuple[str, str], Setting | None] = {}

    def next_assignment(self, evidence: Evidence) -> Assignment | None:
        past = _Past(evidence)
        for record, why in self._worth_tuning(evidence, past):
            root = past.record(past.root(record.id))
            if root and root.status == "ok" and root.id not in past.closed:
                plan = self._plan(root.id, evidence, past)
                if plan.trials:
                    return self._assignment(root.id, evidence, f"It has constants to tune, and {why}.")
        return None

    def assignment_for(self, source_id: str, evidence: Evidence) -> Assignment:
        space = self._space(source_id, evidence)
        if not space.tunables:
            remedy = " ".join(space.complaints[:5]) or "Mark one like this: WIDTH = 32  # tune: 16, 32, 64"
            raise UsageError("nothing_to_tune", f"{source_id[:8]} has no constant to tune. {remedy}")
        return self._assignment(source_id, evidence, ON_REQUEST)

    def work(self, assignment: Assignment, desk: Desk) -> str:
        evidence = desk.evidence()
        past = _Past(evidence)
        root = past.root(assignment.parents[0])
        space = self._space(root, evidence)
        for complaint in space.complaints:
            desk.say(f"Ignoring {complaint}")
        start = past.record(root)
        if start is None or start.status != "ok":
            start = desk.submit(space.source, parents=start.parents if start else (), note="Before tuning.")
        if start.status != "ok":
            return f"{root[:8]} cannot be tuned, since it ends as {start.status}: {start.message}"

        records = {space.start: start} | self._variants(root, evidence, past)
        if assignment.reason == ON_REQUEST:
            count = len(space.tunables)
            plan = _Plan(tuple(range(count)), self._plan(root, evidence, past).hints, _trials_for(count))
            left = burst = plan.trials
        else:
            plan = self._plan(root, evidence, past)
            left, burst = plan.trials - (len(records) - 1), TRIALS_PER_BURST
        bench = _Bench(space, records, assignment, desk, self._seed)
        finished = bench.explore(plan, min(left, burst)) or left <= burst
        bench.submit(bench.tuning.best_trial())
        if finished:
            bench.evaluate_shape_winners()
        ignored = [f"Ignored {complaint}" for complaint in space.complaints[:5]]
        return " ".join([FINISHED] * finished + [bench.tuning.outcome(), *ignored])

    def _worth_tuning(self, evidence: Evidence, past: _Past) -> Iterator[tuple[Record, str]]:
        """Most valuable first. A composition is tuned through its parts."""
        records = evidence.history.records(evidence.ranking.name)
        records = [record for record in records if record.status == "ok" and record.origin != "composer"]
        wanted = [(record, "it is the fastest single kernel") for record in records[:1]]
        wanted += [(record, f"it wins {shape}") for shape, record in sorted(shape_winners(records).items())]
        retired = {idea.name for idea in evidence.ideas if idea.state == "retired"}
        best = {record.idea: record for record in reversed(records) if record.idea not in retired}
        # The beam goes first, since the sampler is about to judge it.
        beam = {idea.name for idea in evidence.ideas if idea.state in ("trial", "active")}
        ideas = sorted(best.values(), key=lambda record: (record.idea not in beam, record.score_us))
        hopefuls = [(record, f"it is the best of {record.idea}") for record in ideas[:MOST_IDEAS]]
        tunable = [r for r, _ in wanted + hopefuls if self._space(past.root(r.id), evidence).tunables]
        limit = PROMISING_WITHIN * min((record.score_us or 0.0 for record in tunable), default=0.0)
        yield from wanted
        yield from ((record, why) for record, why in hopefuls if (record.score_us or 0.0) <= limit)

    def _plan(self, root: str, evidence: Evidence, past: _Past) -> _Plan:
        """After a small edit to a tuned kernel, only new constants are swept."""
        space = self._space(root, evidence)
        free = tuple(range(len(space.tunables)))
        if not free or (ancestor := past.tuned_ancestor(root)) is None:
            return _Plan(free, (), _trials_for(len(free)))
        old_root = past.root(ancestor)
        old, variants = self._space(old_root, evidence), self._variants(old_root, evidence, past)
        if _changed_share(old.source, space.source) < REWRITTEN_SHARE:
            swept = {(_bare(tunable.name), tunable.choices) for tunable in old.tunables}
            free = tuple(
                i for i in free if (_bare(space.tunables[i].name), space.tunables[i].choices) not in swept
            )
        scored = {setting: record.score_us for setting, record in variants.items() if record.score_us}
        best = min(scored, key=scored.__getitem__, default=old.start)
        inherited = self._setting(old, ancestor, evidence) or old.start
        hint = _carry_over(old, inherited, best, space)
        hints = () if hint == space.start else (hint,)
        return _Plan(free, hints, _trials_for(len(free)) + len(hints))

    def _assignment(self, source: str, evidence: Evidence, reason: str) -> Assignment:
        timed = [case.name for case in evidence.problem.benchmarks(evidence.ranking.device_type)]
        cases = [name for name in timed if any(text.lower() in name.lower() for text in self._cases)]
        if self._cases and not cases:
            raise UsageError(
                "unknown_case", f"{self._cases[0]!r} matches no timed case. They are: {'; '.join(timed)}."
            )
        record = evidence.history.record(evidence.ranking.name, source)
        return Assignment(
            ranking=evidence.ranking,
            parents=(source,),
            idea=record.idea if record else evidence.history.attempts(source)[0].idea,
            move="exploit",
            reason=reason,
            cases=tuple(cases),
            proposer=self.name,
        )

    def _variants(self, root: str, evidence: Evidence, past: _Past) -> dict[Setting, Record]:
        space = self._space(root, evidence)
        return {
            s: record for record in past.variants(root) if (s := self._setting(space, record.id, evidence))
        }

    def _setting(self, space: Space, source: str, evidence: Evidence) -> Setting | None:
        key = space.source.id, source
        if key not in self._settings:
            if len(self._settings) >= CACHED_SOURCES * MOST_TRIALS:
                self._settings.clear()
            self._settings[key] = space.setting_of(evidence.source(source))
        return self._settings[key]

    def _space(self, source: str, evidence: Evidence) -> Space:
        if source not in self._spaces:
            if len(self._spaces) >= CACHED_SOURCES:
                self._spaces.clear()
            self._spaces[source] = find_tunables(evidence.source(source))
        return self._spaces[source]


class _Bench:
    """Submits the steps of one assignment, and keeps the tuning up to date with their results."""

    def __init__(
        self, space: Space, records: dict[Setting, Record], assignment: Assignment, desk: Desk, seed: int
    ) -> None:
        self._space, self._records, self._desk = space, records, desk
        self._cases, self._seed = assignment.cases, seed
        self._submitted: set[Step] = set()
        self.tuning = self._read()

    def explore(self, plan: _Plan, trials: int) -> bool:
        """True if it ran out of settings."""
        return not all(self.submit(self.tuning.next_trial(plan.free, plan.hints)) for _ in range(trials))

    def evaluate_shape_winners(self) -> None:
        for _ in range(MOST_SHAPE_WINNERS):
            evidence = self._desk.evidence()
            archive = evidence.history.records(evidence.ranking.name)
            # A best trial that fails its full evaluation gives way to the next.
            if not (self.submit(self.tuning.best_trial()) or self.submit(self.tuning.shape_winner(archive))):
                return

    def submit(self, step: "Step | None") -> bool:
        if step is None or step in self._submitted:
            return False
        self._submitted.add(step)
        root = self._space.source.id
        self._desk.say(f"{root[:8]}: {step.note}")
        source = self._space.apply(step.setting)
        self._records[step.setting] = self._desk.submit(
            source, note=step.note, cases=step.cases, parents=[root]
        )
        self.tuning = self._read()
        return True

    def _read(self) -> "Tuning":
        from harness.search.trials import Tuning  # it needs numpy, which commands that only read do without

        return Tuning(self._space, self._records, self._cases, self._seed)


def _trials_for(tunables: int) -> int:
    return min(TRIALS_PER_TUNABLE * tunables, MOST_TRIALS)


def _bare(name: str) -> str:
    """Without its file, which changes when a kernel becomes part of a composition."""
    return name.rpartition(":")[2]


def _changed_share(old: Source, new: Source) -> float:
    """Of the new source's lines of text, the share that the old one lacks."""
    known = {line.strip() for text in old.files.values() for line in text.splitlines()}
    lines = [line.strip() for text in new.files.values() for line in text.splitlines() if line.strip()]
    return sum(line not in known for line in lines) / len(lines)


def _carry_over(old: Space, inherited: Setting, best: Setting, new: Space) -> Setting:
    """The old tuning's best values, except where an edit has chosen another since."""
    moves = {
        (tunable.name, tunable.choices[had]): tunable.choices[won]
        for tunable, had, won in zip(old.tunables, inherited, best, strict=True)
    }
    values = (moves.get((tunable.name, tunable.value)) for tunable in new.tunables)
    return tuple(
        tunable.choices.index(value) if value in tunable.choices else tunable.current
        for tunable, value in zip(new.tunables, values, strict=True)
    )
