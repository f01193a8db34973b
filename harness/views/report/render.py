"""Puts the page together. Text reaches it only escaped, and the browser runs no script but ours."""

import base64
import hashlib
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.resources import files

import jinja2
from markupsafe import Markup

from harness.errors import UsageError
from harness.history import History
from harness.proposing import Idea
from harness.sources import Source
from harness.text import inert
from harness.views import terminal
from harness.views.report.data import page_data
from harness.views.report.failures import group_failures
from harness.views.report.story import tell

_PAGE = files(__package__) / "page"
_SCRIPTS = ("shared.js", "candidate.js", "leaderboard.js", "lineage.js", "plots.js")


def render_report(
    history: History, ranking: str, source: Callable[[str], Source], ideas: Sequence[Idea]
) -> str:
    described = next((each for each in history.rankings() if each.name == ranking), None)
    if described is None:
        raise UsageError(
            "unknown_ranking", f"The archive has no ranking {ranking!r}. `harness status` lists them."
        )
    history = History(
        history.arrivals(0)
    )  # a search may be adding to it, and the page must agree with itself
    records = sorted(history.records(ranking), key=lambda record: (record.time, record.id))
    story = tell(history, ranking, records)
    data = page_data(history, ranking, records, story, source)
    scripts = [
        (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        "".join((_PAGE / name).read_text(encoding="utf-8") for name in _SCRIPTS),
    ]
    return _template().render(
        ranking=described,
        story=story,
        baseline=history.baseline(ranking),
        records=records,
        first_scores={record.idea: record.score_us for record in reversed(records) if record.score_us},
        ideas=ideas,
        failures=group_failures(records),
        diff_count=data["diffCount"],
        lineage_count=len(data["lineage"]),
        # Without a "<", nothing in the data can close its element.
        data=Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
        style=Markup((_PAGE / "style.css").read_text(encoding="utf-8")),
        scripts=[Markup(script) for script in scripts],
        script_hashes=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    environment.filters.update(
        us=terminal.microseconds,
        times=terminal.times,
        duration=terminal.duration,
        count="{:,}".format,
        date=lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC",
    )
    return environment.from_string((_PAGE / "report.html.jinja").read_text(encoding="utf-8"))
