import pytest

from tests.support.simulated_lab import simulated_lab


@pytest.fixture
def lab(tmp_path):
    with simulated_lab(tmp_path / "workspace") as opened:
        yield opened
