"""The variables that a confined process sees."""

import ctypes
import os
import tempfile
from pathlib import Path

from harness.evaluate.sandbox.policy import Policy

# These say where programs, libraries and devices are. None holds a secret.
_KEPT = (
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "HOME", "TMPDIR"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("TRITON_PTXAS_PATH", "TRITON_LIBCUDA_PATH"),
)
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
}


def clean_environment() -> dict[str, str]:
    """For starting the process that will call `spawn`: a fork can read all of its parent's memory."""
    return {"PATH": os.defpath, "LANG": "C.UTF-8"} | {
        name: os.environ[name] for name in _KEPT if name in os.environ
    }


def replace_environment(policy: Policy) -> None:
    cache = Path(policy.scratch, ".cache")
    variables = {
        **clean_environment(),
        **{name: str(cache / folder) for name, folder in _CACHES.items()},
        "HOME": policy.scratch,
        "TMPDIR": policy.scratch,
        "USER": "candidate",  # torch asks for a name, and a container's user may have none
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool needs /dev/shm, which only namespaces provide
        **policy.environment,
    }
    os.environ.clear()
    ctypes.CDLL(None).clearenv()  # also those that C code has set
    _wipe_first_environment()
    os.environ.update(variables)
    tempfile.tempdir = None


def _wipe_first_environment() -> None:
    """/proc/self/environ shows the memory that exec filled, whatever has been unset since."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = int(fields[47]), int(fields[48])
    if start:
        ctypes.memset(start, 0, end - start)
