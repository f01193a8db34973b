"""The two ways in which a job ends early. Whose fault it is lies in the type."""

from harness.core.records import Status


class CandidateFault(Exception):
    def __init__(self, status: Status, message: str, source: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.source = source  # whose it is, where two are running


class MachineFault(Exception):
    """Of the machine or the harness: the job is `inconclusive`."""


def is_out_of_memory(status: Status, message: str) -> bool:
    """On a GPU, whose memory a worker shares with others."""
    return status in ("crash", "build_error") and "out of memory" in message
