"""The console, and figures as people read them."""

from rich.console import Console

PIPE_WIDTH = 140


def console(stderr: bool = False) -> Console:
    """Markup and emoji codes are off everywhere, so that a model's text stays text."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, PIPE_WIDTH)
    return made


def microseconds(us: float | None) -> str:
    return "" if us is None else f"{us:,.0f}" if us >= 1000 else f"{us:.1f}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.1f}×" if ratio >= 10 else f"{ratio:.2f}×"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours and minutes else f"{hours} h" if hours else f"{minutes} min"
