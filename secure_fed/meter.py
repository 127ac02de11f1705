"""Show the progress of long work on stderr.

A terminal gets one status line, which is redrawn in place. A file gets a line now and then, and a
service gets log records. This needs no library, so the light distribution has it too.
"""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from secure_fed.text import duration, printable

Advance = Callable[[int], None]

REDRAW_SECONDS = 0.2
_QUIET_SECONDS = 2.0  # Work that ends sooner than this shows nothing.
_SECONDS_IN_A_FILE = 15.0
_ERASE = "\x1b[K"

log = logging.getLogger("secure_fed")
_is_wanted = ContextVar("is_wanted", default=True)


def has_status_line() -> bool:
    """Whether stderr is a terminal, and not the log of a service."""
    return sys.stderr.isatty() and not log.isEnabledFor(logging.INFO)


def show_status(text: str) -> None:
    """Redraw the status line, if there is one. An empty text erases it."""
    if has_status_line():
        shown = printable(text)[: shutil.get_terminal_size().columns - 1]
        print(_ERASE + shown, end="\r", file=sys.stderr, flush=True)


def say(line: str) -> None:
    """Write a line that stays on stderr, in place of any status line."""
    sys.stderr.write(f"{_ERASE if has_status_line() else ''}{printable(line)}\n")
    sys.stderr.flush()


@contextmanager
def showing_meters(is_wanted: bool) -> Iterator[None]:
    """While it lasts, a `meter` in this thread shows nothing unless `is_wanted`."""
    token = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


@contextmanager
def meter(title: str, things: str, total: Callable[[], int | None]) -> Iterator[Advance]:
    """Yield a function that the work calls with each number of `things` that it has done.

    `total` is called once, and only if the work is long. It may return a guess, or None.
    """
    started, done = time.monotonic(), 0
    due, totals = started + _QUIET_SECONDS, list[int | None]()

    def advance(count: int) -> None:
        nonlocal done, due, started
        done, now = done + count, time.monotonic()
        if now < due or not done or not _is_wanted.get():
            return
        taken = now - started
        if not totals:
            totals.append(total())
            started += time.monotonic() - now
        line = f"{title}: {done:,} {things}"
        if (whole := totals[0]) and whole >= done:
            line += f", {done / whole:.0%}; {duration(taken * (whole - done) / done)} left"
        if log.isEnabledFor(logging.INFO):
            log.info("%s", line, extra={"event": "progress"})
        else:
            (show_status if has_status_line() else say)(line)
        due = time.monotonic() + (REDRAW_SECONDS if has_status_line() else _SECONDS_IN_A_FILE)

    try:
        yield advance
    finally:
        if totals:
            show_status("")
