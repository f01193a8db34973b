"""Refreshes Shampoo's eigenbases with a promoted QR kernel in place of torch.geqrf.

    harness submit seed_kernels/hopper && harness promote
    python examples/shampoo.py submission.py

Each layer keeps a running second moment of its gradients and a basis that nearly diagonalises it.
One step of orthogonal iteration, Q ← qr(moment · Q), keeps that basis current.
"""

import argparse
import importlib.util
import sys
import time

import torch


def load(path):
    spec = importlib.util.spec_from_file_location("submission", path)
    module = sys.modules["submission"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.custom_kernel


def timed(function, *arguments):
    wait = torch.cuda.synchronize if arguments[0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    result = function(*arguments)
    wait()
    return result, 1e3 * (time.perf_counter() - start)


def iterate(geqrf, moments, steps):
    """The bases, and the milliseconds that the last step took to factor and to form Q."""
    bases = torch.eye(moments.shape[-1], device=moments.device).expand_as(moments)
    for _ in range(steps):
        reflectors, factoring = timed(geqrf, moments @ bases)
        bases, forming = timed(torch.linalg.householder_product, *reflectors)
    return bases, factoring, forming


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernel", help="the file that `harness promote` wrote")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--width", type=int, default=512)
    arguments = parser.parse_args()
    layers, n = arguments.layers, arguments.width
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    directions = torch.randn(layers, n, n) * torch.logspace(0, -1.5, n)
    gradients = directions @ torch.randn(layers, n, 4 * n)
    moments = gradients @ gradients.mT / (4 * n * n)

    estimates = []
    print(f"{'':14}{'QR, ms':>10}{'forming Q, ms':>15}{'off the diagonal':>18}{'max |QᵀQ − I|':>15}")
    for name, geqrf in (("torch.geqrf", torch.geqrf), (arguments.kernel, load(arguments.kernel))):
        bases, factoring, forming = iterate(geqrf, moments, steps=8)
        rotated = bases.mT @ moments @ bases
        estimates.append(rotated.diagonal(dim1=1, dim2=2))
        off_diagonal = (rotated - estimates[-1].diag_embed()).norm() / rotated.norm()
        defect = (bases.mT @ bases - torch.eye(n)).abs().max()
        print(f"{name[-14:]:14}{factoring:10.2f}{forming:15.2f}{off_diagonal:18.5f}{defect:15.1e}")
    difference = (estimates[1] - estimates[0]).abs().max() / estimates[0].max()
    print(f"The eigenvalue estimates differ by at most {difference:.1e} of the largest.")


if __name__ == "__main__":
    main()
