import os
import subprocess
import sys

SCRIPT = """
import torch, triton, triton.language as tl
from harness.evaluate import layout, rehearsal

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)

def kernel(data):
    assert data.is_cuda and torch.cuda.get_device_capability(data.device) == (9, 0)
    with torch.cuda.device_of(data):
        fill[(1,)](torch.empty(128, device="cuda"))

rehearsal.pretend({"name": "any", "major": 9, "minor": 0})
rehearsal.rehearse(kernel, layout.plan([torch.empty(4, 4)], []).inputs)
"""


def test_every_variant_of_a_triton_kernel_is_compiled_without_a_gpu(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)
    subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, check=True)
    assert len(list(tmp_path.glob("*/fill.cubin"))) == 2
