"""The log: one line a record, as text or JSON, that callers can neither forge, flood nor stall."""

import contextlib
import logging
import os
import queue
import re
import select
import threading
import time

import msgspec

log = logging.getLogger("edge")

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_MESSAGE_CHARS = 4000
_COLOURS = {"WARNING": "33", "ERROR": "31", "CRITICAL": "31"}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _field_text(value: object) -> str:
    """Quoted if it could pass for more fields than one."""
    text = str(value)
    return msgspec.json.encode(text).decode() if re.search('[\\s="]', text) else text


class _Formatter(logging.Formatter):
    """`extra={"fields": {...}}` adds keys to a JSON record, or `key=value` to a line of text."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._coloured = os.isatty(2) and "NO_COLOR" not in os.environ

    def format(self, record: logging.LogRecord) -> str:
        message = printable(record.getMessage()[:_MAX_MESSAGE_CHARS])
        fields = {
            key: printable(value) if isinstance(value, str) else value
            for key, value in getattr(record, "fields", {}).items()
        }
        trace = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z"
        if self._as_json:
            entry = {"time": when, "level": record.levelname.lower(), "message": message, **fields}
            if trace:
                entry["traceback"] = [printable(line) for line in trace]
            return msgspec.json.encode(entry).decode()
        level = f"{record.levelname:7}"
        if self._coloured and record.levelname in _COLOURS:
            level = f"\x1b[{_COLOURS[record.levelname]}m{level}\x1b[0m"
        details = printable("".join(f" {key}={_field_text(value)}" for key, value in fields.items()))
        return "\n    ".join([f"{when} {level} {message}{details}", *map(printable, trace)])


class _BackgroundWriter(logging.Handler):
    """Writes on a thread, and drops lines while the reader of standard error is stalled."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(10_000)
        self._dropped = 0
        self._surprises = FloodGuard(burst=20, per_second=0.2)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        # A request that finds a bug, or a library's warning, can be repeated at will.
        if record.exc_info or record.name != log.name:
            fields = dict(getattr(record, "fields", {}))
            if not self._surprises.admit(fields):
                return
            record.__dict__["fields"] = fields
        try:
            if self._dropped:
                self._warn(f"{self._dropped} log lines were dropped: nobody read them")
                self._dropped = 0
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self._dropped += 1
        except Exception as error:
            # Whoever logged may be about to answer a request.
            with contextlib.suppress(queue.Full):
                self._warn(f"a line from {record.module}:{record.lineno} could not be logged: {type(error).__name__}")

    def _warn(self, message: str) -> None:
        self._lines.put_nowait(self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message})))

    def flush(self) -> None:
        with contextlib.suppress(queue.Full):
            written = threading.Event()
            self._lines.put_nowait(written)
            written.wait(0.5)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = f"{line}\n".encode()
            with contextlib.suppress(OSError):
                while data:
                    try:
                        data = data[os.write(2, data) :]
                    except BlockingIOError:  # Whoever shares the pipe may have made it non-blocking.
                        select.select([], [2], [])


def start_logging(as_json: bool, level: str) -> None:
    writer = _BackgroundWriter()
    writer.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[writer], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())


class FloodGuard:
    """Lets a burst of similar lines through, then a few a second, and says how many it held back."""

    def __init__(self, burst: int = 50, per_second: float = 2) -> None:
        self._burst = burst
        self._per_second = per_second
        self._credit = float(burst)
        self._checked = time.monotonic()
        self._held_back = 0

    def log(self, level: int, message: str, *arguments: object, **fields: object) -> None:
        if self.admit(fields):
            log.log(level, message, *arguments, extra={"fields": fields})

    def admit(self, fields: dict[str, object]) -> bool:
        """Whether a line may be written now. If so, the count of those held back is added to its fields."""
        now = time.monotonic()
        self._credit = min(self._burst, self._credit + (now - self._checked) * self._per_second)
        self._checked = now
        if self._credit < 1:
            self._held_back += 1
            return False
        self._credit -= 1
        if self._held_back:
            fields["similar_lines_left_out"], self._held_back = self._held_back, 0
        return True
