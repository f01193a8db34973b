"""The process that owns one device, makes the inputs and checks the outputs. It never imports a candidate."""

import gc
import socket
import traceback

import torch

from harness.codec import from_json, to_json
from harness.errors import HarnessError, UsageError
from harness.evaluate import card, pairing, profile_report
from harness.evaluate.court import Court
from harness.evaluate.faults import MachineFault
from harness.evaluate.layout import plan
from harness.evaluate.protocol import BackendOptions, Job, Rig
from harness.evaluate.stages import Evaluation
from harness.evaluate.timing import METHODS
from harness.evaluate.wire import Channel, Message
from harness.evaluate.worker_handle import Launch
from harness.problems import load_problem
from harness.problems.protocol import Case
from harness.records import Ranking


class Judge:
    """Each public method answers the supervisor's request of its name."""

    def __init__(self, options: BackendOptions, requests: socket.socket) -> None:
        self._options, self._requests = options, requests

    def survey(self) -> Message:
        """Does no work on a GPU, so it needs no lock."""
        return {
            "devices": {str(device): card.identity(device) for device in card.choose(self._options.device)}
        }

    def open(self, device: str, empty: Message) -> Message:
        problem = load_problem(self._options.problem)
        self._court = Court(problem, torch.device(device), self._requests)
        self._court.open(from_json(Launch, empty))
        ours = self._court.card
        method = METHODS[ours.type].name
        rig = Rig(
            Ranking(
                problem.name, problem.digest(ours.type), self._options.contract, method, ours.name, ours.type
            ),
            ours.environment(),
            problem.checks_version,
            facts=ours.facts(),
            floor_us={
                case.name: seconds * 1e6
                for case in problem.benchmarks(ours.type)
                if (seconds := ours.roofline(case))
            },
        )
        return {"rig": to_json(rig)}

    def describe(self) -> Message:
        """What a rehearsal needs: the card's properties, and the form of each case's input."""
        court = self._court
        forms: dict[str, Message] = {}
        by_size: dict[int | str, Message] = {}
        for cases in (court.problem.tests, court.problem.benchmarks, court.problem.robustness):
            for case in cases(court.card.type):
                if (size := case.least_bytes or case.name) not in by_size:
                    (by_size[size],) = plan(court.oracle.generate(case, 0, court.card.device), []).inputs
                forms[case.name] = by_size[size]
        return {"card": court.card.properties(), "forms": forms}

    def evaluate(self, job: Message, launch: Message) -> Message:
        evaluation = Evaluation(self._court, from_json(Job, job), self._options.contract == "strict")
        return {"verdict": to_json(evaluation.verdict(from_json(Launch, launch)))}

    def compare(self, challenger: Message, incumbent: Message, cases: list[str]) -> Message:
        launches = from_json(Launch, challenger), from_json(Launch, incumbent)
        return {"pairing": to_json(pairing.compare(self._court, *launches, self._timed(cases)))}

    def profile(self, launch: Message, case: str) -> Message:
        return {"text": profile_report.report(self._court, from_json(Launch, launch), *self._timed([case]))}

    def _timed(self, names: list[str]) -> list[Case]:
        cases = self._court.problem.benchmarks(self._court.card.type)
        return [case for case in cases if not names or case.name in names]


def main(order: Message, link: int, requests: int) -> None:
    channel = Channel(socket.socket(fileno=link))
    judge = Judge(from_json(BackendOptions, order["options"]), socket.socket(fileno=requests))
    while True:
        try:
            request = channel.receive()
        except EOFError:
            return
        try:
            reply = getattr(judge, request.pop("op"))(**request)
        except HarnessError as error:
            reply = {"refusal": [error.code, error.message], "usage": isinstance(error, UsageError)}
        except (MachineFault, OSError) as fault:
            reply = {"fault": str(fault)}
        except Exception as error:  # its CUDA context may be poisoned, so a new judge takes over
            frame = traceback.extract_tb(error.__traceback__)[-1]
            channel.send({"failed": f"{type(error).__name__} in {frame.name}: {str(error)[:500]}"})
            raise
        gc.collect()  # a fault's traceback holds the tensors of its pass
        channel.send(reply)
