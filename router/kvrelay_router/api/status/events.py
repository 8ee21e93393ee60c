"""The fleet's latest log lines, which tell of each worker that joins, drains or is lost."""

import logging
from collections import deque
from typing import Any

_MAX_EVENTS = 30


class RecentEvents(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._events: deque[dict[str, Any]] = deque(maxlen=_MAX_EVENTS)

    def emit(self, record: logging.LogRecord) -> None:
        event = {"time": record.created, "level": record.levelname.lower(), "message": record.getMessage()}
        self._events.appendleft(event)

    def newest_first(self) -> list[dict[str, Any]]:
        return list(self._events)
