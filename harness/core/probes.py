"""Questions about a kernel that earn no score, and their answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.core.sources import Source

ProbeKind = Literal["script", "profile", "sanitize", "compile"]
COSTLIEST = "*"  # as a kernel's name
OTHER_FOLDER = "other"  # in a script's source: a second candidate, to run beside the first


@dataclass(frozen=True)
class Target:
    """What a process without the GPU needs in order to compile for it."""

    card: Mapping[str, Any]  # its properties, as torch names them; queues store them under this name
    forms: Mapping[str, Any]  # the shapes and dtypes of each case's input


@dataclass(frozen=True)
class Probe:
    kind: ProbeKind
    source: Source
    parent: str = ""  # a source whose build cache this one may start from
    cases: tuple[str, ...] = ()  # one, but `compile` takes any number, and none for all that are timed
    script: str = ""  # Python that can `import kernel`
    seconds: float | None = None  # that the script may run
    on_host: bool = False  # the script runs on the CPU, and does not wait for the GPU
    kernel: str = ""  # part of a GPU kernel's name: the one to profile by source line, or to list
    tool: str = ""  # the sanitizer's, or the form of a listing, such as sass
    first_line: int = 1  # of a listing
    matching: str = ""  # text that a listing's lines must hold
    architecture: str = ""  # to compile for, such as sm_80; by default the device's

    @property
    def needs_device(self) -> bool:
        return self.kind != "compile" and not self.on_host


@dataclass(frozen=True)
class Findings:
    text: str
    device_seconds: float = 0.0
    ok: bool = True  # False if the kernel did not build
