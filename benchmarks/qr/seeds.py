"""The fast seeds of qr_v2, called in this process."""

import argparse
import importlib

from harness.problems import load_problem

# The batch at each n. A composition gives these shapes to other parts than the rest.
TIMED_BATCHES = {case.params["n"]: case.params["batch"] for case in load_problem("qr_v2").benchmarks("cuda")}


def add_kernel_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", choices=("hopper", "searched"), default="hopper")


def kernel_of(name: str):
    return importlib.import_module(f"seed_kernels.{name}.kernel").custom_kernel
