"""The command line's log on stderr: plain lines or, for a service, stamped lines or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum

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
            line = "".join(c if c.isprintable() else " " for c in message)
            line = line if level == "info" else f"{level}: {line}"
            line = f"{time} {line}" if self.service and level != "error" else line
        # Looked up each time: a progress bar redirects stderr while it is shown.
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError:  # a log that cannot be written must not hide why the party stops
            self.handleError(record)


_HANDLER = _Stderr()


def configure(service: LogFormat | None = None) -> None:
    _HANDLER.service = service
    log.addHandler(_HANDLER)
    log.setLevel(logging.INFO if service else logging.WARNING)
