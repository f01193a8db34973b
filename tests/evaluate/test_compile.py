"""Builds for a GPU on a machine that need not have one, in the real sandbox."""

import shutil
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from harness.agent.tools.references import GUIDES
from harness.core.probes import Probe, Target
from harness.core.sources import Source
from harness.evaluate import layout
from harness.evaluate.protocol import BackendOptions, Job
from harness.evaluate.supervisor.local import LocalBackend
from harness.evaluate.worker.nvidia_tools import summarise_sanitizer, why_no_report

pytest.importorskip("cuda.bindings.nvrtc")

CARD = {"name": "any", "major": 9, "minor": 0, "shared_memory_per_block_optin": 227 << 10}
TARGET = Target(CARD, {"20x32 dense": layout.plan([torch.empty(20, 32, 32)], []).inputs[0]})
HOST = """
import torch
from . import launcher

def custom_kernel(data):
    h, tau = torch.geqrf(data) if data.device.type == "cuda" and data.data_ptr() else (data, data)
    scratch = torch.zeros(4096, device=data.device)
    plain = launcher.load("k.cu", "plain", "Pif", SIZE=64)
    plain(2, 64, scratch.data_ptr(), 1, 2.0, shared=150 << 10, cluster=2)
    launcher.load("k.cu", "spills", "Pi", SIZE=64)(1, 32, scratch.data_ptr(), 3, together=True)
    return h, tau
"""
CUDA = """#include <cuda_fp16.h>
extern "C" __global__ void plain(float *x, int stride, float y) {
  x[threadIdx.x * stride] = __half2float(__float2half(y));
}
extern "C" __global__ void spills(float *x, int at) {
  float kept[SIZE];
  for (int i = 0; i < SIZE; ++i) kept[i * at % SIZE] = x[i];
  x[threadIdx.x] = kept[at];
}
"""
SOURCE = Source({"kernel.py": HOST, "k.cu": CUDA, "launcher.py": (GUIDES / "launcher.py").read_text()})
PROBE = Probe("compile", SOURCE, cases=("20x32 dense",))


@pytest.fixture(scope="module")
def host():
    with closing(LocalBackend(BackendOptions(device="cpu", rules="popcorn"))) as backend:
        yield backend


def test_each_kernel_is_listed_with_its_spills_and_no_device_time_is_used(host):
    findings = host.probe(PROBE, TARGET)
    title, plain, spills = findings.text.splitlines()
    assert (findings.ok, findings.device_seconds, title) == (True, 0, "Built for sm_90:")
    assert plain.endswith("150.0 KiB shared, 64 threads")
    assert "256 B of local memory" in spills


def test_a_kernel_that_another_card_cannot_launch_is_refused_for_that_card(host):
    findings = host.probe(replace(PROBE, architecture="sm_89"), TARGET)
    assert not findings.ok and "TOO LARGE" in findings.text and "99 KiB" in findings.text


def test_the_compilers_error_names_its_line(host):
    source = SOURCE.with_file("k.cu", CUDA.replace("kept[at]", "lost[at]"))
    findings = host.probe(replace(PROBE, source=source), TARGET)
    assert not findings.ok and 'k.cu(8): error: identifier "lost" is undefined' in findings.text


def test_the_warnings_of_ptxas_and_nvrtc_are_shown_also_for_a_cached_build(host):
    serialised = """
__device__ __noinline__ float triple(float x) { return 3 * x; }
extern "C" __global__ void multiplies(float *x, unsigned long long tile) {
  float a = x[0], b = x[1], c = x[2], d = x[3], unused;
  for (int i = 0; i < 2; ++i, a = triple(a))
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
  x[0] = a + b + c + d;
}
"""
    probe = replace(PROBE, source=SOURCE.with_file("k.cu", CUDA + serialised))
    fresh, cached = host.probe(probe, TARGET), host.probe(probe, TARGET)
    first, *_, last = fresh.text.partition("Warnings:\n")[2].splitlines()
    assert "instructions are serialized" in first and "k.cu(13): warning" in last
    assert fresh.ok and cached == fresh


def test_the_warnings_of_ptxas_are_shown_for_triton_too(host):
    text = """
import triton
import triton.language as tl

@triton.jit
def fill(out):
    code: tl.constexpr = "setmaxnreg.dec.sync.aligned.u32 24; mov.b32 $0, 0;"
    tl.store(out, tl.inline_asm_elementwise(code, "=r", [], tl.float32, False, 1))

def custom_kernel(data):
    fill[(1,)](data)
"""
    findings = host.probe(replace(PROBE, source=Source({"kernel.py": text})), TARGET)
    assert findings.ok and "'setmaxnreg' ignored" in findings.text


def test_host_code_may_draw_from_a_generator_on_the_gpu(host):
    drawn = "torch.randn(4096, generator=torch.Generator(data.device).manual_seed(1), "
    source = SOURCE.with_file("kernel.py", HOST.replace("torch.zeros(4096, ", drawn))
    assert host.probe(replace(PROBE, source=source), TARGET).text.startswith("Built for sm_90")


def test_a_backward_sees_the_gpu_too_and_its_kernels_are_built(host):
    text = """
import torch
from . import launcher

class Step(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        assert gradient.is_cuda
        result = torch.empty(gradient.shape, device="cuda")
        launcher.load("k.cu", "plain", "Pif", SIZE=64)(1, 32, result.data_ptr(), 1, 2.0)
        return result

def custom_kernel(data):
    return torch.autograd.grad(Step.apply(data.requires_grad_()).sum(), data)
"""
    findings = host.probe(replace(PROBE, source=SOURCE.with_file("kernel.py", text)), TARGET)
    assert findings.ok and "plain" in findings.text and "stopped" not in findings.text


def test_a_scripts_other_candidate_is_built_before_the_script_starts(host, monkeypatch):
    """The script runs on the CPU here, where NVRTC works too. A build in it would add to the cache."""
    text = """
from cuda.bindings import nvrtc

def custom_kernel(data):
    program = nvrtc.nvrtcCreateProgram(b"__global__ void NAME() {}", b"k.cu", 0, [], [])[1]
    assert not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])[0]
"""
    script = """
from pathlib import Path
from candidate.other import kernel as other

for _ in range(2):
    print(len(list(Path.home().glob(".cache/nvrtc/*"))))
    other.custom_kernel(None)
"""
    forms = defaultdict(lambda: TARGET.forms["20x32 dense"])
    monkeypatch.setattr(host, "_info", replace(host.info(), target=replace(TARGET, forms=forms)))
    source = Source({"kernel.py": text, "other/kernel.py": text.replace("NAME", "another")})
    assert host.probe(Probe("script", source, script=script)).text.split() == ["2", "2"]


@pytest.mark.skipif(not (shutil.which("ninja") and shutil.which("c++")), reason="needs ninja and a compiler")
def test_an_extension_is_named_once_it_is_built(host):
    text = """
from torch.utils.cpp_extension import load_inline

load_inline("shortcut", "int one() { return 1; }", is_python_module=False, no_implicit_headers=True)
custom_kernel = print
"""
    findings = host.probe(replace(PROBE, source=Source({"kernel.py": text})), TARGET)
    assert findings.text.endswith("The extension shortcut was built.")


def test_listings(host):
    sass = replace(PROBE, kernel="plain", tool="sass")
    code = host.probe(sass, TARGET).text.splitlines()[1:]
    (store,) = host.probe(replace(sass, matching="stg"), TARGET).text.splitlines()[1:]
    number, line = store.split(": ")
    assert "STG" in line and code[int(number) - 1] == line
    triton = (
        "import triton\nimport triton.language as tl\n\n@triton.jit\ndef fill(out):\n"
        "    tl.store(out + tl.arange(0, 64), 1.0)\n\ndef custom_kernel(data):\n    fill[(1,)](data)\n"
    )
    assert (
        "tt.store"
        in host.probe(replace(PROBE, source=Source({"kernel.py": triton}), tool="ttgir"), TARGET).text
    )


def test_the_guides_device_functions_compile_for_every_card(host):
    code = (GUIDES / "tensor-cores.md").read_text().split("```cpp")[1].split("```")[0]
    uses = (
        "__shared__ __align__(16) float tile[512]; unsigned a[4], b[2] = {pack_f16(y, y), to_tf32(y)};"
        "float c[4] = {};"
        "copy_16_bytes(tile, x, true); await_copies(); load_tiles(a, tile);"
        "mma_f16(c, a, b); mma_tf32(c, a, b); *x = c[0];"
    )
    text = code + CUDA.replace("x[threadIdx.x * stride]", uses + "x[1]")
    probe = replace(PROBE, source=SOURCE.with_file("k.cu", text), kernel="plain", tool="sass")
    for architecture in ("sm_80", "sm_100"):
        assert "HMMA 2" in host.probe(replace(probe, architecture=architecture), TARGET).text


def test_a_script_on_the_host_runs_even_if_the_kernel_cannot_be_imported_there(host):
    source = Source({"kernel.py": "raise OSError('no driver')\ncustom_kernel = None\n"})
    text = host.probe(Probe("script", source, script="print(6 * 7)", on_host=True)).text
    assert text.startswith("42") and "no driver" in text


def test_the_tools_refusals_are_passed_on():
    assert "administrators" in why_no_report(["==ERROR== ERR_NVGPUCTRPERM - no permission"])
    assert summarise_sanitizer(["Killed"]) == ["compute-sanitizer did not finish:", "Killed"]


@pytest.mark.gpu
def test_with_the_sandbox_on_the_tools_name_source_lines():
    with closing(LocalBackend(BackendOptions(device="cuda"))) as gpu:
        assert "k.cu:7" in gpu.probe(replace(PROBE, kind="profile", kernel="spills")).text
        astray = SOURCE.with_file("kernel.py", HOST.replace("1, 2.0", "1 << 24, 2.0"))
        verdict = gpu.evaluate(Job(astray, PROBE.cases, diagnose=True))
        assert verdict.status == "crash" and "k.cu:3" in verdict.message
