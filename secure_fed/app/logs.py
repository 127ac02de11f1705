"""Write the command line's log to stderr. A service's log has times, and may be in JSON."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from secure_fed.meter import say

log = logging.getLogger("secure_fed")

_STANDARD = set(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _Stderr(logging.Handler):
    service: LogFormat | None = None

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="seconds")
        level, message = record.levelname.lower(), record.getMessage()
        if self.service is LogFormat.JSON:
            extra = {key: value for key, value in vars(record).items() if key not in _STANDARD}
            line = json.dumps({"time": time, "level": level, "message": message, **extra})
        else:
            line = message if level == "info" else f"{level}: {message}"
            line = f"{time} {line}" if self.service and level != "error" else line
        try:
            say(line)
        except OSError:  # A log that cannot be written must not hide why the party stops.
            self.handleError(record)


_HANDLER = _Stderr()


def configure(service: LogFormat | None = None) -> None:
    """Send the log to stderr. A service also logs its progress; other commands only warn."""
    _HANDLER.service = service
    log.addHandler(_HANDLER)
    log.setLevel(logging.INFO if service else logging.WARNING)
