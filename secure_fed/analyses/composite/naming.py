"""Put an analysis's name on the warnings that its method logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from secure_fed.plan.members import Member

_speaker: ContextVar[tuple[Member, bool] | None] = ContextVar("analysis", default=None)


def _name_it(record: logging.LogRecord) -> bool:
    member, is_quiet = _speaker.get() or (None, False)
    if member:
        record.msg, record.args = "%s", (member.about(record.getMessage()),)
    return not is_quiet


logging.getLogger("secure_fed").addFilter(_name_it)


@contextmanager
def speaking_for(member: Member, *, quietly: bool = False) -> Iterator[None]:
    """Within this block, begin each line of the log with the analysis's name, or drop the line."""
    token = _speaker.set((member, quietly))
    try:
        yield
    finally:
        _speaker.reset(token)
