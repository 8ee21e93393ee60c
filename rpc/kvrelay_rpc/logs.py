"""A process's log, as text or as a JSON object on each line."""

import json
import logging
import os
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from kvrelay_core.config import LogFormat

_BARE_VALUE = re.compile(r"[\w.:/-]+", re.ASCII)


def configure_logging(role: str, log_format: LogFormat = "text", level: str = "info") -> None:
    """Log to stderr: kvrelay's own packages from `level` up, and libraries from no lower than WARNING.

    A record may have `fields`, a mapping that is printed after its message, less the values that are None.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE" if log_format == "json" else "ERROR")  # it logs by itself
    handler = logging.StreamHandler()
    handler.setLevel(level.upper())
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("kvrelay"))
    handler.setFormatter(_JsonFormatter(role) if log_format == "json" else _TextFormatter(role))
    # The status page shows the fleet's INFO records, whatever is printed.
    logging.basicConfig(level=min(handler.level, logging.INFO), handlers=[handler], force=True)
    logging.captureWarnings(True)


def traceback_without_messages(error: BaseException) -> str:
    """The tracebacks and types of an error and its causes. Their messages may quote a request."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return "\nwhich led to\n".join(
        "".join(traceback.format_tb(link.__traceback__)) + type(link).__qualname__ for link in reversed(chain)
    )


class _TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {role}[%(process)d] %(message)s", "%H:%M:%S")
        self._role = role

    def formatMessage(self, record: logging.LogRecord) -> str:
        # A client may have chosen a value, which must not pass for another field or another line.
        fields = (
            f" {name}={value if _BARE_VALUE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in _fields(record).items()
        )
        return super().formatMessage(record) + "".join(fields)

    def formatException(self, info: Any) -> str:
        # Only routers hold prompts as text. A worker's message, such as a CUDA error, is its diagnosis.
        if self._role == "router" and info[1] is not None:
            return traceback_without_messages(info[1])
        return super().formatException(info)


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
