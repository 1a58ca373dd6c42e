"""The server's log: one line for each event, as text or as JSON. No prompt, answer or key is in it."""

import json
import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any

LOG = logging.getLogger("sharding.serve")
_OTHER_LOGS = ("uvicorn.error", "asyncio", "sharding.runtime.device")
_WAITING_LINES, _FLUSH_SECONDS = 10_000, 0.5
_BARE = re.compile(r"[\w./:@{}+-]+", re.ASCII)


def log(event: str, message: str = "", level: int = logging.INFO, /, **fields: Any) -> None:
    """As text, a line is its `message`, or else its fields."""
    known = {name: value for name, value in fields.items() if value is not None}
    LOG.log(level, "%s", message or event, extra={"event": event, "fields": known, "is_prose": bool(message)})


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields, is_prose = dict(getattr(record, "fields", {})), getattr(record, "is_prose", True)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, event = record.levelname.lower(), getattr(record, "event", "message")
        trace = {}
        if record.exc_info and record.exc_info[0]:  # without the exception's words, which may quote a prompt
            stack = "".join(traceback.format_tb(record.exc_info[2]))
            trace = {"traceback": f"Traceback:\n{stack}{record.exc_info[0].__name__}"}
        if self._as_json:
            said = {"message": record.getMessage()} if is_prose else {}
            return json.dumps({"time": time, "level": level, "event": event, **said, **fields, **trace})
        if not is_prose:
            return " ".join([time, event, *map(_pair, fields.items())])
        words = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in record.getMessage())
        return " ".join([words if level == "info" else f"{level}: {words}", *map(_pair, trace.items())])


def _pair(field: tuple[str, Any]) -> str:
    name, value = field
    return f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"


class _Unblocking(logging.Handler):
    """Writes on a thread of its own. A reader of stderr who stalls costs lines, and holds no request up."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: Queue[str | None] = Queue(_WAITING_LINES)
        self._stream = sys.stderr
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError, ValueError):
                self._stream.write(f"{line}\n")
                self._stream.flush()


@contextmanager
def logging_to_stderr(as_json: bool) -> Iterator[None]:
    handler = _Unblocking()
    handler.setFormatter(_Lines(as_json))
    loggers = [LOG, *map(logging.getLogger, _OTHER_LOGS)]
    before = [logger.handlers for logger in loggers]
    LOG.setLevel(logging.INFO)
    for logger in loggers:
        logger.handlers = [handler]
    try:
        yield
    finally:
        for logger, handlers in zip(loggers, before, strict=True):
            logger.handlers = handlers
        handler.finish()


def finish_log() -> None:
    """Before an exit that skips all cleaning up."""
    for handler in LOG.handlers:
        if isinstance(handler, _Unblocking):
            handler.finish()
