"""Runs candidates, confined, and judges them."""
