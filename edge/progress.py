"""Progress reports for long runs. They go to standard error, apart from the results."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")
LOG_INTERVAL_S = 10


def track_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield `items`, showing a progress bar on a terminal, or otherwise a line every LOG_INTERVAL_S."""
    console = Console(stderr=True)
    if console.is_terminal and total > 1:
        with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            yield from bar.track(items, total, description=description)
        return
    last_log_s = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_log_s > LOG_INTERVAL_S:
            print(f"{description}: {done_count} of {total}", file=sys.stderr)
            last_log_s = time.monotonic()
