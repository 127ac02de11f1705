"""How far long work has come, on stderr. It needs no library, so the light `audit` has it too."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from secure_fed.app.logs import log

Advance = Callable[[int], None]

_QUIET_SECONDS = 2.0  # quick work shows nothing
_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_FILE = 0.2, 15.0


def duration(seconds: float) -> str:
    """Such as `3 min 20 s`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def meter(title: str, things: str, total: Callable[[], int | None]) -> Iterator[Advance]:
    """Gives a function to call with each number of things done.

    `total` is asked once, and only if the work is long. It may be a guess, or None.
    """
    is_service = log.isEnabledFor(logging.INFO)
    is_terminal, started, done = sys.stderr.isatty() and not is_service, time.monotonic(), 0
    due, totals = started + _QUIET_SECONDS, list[int | None]()

    def advance(count: int) -> None:
        nonlocal done, due, started
        done, now = done + count, time.monotonic()
        if now < due or not done:
            return
        taken = now - started
        if not totals:
            totals.append(total())
            started += time.monotonic() - now
        line = f"{title}: {done:,} {things}"
        if (whole := totals[0]) and whole >= done:
            line += f", {done / whole:.0%}; {duration(taken * (whole - done) / done)} left"
        if is_service:
            log.info("%s", line, extra={"event": "progress"})
        else:  # the cursor goes back, so a warning that comes meanwhile takes the line's place
            sys.stderr.write(f"\x1b[K{line}\r" if is_terminal else f"{line}\n")
            sys.stderr.flush()
        due = time.monotonic() + (_SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_FILE)

    try:
        yield advance
    finally:
        if totals and is_terminal:
            sys.stderr.write("\x1b[K")
