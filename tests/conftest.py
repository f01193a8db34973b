import gc
import os
import random
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# No test may reach a real account or a default endpoint.
for name in list(os.environ):
    if name.startswith(("OPENAI_", "ANTHROPIC_", "CODEX_", "CLAUDE_", "MODAL_", "POPCORN_", "RAY_ADDRESS")):
        del os.environ[name]

# Compiling a reference takes tens of seconds. The tests of that pairing take this away.
os.environ["TORCH_COMPILE_DISABLE"] = "1"

# Each core has a test process already, so torch's threads would only spin and wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(50_000)  # a full collection walks all of torch's objects


def has_gpu():
    tool = shutil.which("nvidia-smi")
    return bool(tool) and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def pytest_addoption(parser):
    parser.addoption("--external", action="store_true", help="also run tests that need other programs")


def pytest_collection_modifyitems(config, items):
    reasons = {
        "gpu": None if has_gpu() else "needs a CUDA GPU",
        "external": None if config.getoption("--external") else "needs other programs: pass --external",
    }
    for item in items:
        for marker, reason in reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _seed_global_generators():
    """Or a test's draws would depend on which tests this process ran before it."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _forget_problem_folders():
    """A folder that a test opens in this process would answer later tests' `import reference`."""
    yield
    sys.meta_path[:] = [each for each in sys.meta_path if not type(each).__module__.startswith("harness.")]
