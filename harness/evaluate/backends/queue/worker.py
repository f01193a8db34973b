"""`harness work`: does the jobs in a queue on this machine's device. It needs only torch and numpy."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.core.codec import from_json, to_json
from harness.core.records import Pairing
from harness.core.sources import Source
from harness.core.statuses import MAY_BE_THE_MACHINE
from harness.errors import HarnessError, UsageError
from harness.evaluate.backends.link import verdict_in
from harness.evaluate.backends.queue.folder import QueueFolder, digest, key_of, name_job
from harness.evaluate.backends.queue.follow_ups import Contender, FollowUps, shows_gain
from harness.evaluate.backends.server import Service
from harness.evaluate.channel import Message
from harness.evaluate.processes.work_dirs import claimed_folder
from harness.evaluate.protocol import BackendInfo, BackendOptions, Job, health_check
from harness.evaluate.supervisor.local import LocalBackend
from harness.problems import load_problem

POLL_SECONDS = 0.1
RECHECK_SECONDS = 30.0  # between readings of the answers that nobody has taken, which a copy may damage
MAX_FILE_BYTES = 4 << 20  # of a failing input that is sent back: the folder may be copied many times


@dataclass
class Visit:
    jobs: int = 0
    device_seconds: float = 0.0
    left: int = 0  # jobs for another kind of device, or with options that fail here


@dataclass
class _Evaluator:
    """For the jobs of one problem and one set of options."""

    service: Service
    info: BackendInfo
    health_check: Job
    at_once: int
    follow_ups: FollowUps
    contenders: list[Contender]


class QueueWorker:
    def __init__(self, folder: Path, device: str, say: Callable[[str], None]) -> None:
        self.visit = Visit()
        self._folder = QueueFolder(folder.absolute())
        self._device, self._say = device, say
        self._open_things = ExitStack()
        self._evaluators: dict[str, _Evaluator | None] = {}  # None where this machine is the wrong one
        self._refusals: list[HarnessError] = []  # why some of them could not start
        self._refusals_said = 0
        self._answers: dict[str, Future[Message]] = {}  # by key: the latest job of this visit
        self._passed_over: set[str] = set()
        self._recheck_at: dict[str, float] = {}  # by job, for those that have an answer
        self._not_whole: set[str] = set()  # problems and jobs, as of the latest look
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._ending = threading.Event()
        self._error: OSError | None = None

    def work(self, idle_seconds: float) -> None:
        """Returns once no job has come for so long. However it ends, unfinished jobs stay in the queue."""
        if notice := self._folder.nesting_notice():
            self._say(notice)
        if self._folder.root.is_file():
            raise self._no_queue()
        if idle_seconds and not self._folder.problems():  # on a shared folder, the search may start later
            self._say(f"{self._folder.root} holds no queue yet. Waiting up to {idle_seconds:g} s for one.")
        with self._open_things:
            try:
                busy_at = time.monotonic()
                while (busy := self._look()) or time.monotonic() - busy_at < idle_seconds:
                    busy_at = time.monotonic() if busy else busy_at
                    time.sleep(POLL_SECONDS)
            finally:
                self._ending.set()
        self._account_for_the_rest()

    def _account_for_the_rest(self) -> None:
        if self._not_whole:
            self._say(
                f"Problems and jobs that were not copied whole: {len(self._not_whole)}. "
                "Copy the search's folder here again."
            )
        elif not (self._evaluators or self._folder.problems()):
            raise self._no_queue()
        if self.visit.left and not self.visit.jobs:
            if self._refusals:
                raise self._refusals[-1]
            raise HarnessError(
                "wrong_device",
                f"All {self.visit.left} open jobs are for another device or another release of the harness. "
                "Work on a like machine, or start the search again with a new folder.",
            )

    def _no_queue(self) -> UsageError:
        return UsageError(
            "no_queue",
            f"{self._folder.root} holds no queue. Name the folder of a search's `--backend queue://DIR`, "
            "or a copy of it.",
        )

    def _look(self) -> bool:
        """Starts what it can. True if anything was under way."""
        if self._error:
            raise self._error
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            busy = bool(self._threads)
        self._not_whole.clear()
        for name in self._folder.problems():
            if self._folder.device(name) is None:
                busy |= self._name_device(name)
        for job in self._folder.jobs():
            if job not in self._passed_over and self._recheck_at.get(job, 0.0) <= time.monotonic():
                busy |= self._consider(job)
        self._report_refusals()
        if not busy:
            for evaluator in filter(None, self._evaluators.values()):
                if contenders := evaluator.contenders:  # with all in hand, the best can go first
                    evaluator.contenders, busy = [], True
                    self._spawn(partial(evaluator.follow_ups.contend, contenders))
        return busy

    def _report_refusals(self) -> None:
        """One ends the visit only if there is nothing else that this worker can do."""
        if self._refusals and not any(self._evaluators.values()):
            jobs_may_come = any(map(self._folder.device, self._folder.problems()))
            if self.visit.left or not jobs_may_come:
                raise self._refusals[-1]
        for error in self._refusals[self._refusals_said :]:
            self._say(f"Part of the queue cannot be done here. {error.message}")
        self._refusals_said = len(self._refusals)

    def _name_device(self, name: str) -> bool:
        if (problem := self._folder.problem(name)) is None:
            self._not_whole.add(name)
            return False
        evaluator = self._evaluator({"problem": name, "options": problem["options"]})
        if evaluator and self._folder.device(name) is None:  # a copy has damaged what this visit posted
            self._folder.post_device(name, evaluator.info)
        return evaluator is not None

    def _consider(self, job: str) -> bool:
        key = job.partition(".")[0]
        if key in self._answers and not self._answers[key].done():
            return False
        answered = self._folder.answers(key)
        if self._folder.is_taken(job):
            self._passed_over.add(job)
            return False
        if job in answered:
            self._recheck_at[job] = time.monotonic() + RECHECK_SECONDS
        if answered:  # an answer to its twin may yet serve whoever waits for this one
            return False
        request = self._folder.request(job)
        if request is None or self._folder.problem(request["problem"]) is None:
            self._not_whole.add(job)
            return False
        if (evaluator := self._evaluator(request)) is None:
            self._passed_over.add(job)
            self.visit.left += 1
            return False
        with self._lock:
            running = sum(not answer.done() for answer in self._answers.values())
            return running < evaluator.at_once and self._start(job, request, evaluator)

    def _start(self, job: str, request: Message, evaluator: _Evaluator) -> bool:
        """False if another worker has it."""
        key, claim = job.partition(".")[0], ExitStack()
        is_ours = claim.enter_context(self._folder.claim(key))
        if not is_ours or job in self._folder.answers(key) or self._folder.is_taken(job):
            claim.close()
            return False
        future = self._answers[key] = Future()

        def do() -> None:
            answer: Message = {}
            try:
                with claim:
                    answer = self._do(job, request, evaluator)
            finally:
                future.set_result(answer)

        self._spawn(do)
        return True

    def _do(self, job: str, request: Message, evaluator: _Evaluator) -> Message:
        answer = evaluator.service.answer(request["method"], request["arguments"])
        verdict, arguments = verdict_in(answer), request["arguments"]
        asked = from_json(Job, arguments["job"]) if "job" in arguments else None
        is_health_check = asked and replace(asked, failure_dir="") == evaluator.health_check
        if (
            verdict
            and verdict.status in MAY_BE_THE_MACHINE
            and verdict.stage != "static"
            and not is_health_check
        ):
            check = _beside(request, "evaluate", {"job": evaluator.health_check, "replay": ""})
            # The search will ask whether the machine is to blame, as soon as it reads of the failure.
            self._post(name_job(check), check, evaluator.service.answer(check["method"], check["arguments"]))
        self._post(job, request, answer)
        if asked and asked.rivals and verdict and verdict.status == "ok":
            evaluator.follow_ups.hard_cases = asked.hard_cases
            evaluator.contenders.append(Contender(asked.source, verdict.cases, asked.rivals))
        elif request["method"] == "compare" and _is_for_the_lead(arguments) and shows_gain(answer):
            winner, loser = (from_json(Source, arguments[role]) for role in ("challenger", "incumbent"))
            evaluator.follow_ups.after_a_gain(winner, loser, from_json(Pairing, answer["result"]))
        return answer

    def _post(self, job: str, request: Message, answer: Message) -> None:
        if self._ending.is_set():  # it was cut short, and the next worker does it
            return
        self._folder.post_answer(job, answer)
        result, verdict = answer.get("result") or {}, verdict_in(answer)
        seconds = dict(result.get("verdict") or result).get("device_seconds", 0.0)
        with self._lock:
            self.visit.jobs += 1
            self.visit.device_seconds += seconds
        outcome = ("verified" if verdict.verified else verdict.status) if verdict else "done"
        if result:
            self._say(f"{_describe(request)}: {outcome}, {seconds:.1f} s on the device")
        else:
            self._say(f"{_describe(request)}: failed. {answer.get('message') or answer.get('fault')}")

    def _ask(self, like: Message, method: str, arguments: Message) -> "Future[Message]":
        """Does a job that the search has yet to ask for, unless this visit has done it.

        Only its answer enters the queue, so a guess that is cut short costs no later visit anything.
        """
        request = _beside(like, method, arguments)
        key, evaluator = key_of(request), self._evaluator(like)
        with self._lock:
            is_known = key in self._answers or self._folder.was_asked(key)
            if evaluator and not (is_known or self._ending.is_set()):
                self._start(name_job(request), request, evaluator)
            if key in self._answers:
                return self._answers[key]
        earlier: Future[Message] = Future()
        earlier.set_result(next(iter(self._folder.answers(key).values()), {}))
        return earlier

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except OSError as error:
                self._error = error

        with self._lock:
            self._threads.append(thread := threading.Thread(target=guarded, daemon=True))
            thread.start()

    def _evaluator(self, request: Message) -> _Evaluator | None:
        like = {"problem": request["problem"], "options": request["options"]}
        if (name := digest(like)) not in self._evaluators:
            try:
                self._evaluators[name] = self._open(like)
            except HarnessError as error:  # a job that some command left behind must not stop the others
                self._evaluators[name] = None
                error.message += "\nA job has the flags of the command that left it, but for --device."
                self._refusals.append(error)
        return self._evaluators[name]

    def _open(self, like: Message) -> _Evaluator | None:
        self._folder.create()
        options = from_json(BackendOptions, like["options"])
        if files := (self._folder.problem(like["problem"]) or {})["files"]:
            home = self._open_things.enter_context(claimed_folder("problem"))
            Source(files).write(home)
            sys.path.append(str(home))  # for its copy of the YAML reader, if this machine has none
            options = replace(options, problem=str(home / options.problem))
        options = replace(options, device=self._device or options.device, hidden=(str(self._folder.root),))
        backend = self._open_things.enter_context(closing(LocalBackend(options)))
        try:
            info = backend.info()
        except HarnessError:
            backend.close()
            raise
        posted = self._folder.device(like["problem"])
        known = from_json(BackendInfo, posted) if posted else info
        if (known.ranking, known.checks_version) != (info.ranking, info.checks_version):
            self._say(
                f"This queue's jobs are for {known.ranking.name}, checks version {known.checks_version}. "
                f"This worker measures {info.ranking.name}, version {info.checks_version}."
            )
            backend.close()
            return None
        if not posted or known.environment.versions != info.environment.versions:
            self._folder.post_device(like["problem"], info)
        self._say(f"Working on {info.ranking.name}.")
        check = health_check(load_problem(options.problem), info.ranking.device_type)
        # On a GPU, others compile while one is timed.
        at_once = max(2 * info.slots, len(os.sched_getaffinity(0)) // 2 if info.target else 0)
        service = Service(lambda options: backend, MAX_FILE_BYTES)
        service.open(to_json(options))
        return _Evaluator(service, info, check, at_once, FollowUps(partial(self._ask, like)), [])


def _is_for_the_lead(arguments: Message) -> bool:
    return not (arguments["cases"] or arguments.get("most_rows"))


def _beside(request: Message, method: str, arguments: Message) -> Message:
    return {**request, "method": method, "arguments": to_json(arguments)}


def _describe(request: Message) -> str:
    arguments = request["arguments"]
    asked = arguments.get("job") or arguments.get("probe") or {}
    sources = [asked["source"]] if asked else [arguments["challenger"], arguments["incumbent"]]
    ids = " with ".join(from_json(Source, source).id[:8] for source in sources)
    return f"{asked.get('kind', request['method'])} {ids}"


def work(folder: Path, device: str, idle_seconds: float, say: Callable[[str], None]) -> Visit:
    worker = QueueWorker(folder, device, say)
    worker.work(idle_seconds)
    return worker.visit
