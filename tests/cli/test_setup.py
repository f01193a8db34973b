"""What a first night meets before its first kernel: the machine, the flags and the folders."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from harness.agent.tools import references
from harness.cli import app
from harness.config import Settings, load_settings
from harness.core.records import Environment, Pairing, Ranking, Verdict
from harness.errors import UsageError
from harness.evaluate.backends.modal import ModalFleet
from harness.evaluate.judge import device
from harness.evaluate.protocol import BackendInfo
from harness.lab import doctor
from harness.local_state import LocalState
from harness.workspace import Workspace
from tests.support.cli import CHEAP_PROBLEM, ROOT, finish, harness_json, start
from tests.support.scripted_model import BAD_KEY, ScriptedModel, call, say
from tests.support.simulated_lab import add, kernel, simulated_lab

OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 9000; return 0; }
"""


@pytest.mark.skipif(
    not (torch.version.cuda and shutil.which("gcc")), reason="needs gcc and a torch with CUDA"
)
def test_a_driver_that_is_too_old_is_refused_with_torchs_reason(tmp_path):
    """The real torch meets a stand-in for the driver's library."""
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    old = {"LD_LIBRARY_PATH": str(tmp_path)}
    error = harness_json(tmp_path, "search", "--problem", CHEAP_PROBLEM, status=2, env=old)["error"]
    assert error["code"] == "no_gpu"
    assert all(words in error["message"] for words in ("too old", "Update the driver", "--device cpu"))


def test_a_torch_without_cuda_is_refused_only_where_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(device, "_has_a_gpu", lambda: False)
    assert device.choose_devices("auto") == [torch.device("cpu")]
    monkeypatch.setattr(device, "_has_a_gpu", lambda: True)
    assert device.choose_devices("cpu") == [torch.device("cpu")]
    with pytest.raises(UsageError, match="built without CUDA"):
        device.choose_devices("auto")


@pytest.mark.parametrize(
    ("name", "visible", "expected"),
    [
        ("NVIDIA H200", "3", "GPU-ab"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "0", "MIG-ab"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG-GPU-cd/1/0", "MIG-GPU-cd/1/0"),
    ],
)
def test_a_mig_instance_has_its_own_kind_of_name(monkeypatch, name, visible, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, uuid="ab"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device.identity(torch.device("cuda", 0)) == expected


@pytest.mark.parametrize(("gpu", "asked"), [("h100/2", "H100!"), ("A100", "A100-40GB"), ("B200+", "B200+")])
def test_modal_is_asked_for_the_very_card(monkeypatch, gpu, asked):
    monkeypatch.setitem(sys.modules, "modal", SimpleNamespace())
    assert ModalFleet(f"modal://{gpu}", "auto")._gpu == asked


def test_doctor_names_a_missing_header_and_ninja(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    checks = {check.name: check for check in doctor._compilers()}
    assert not checks["Python.h"].ok and "-dev" in checks["Python.h"].detail
    assert not checks["ninja"].ok and "pip install ninja" in checks["ninja"].detail
    (tmp_path / "Python.h").touch()
    (tmp_path / "ninja").touch(0o755)
    assert {"Python.h", "ninja"} <= {check.name for check in doctor._compilers() if check.ok}


@pytest.mark.parametrize(("queued", "ok"), [(False, False), (True, True)])
def test_doctor_fails_on_a_gpu_with_room_for_one_worker_only(tmp_path, monkeypatch, queued, ok):
    """A scripted GPU."""
    info = BackendInfo(Ranking("qr_v2", "", "strict", "", "GPU", "cuda"), Environment(), 1, queued=queued)
    backend = Mock(info=lambda: info, evaluate=lambda job: Verdict("partial"))
    backend.compare.return_value = Pairing(failure=Verdict("inconclusive", "CUDA out of memory."))
    monkeypatch.setattr(doctor, "open_backend", lambda *_: backend)
    check = doctor._device(Workspace(tmp_path), Settings(), print)
    assert check.ok == ok
    assert ok or "640x512 dense is inconclusive: CUDA out of memory." in check.detail


def test_doctor_fails_on_a_damaged_archive(tmp_path):
    with simulated_lab(tmp_path) as lab:
        add(lab, kernel())
    assert next(doctor._storage(lab.workspace)).ok
    damaged = min((lab.archive.path / ".git" / "objects").glob("??/*"))
    damaged.unlink()
    damaged.write_bytes(b"x")
    check = next(doctor._storage(lab.workspace))
    assert not check.ok and check.required and damaged.name in check.detail


@pytest.mark.parametrize(
    ("reply", "ok", "required"),
    [(call("ready", word="yes"), True, True), (say("Hello."), False, False), (BAD_KEY, False, True)],
)
def test_doctor_calls_a_model_only_when_asked(tmp_path, reply, ok, required):
    with ScriptedModel(lambda request: reply) as model:
        settings = Settings(base_url=model.url, model=["scripted"])
        assert all(check.ok for check in doctor._models(Workspace(tmp_path), settings, False))
        assert model.count == 0
        last = list(doctor._models(Workspace(tmp_path), settings, True))[-1]
    assert (last.name, last.ok, last.required, model.count) == ("call scripted", ok, required, 1)


def test_flags_and_settings_take_units_any_case_and_a_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    seen = []
    monkeypatch.setattr(
        "harness.cli.searching._search",
        lambda ctx, *_: seen.append(load_settings(ctx.obj, ctx.meta["flags"])),
    )
    given = {"hours": "90m", "budget_usd": "$50", "max_tokens": "10M", "device": "CUDA", "seed_kernel": "~/k"}
    app(
        ["search", *(f"--{key.replace('_', '-')}={text}" for key, text in given.items())],
        standalone_mode=False,
    )
    (tmp_path / "harness.toml").write_text("".join(f'{key} = "{text}"\n' for key, text in given.items()))
    expected = Settings(hours=1.5, budget_usd=50, max_tokens=10**7, device="cuda", seed_kernel=["/home/me/k"])
    assert seen == [expected] == [load_settings(Workspace(tmp_path))]


def without_privileges():
    """Root may write anywhere, until it gives that up."""
    drop_from_bounding_set, override_permissions = 24, 1
    if os.getuid() == 0:
        assert ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0) == 0


def test_status_works_in_a_read_only_workspace(tmp_path):
    def read_only(*arguments, status=0):
        subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
        try:
            process = start(tmp_path, *arguments, "--json", preexec_fn=without_privileges)
            return json.loads(finish(process, status).stdout)
        finally:
            subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)

    with simulated_lab(tmp_path) as lab, LocalState(lab.workspace).sole_search():
        add(lab, kernel())
        assert read_only("status")["running"]
    assert not read_only("status")["running"]
    assert "error" in read_only("steer", "This cannot be written.", status=1)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_while_the_commands_load_gets_one_line(tmp_path, name):
    program = f"""
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = lambda: os.kill(os.getpid(), signal.{name})
sys.addaudithook(lambda what, about: what == "import" and about[0] == "typer" and interrupt())
runpy.run_module("harness", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "-C", tmp_path, "status", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "error: Interrupted.\n")
    assert json.loads(done.stdout)["error"]["code"] == "interrupted"


def test_references_that_no_model_sees_are_named(tmp_path, monkeypatch):
    (folder := tmp_path / "references").mkdir()
    for number in range(2001):
        (folder / f"{number:04}.md").write_text("A note.")
    found = references.References(folder)
    assert (found["references/2000.md"], found.notices()) == ("A note.", [])

    monkeypatch.setattr(references, "MAX_FILES", 1999)
    (folder / "0.pdf").write_bytes(b"%PDF\xff\x00")
    (folder / "elsewhere").symlink_to(tmp_path)
    (check,) = doctor._references(Workspace(tmp_path))
    assert not check.ok and not check.required
    assert all(name in check.detail for name in ("1998.md and 2 more", "0.pdf", "elsewhere"))
