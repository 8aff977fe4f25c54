"""Shows on stderr how far long work has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

# A log gets a line this often, and none from work that is over sooner.
LOG_INTERVAL_S = 10.0


@contextlib.contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes each step's share of `total`. A terminal gets a bar, which leaves no trace."""
    if sys.stderr.isatty():
        # A thread that redrew the bar would disturb timings.
        with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
            identity = bar.add_task(task, total=total)
            yield _Counter(lambda done: bar.update(identity, completed=done, refresh=True), 0.1)
    else:
        yield _Counter(lambda done: print(f"{task}: {done / max(total, 1):.0%}", file=sys.stderr), LOG_INTERVAL_S)


class _Counter:
    def __init__(self, show: Callable[[int], None], interval_s: float) -> None:
        self._show, self._interval_s = show, interval_s
        self._done, self._shown_at = 0, time.monotonic()

    def __call__(self, step: int) -> None:
        self._done += step
        if time.monotonic() - self._shown_at >= self._interval_s:
            self._show(self._done)
            self._shown_at = time.monotonic()
