"""Files in KernelBench's format, and their check without the evaluator's processes."""

import importlib.util
import textwrap
from types import ModuleType

from harness.core.bundle import bundle
from harness.core.sources import Source
from tests.support.in_process import Judged

HEAD = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def model(name, layers, forward):
    """The text of a class whose forward takes `x`."""
    layers, forward = (textwrap.indent(textwrap.dedent(text).strip(), " " * 8) for text in (layers, forward))
    return (
        f"{HEAD}\n\nclass {name}(nn.Module):\n    def __init__(self, width):\n        super().__init__()\n"
        f"{layers}\n\n    def forward(self, x):\n{forward}\n"
    )


def problem(folder, layers, forward, inputs="[torch.rand(rows, 16)]", more=""):
    path = folder / "7_Block.py"
    path.write_text(
        f"{model('Model', layers, forward)}\n\nrows = 16\n{more}\n\n"
        f"def get_inputs():\n    return {inputs}\n\n\ndef get_init_inputs():\n    return [16]\n"
    )
    return path


def solution(layers, forward):
    return model("ModelNew", layers, forward)


def imported(path, name="promoted"):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class JudgedFile(Judged):
    def fault_of(self, text):
        candidate = ModuleType("candidate")
        exec(text, vars(candidate))
        kernel = self.oracle.code.module.BENCH.kernel_of(candidate)
        return self.fault(lambda *data: kernel(data))


def promote(path, kernel):
    judged = JudgedFile(path)
    entry = judged.problem.entry(judged.assurance.forms)
    target = path.with_name("submission.py")
    target.write_text(bundle(Source({"kernel.py": kernel}), (), judged.problem.support_files(), entry))
    return target
