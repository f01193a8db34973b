"""A lab with a real archive and a simulated backend, for tests of what is decided about results.

A simulated kernel is never run: its text says what the backend will report.
"""

import ast
import random
from contextlib import contextmanager

from harness.archive import Archive
from harness.core.records import CaseTime, Environment, Pairing, Ranking, Verdict
from harness.core.sources import Source
from harness.evaluate.protocol import BackendInfo
from harness.lab import Lab, Proposal
from harness.problems import load_problem
from harness.workspace import Workspace
from tests.support.cli import CHEAP_PROBLEM

PROBLEM = load_problem(str(CHEAP_PROBLEM))
CASES = tuple(case.name for case in PROBLEM.benchmarks("cpu"))
RANKING = Ranking(PROBLEM.name, "simulated", "strict", "simulated", "Simulated device", "cpu")
REFERENCE_US = (1000.0, 1000.0)


def kernel(*us, status="ok", robust=True, lucky=1.0, tag=""):
    """`lucky` scales its times in single measurements, but not in paired ones."""
    facts = {"us": us or (100.0, 100.0), "status": status, "robust": robust, "lucky": lucky, "tag": tag}
    return Source({"kernel.py": f"FACTS = {facts!r}\n"})


class SimulatedBackend:
    def __init__(self, torch_version="1", checks_version=1):
        self.environment = Environment(confinement=("simulated",), versions={"torch": torch_version})
        self.checks_version = checks_version
        self.jobs, self.pairs = [], []
        self.broken_for = 0  # jobs
        self.turned_wrong = set()
        self.rarely_wrong = {}  # by source: the case that it fails, though not on a single draw
        self.wrong_as_a_file = {}  # by source: the verdict on its promoted file
        self._noise = random.Random(0)

    def info(self):
        return BackendInfo(RANKING, self.environment, self.checks_version, floor_us=dict.fromkeys(CASES, 1.0))

    def evaluate(self, job):
        self.jobs.append(job)
        facts = self._facts(job.source)
        if self.broken_for > 0:
            self.broken_for -= 1
            return Verdict("crash", "The device is gone.", "tests")
        if job.label in self.wrong_as_a_file:
            return self.wrong_as_a_file[job.label]
        if job.source.id in self.turned_wrong or (job.verify and not facts["robust"]):
            return Verdict("wrong", "Matrix 3 is over its limit.", "robustness")
        redrawn = tuple(name for name in job.hard_cases if job.verify or name in job.cases)
        if (rare := self.rarely_wrong.get(job.source.id)) in redrawn:
            return Verdict("wrong", f"{rare}: It is over its limit.", "robustness")
        if facts["status"] != "ok":
            return Verdict(facts["status"], f"Saved in {job.failure_dir}/input.pt", "tests")
        cases = tuple(
            CaseTime(name, us * facts["lucky"], us / 1000, shape=name, passes=5)
            for name, us in zip(CASES, facts["us"], strict=True)
            if not job.cases or name in job.cases
        )
        status = "partial" if job.cases else "ok"
        return Verdict(
            status,
            cases=cases,
            verified=job.verify,
            device_seconds=1.0,
            environment=self.environment,
            redrawn=redrawn,
        )

    def compare(self, challenger, incumbent, cases=(), most_rows=0):
        self.pairs.append((challenger.id, incumbent.id))
        for source in (challenger, incumbent):
            if source.id in self.turned_wrong:
                return Pairing(
                    failure=Verdict("wrong", "Wrong in a pair.", "timing"), failed_source=source.id
                )
        rows = (self._rows(source)[: most_rows or None] for source in (challenger, incumbent))
        return Pairing(CASES, *rows)

    def close(self):
        pass

    def _rows(self, source):
        return tuple(
            tuple(us * self._noise.gauss(1, 0.001) for us in self._facts(source)["us"]) for _ in range(12)
        )

    def _facts(self, source):
        lines = [line for text in source.files.values() for line in text.splitlines() if "FACTS = " in line]
        if not lines:
            return {"us": REFERENCE_US, "status": "ok", "robust": True, "lucky": 1.0}
        return ast.literal_eval(lines[0].partition("FACTS = ")[2])


@contextmanager
def simulated_lab(folder, **options):
    workspace = Workspace(folder)
    with Archive(workspace.candidates) as archive:
        yield Lab(workspace, archive, SimulatedBackend(**options), PROBLEM)


def add(lab, source, *parents, **details):
    lab.store(Proposal(source, "submitted", parents=[parent.id for parent in parents], **details))
    return lab.judge(source)
