"""Logs for a gateway that is the whole program. One embedded in another leaves logging to that."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from chatspan.core.base.readable import as_text

_DIM = "\x1b[2m"
_YELLOW = "\x1b[33m"
_RED = "\x1b[31m"
_PLAIN = "\x1b[0m"
_COLOURS = {logging.WARNING: _YELLOW, logging.ERROR: _RED, logging.CRITICAL: _RED}


class _Readable(logging.Formatter):
    """Later lines of a record are indented, so that nobody's text can pass for a record of its own."""

    def __init__(self, *, on_terminal: bool) -> None:
        super().__init__()
        self._time_format = "%H:%M:%S" if on_terminal else "%Y-%m-%d %H:%M:%S"
        self._coloured = on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record, self._time_format)} {record.levelname:<7}"
        if self._coloured:
            head = f"{_COLOURS.get(record.levelno, _DIM)}{head}{_PLAIN}"
        source = "" if record.name.startswith("chatspan") else f"{record.name}: "
        return f"{head} " + as_text(source + super().format(record)).replace("\n", "\n    ")


class _Json(logging.Formatter):
    """One object on each line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if exception := record.exc_text or (record.exc_info and self.formatException(record.exc_info)):
            line["exception"] = exception
        return json.dumps(line)


def show_logs(*, verbose: bool = False, as_json: bool = False) -> None:
    """Does nothing if logging has been set up already."""
    if logging.getLogger().handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Readable(on_terminal=sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("chatspan").setLevel(logging.DEBUG if verbose else logging.INFO)
