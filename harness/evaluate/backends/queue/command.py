"""The command line of `harness work`, apart from the others because a GPU node may lack their libraries."""

import argparse
import json
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from harness.core.codec import to_json
from harness.core.notation import duration, from_home
from harness.core.records import DEVICE_NAME
from harness.core.text import tell
from harness.errors import HarnessError, UsageError
from harness.evaluate.backends.queue.worker import work

DEFAULT_IDLE_SECONDS = 600.0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError("usage", f"{message[:1].upper()}{message[1:]}. See `harness work --help`.")


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a cluster ends a job
    as_json = "--json" in arguments
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))
        given = _parse(arguments)
        visit = work(given.folder, given.device, given.idle_seconds, tell)
    except KeyboardInterrupt:
        _fail(HarnessError("interrupted", "Interrupted. Unfinished jobs stay in the queue."), as_json)
        return 130
    except OSError as error:
        remedy = "A worker must be able to write to the queue and to TMPDIR. Mend that, and run it again."
        return _fail(HarnessError("os_error", f"{error}. {remedy}"), as_json)
    except HarnessError as error:
        return _fail(error, as_json)
    summary = f"Jobs done: {visit.jobs}. They held the device for {visit.device_seconds:.1f} s."
    print(json.dumps(to_json(visit), indent=2) if as_json else summary)
    return 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("harness work", description="Do the jobs that a search has left in a queue's folder.")
    parser.add_argument(
        "folder", metavar="DIR", type=_folder, help="the folder of queue://DIR, or a copy of it"
    )
    parser.add_argument(
        "--device", default="", type=str.lower, metavar="auto|cuda|cuda:N|cpu", help="by default the search's"
    )
    parser.add_argument(
        "--idle-seconds",
        type=_seconds,
        default=DEFAULT_IDLE_SECONDS,
        metavar="S",
        help="exit once no job has come for so long; by default %(default)g",
    )
    parser.add_argument("--json", action="store_true", help="write one JSON document to stdout")
    given = parser.parse_args(arguments)
    if given.device and not DEVICE_NAME.fullmatch(given.device):
        parser.error(f"--device cannot be {given.device!r:.40}: use auto, cuda, cuda:N or cpu")
    if not given.idle_seconds >= 0:
        parser.error("--idle-seconds must be 0 or more")
    return given


def _folder(text: str) -> Path:
    return Path(from_home(text.removeprefix("queue://")))


def _seconds(text: str) -> float:
    try:
        return duration(text, "seconds")
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r:.40}: {error}") from None


def _fail(error: HarnessError, as_json: bool) -> int:
    tell(f"error: {error.message}")
    if as_json:
        print(json.dumps(error.to_document(), indent=2))
    return error.exit_status
