"""Progress on standard error: a bar in a terminal or a notebook, and else lines."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator

Show = Callable[[float, str], None]
"""Takes the share that is done, and the figures."""

LOG_SECONDS = 15


@contextlib.contextmanager
def progress_bar(title: str, enabled: bool, transient: bool = False) -> Iterator[Show]:
    """A `transient` bar vanishes when it is done, and is not replaced by log lines."""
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
    task, logged, logs = bar.add_task("starting", total=1, title=title), time.monotonic(), False

    def show(done: float, figures: str) -> None:
        nonlocal logged, logs
        bar.update(task, completed=done, description=figures)
        due = time.monotonic() - logged > (0 if done >= 1 and logs else LOG_SECONDS)
        if enabled and due and not (live or transient):
            console.out(f"{title} {done:4.0%}  {figures}", highlight=False)
            logged, logs = time.monotonic(), True

    with bar if enabled and live else contextlib.nullcontext():
        yield show
