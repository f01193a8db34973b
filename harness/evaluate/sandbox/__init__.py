"""Runs a Python callable in a confined fork of this process."""

from harness.evaluate.sandbox.policy import Limits, Policy

__all__ = ["Limits", "Policy"]
