import os

import pytest

from harness.archive import Archive


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and on a busy disk syncing would be most of their time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def open_archive(tmp_path):
    opened = []

    def open_one(name="candidates"):
        opened.append(Archive(tmp_path / name))
        return opened[-1]

    yield open_one
    for archive in opened:
        archive.close()


@pytest.fixture
def archive(open_archive):
    return open_archive()
