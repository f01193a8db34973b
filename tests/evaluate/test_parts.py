"""The parts that need no process."""

import math
import random
import socket
import statistics
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.core.records import Pairing
from harness.core.sources import Source
from harness.evaluate import diagnostics
from harness.evaluate.channel import Channel, Garbled
from harness.evaluate.faults import CandidateFault, MachineFault
from harness.evaluate.judge.device import Device
from harness.evaluate.processes import work_dirs as folders
from harness.evaluate.supervisor import device_slot as slot
from harness.evaluate.supervisor import static
from harness.problems.protocol import Case
from harness.results import significance

ENTRY = "def custom_kernel(data): ...\n"


@pytest.mark.parametrize(
    ("files", "rules", "status", "said"),
    [
        ({"other.py": ENTRY}, "", "build_error", "no kernel.py"),
        ({"kernel.py": "def kernel(data): ..."}, "", "build_error", "does not define custom_kernel"),
        ({"kernel.py": ENTRY, "a/b.py": "x = 1\ny = (\n"}, "", "build_error", "a/b.py:2: SyntaxError"),
        ({"kernel.py": ENTRY + "return 1"}, "", "build_error", "kernel.py:2"),
        ({"kernel.py": ENTRY + "x = " + "-" * 100_000 + "1"}, "", "build_error", "kernel.py"),
        (
            {"kernel.py": ENTRY + "from harness.errors import *"},
            "",
            "rejected",
            "kernel.py:2 imports harness",
        ),
        ({"kernel.py": ENTRY, "k.cu": "\n// upSTREAM"}, "popcorn", "rejected", "k.cu:2"),
        ({"kernel.py": ENTRY + "#" * 1_000_000}, "popcorn", "rejected", "1,000,000 bytes"),
    ],
)
def test_the_static_stage_refuses(files, rules, status, said):
    with pytest.raises(CandidateFault, match=said) as caught:
        static.check(Source(files), rules)
    assert caught.value.status == status


@pytest.mark.parametrize(
    "text",
    ["from .a import *", "from . import harness as custom_kernel", "custom_kernel = stream = 'harness'"],
)
def test_the_static_stage_does_not_search_for_words(text):
    assert static.check(Source({"kernel.py": text})) is None


def test_a_compiler_log_is_cut_to_its_first_errors():
    errors = [
        f'/b/candidate/k.cu({n}): error: identifier "x" is undefined\n  x = 1;\n  ^\n' for n in range(9)
    ]
    log = "ninja: a long command\n" * 500 + "\n".join(errors)
    status, message = diagnostics.describe(RuntimeError(log), "/b")
    lines = diagnostics.tidy(message, "/b/candidate").splitlines()
    assert status == "build_error"
    assert lines[0] == 'RuntimeError: k.cu(0): error: identifier "x" is undefined'
    assert (len(lines), lines[-1]) == (10, "... and 6 more errors")


@given(st.binary(max_size=64), st.booleans())
def test_any_bytes_from_a_worker_give_an_object_or_a_known_error(data, framed):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(len(data).to_bytes(4) * framed + data)
        try:
            message = Channel(ours, limit=1000).receive()
        except (Garbled, EOFError):
            return
    assert isinstance(message, dict)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    made = folders.WorkDirs()
    yield made
    made.close()


def has_cache(temporary, source):
    with temporary.work_dir(source, {}, source.id) as work_dir:
        return work_dir.cache.exists()


def build(temporary, number, make=lambda cache: (cache / "kernel").write_text("built")):
    source = Source({"kernel.py": str(number)})
    with temporary.work_dir(source, {}) as work_dir:
        work_dir.cache.mkdir()
        make(work_dir.cache)
        temporary.keep_cache(source.id, work_dir)
    return source


def test_caches_are_bounded_and_the_oldest_goes_first(temporary, monkeypatch):
    monkeypatch.setattr(folders, "MAX_CACHES", 3)
    sources = [build(temporary, number) for number in range(5)]
    assert [has_cache(temporary, source) for source in sources] == [False, False, True, True, True]
    assert len(list((temporary.root / "caches").iterdir())) == 3


def test_a_cache_with_a_link_is_not_kept(temporary, tmp_path):
    assert not has_cache(temporary, build(temporary, 0, lambda cache: (cache / "link").symlink_to(tmp_path)))


def test_tritons_index_follows_a_cache_to_another_work_dir(temporary):
    source = build(temporary, 0, lambda cache: (cache / "__grp__k.json").write_text(f"{cache}/k.cubin"))
    with temporary.work_dir(source, {}), temporary.work_dir(source, {}, source.id) as work_dir:
        assert (work_dir.cache / "__grp__k.json").read_text() == f"{work_dir.cache}/k.cubin"


def test_the_next_start_removes_a_dead_backends_folder_and_spares_a_live_ones(temporary, tmp_path):
    (tmp_path / "kernel-harness-run-dead/caches").mkdir(parents=True)
    folders.WorkDirs().close()
    assert list(tmp_path.iterdir()) == [temporary.root]


def test_one_lock_covers_a_card_whoever_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(slot, "LOCK_FOLDER", tmp_path)
    impatient = threading.Event()
    impatient.set()
    with slot.DeviceSlot("cuda:0", "GPU-a").locked(impatient):
        with pytest.raises(MachineFault), slot.DeviceSlot("cuda:1", "GPU-a").locked(impatient):
            pass
        with slot.DeviceSlot("cuda:1", "GPU-b").locked(impatient):
            pass


@pytest.mark.parametrize(
    ("t", "degrees", "chance"),
    [(-12.706, 1, 0.025), (-22.327, 2, 0.001), (-10.215, 3, 0.001), (4.144, 10, 0.999)],
)
def test_students_distribution_matches_its_tables(t, degrees, chance):
    assert significance.student_cdf(t, degrees) == pytest.approx(chance, abs=1e-6)


def simulate(draws, factors, noise):
    pairing = Pairing(tuple(map(str, range(len(factors)))))
    while not significance.is_settled(pairing):
        ours = tuple(factor * draws.lognormvariate(0, noise) for factor in factors)
        theirs = tuple(draws.lognormvariate(0, noise) for _ in factors)
        pairing = Pairing(pairing.cases, (*pairing.challenger_us, ours), (*pairing.incumbent_us, theirs))
    return pairing


def gains(factors, noise, runs):
    draws = random.Random(0)
    return statistics.fmean(significance.decide(simulate(draws, factors, noise)).gain for _ in range(runs))


def test_simulated_noise_is_rarely_a_gain_and_five_percent_on_one_case_usually_is():
    assert gains([1] * 12, 0.02, 300) <= 0.01
    assert gains([0.95] + [1] * 11, 0.005, 50) >= 0.95


def test_a_win_on_one_case_is_no_gain_when_the_whole_is_worse():
    assert gains([0.8] + [1.03] * 11, 0.002, 10) == 0


def test_a_pairing_that_cannot_be_judged_is_no_gain():
    clear = simulate(random.Random(0), [0.5], 0.001)
    assert significance.decide(clear).gain
    assert significance.decide(clear).ratio == pytest.approx(0.5, rel=0.01)
    for spoiled in (
        Pairing(),
        replace(clear, incumbent_us=clear.incumbent_us[1:]),
        replace(clear, challenger_us=((0.0,), *clear.challenger_us[1:])),
        replace(clear, challenger_us=((math.nan,), *clear.challenger_us[1:])),
        Pairing(clear.cases, clear.challenger_us[:1], clear.incumbent_us[:1]),
    ):
        assert not significance.decide(spoiled).gain


def test_a_cache_outlives_its_command(tmp_path):
    first, second = (folders.WorkDirs(str(tmp_path / "builds")) for _ in range(2))
    source = build(first, 0)
    first.close()
    assert has_cache(second, source)
    second.close()


@pytest.mark.parametrize(("size", "us"), [(0, 0), (160_000, 2), (300_000_000, 100)])
def test_a_gpus_roofline_is_no_less_than_a_launch(size, us):
    device = Device(torch.device("cpu"))
    device.on_gpu, device.bytes_per_second = True, 3e12
    assert device.roofline(Case("any", {}, least_bytes=size)) == pytest.approx(us / 1e6)
