"""Progress on standard error: a bar in a terminal or a notebook, and log lines elsewhere."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator

Show = Callable[[float, str], None]
"""A callback that reports progress. It takes the fraction done and a line of statistics."""

LOG_SECONDS = 15


@contextlib.contextmanager
def progress_bar(title: str, enabled: bool, transient: bool = False) -> Iterator[Show]:
    """Show a progress bar during a `with` block, and yield the callback that updates it.

    Where no bar can be drawn, a line is logged at most every `LOG_SECONDS`, and a last one at the
    end. A `transient` bar vanishes when it is done, and never falls back to log lines.
    """
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    # In a notebook, rich draws its bars through ipywidgets.
    live = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    columns = (
        bars.TextColumn("{task.fields[title]}", markup=False),
        bars.BarColumn(bar_width=16),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.description}", markup=False),
    )
    bar = bars.Progress(*columns, console=console, transient=transient)
    task = bar.add_task("starting", total=1, title=title)
    logged_at, has_logged = time.monotonic(), False

    def show(done: float, figures: str) -> None:
        nonlocal logged_at, has_logged
        bar.update(task, completed=done, description=figures)
        due = time.monotonic() - logged_at > (0 if done >= 1 and has_logged else LOG_SECONDS)
        if enabled and due and not (live or transient):
            console.out(f"{title} {done:4.0%}  {figures}", highlight=False)
            logged_at, has_logged = time.monotonic(), True

    with bar if enabled and live else contextlib.nullcontext():
        yield show
