"""Kernel Harness: an auto-research harness for GPU kernels."""

__version__ = "0.1.0"
