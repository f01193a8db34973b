"""The report: one HTML page that needs no network."""

from harness.views.report.render import render_report

__all__ = ["render_report"]
