"""Keeps a fault that repeats with every page or connection from flooding the log."""

import logging
import time

_QUIET_S = 30.0


class ThrottledLog:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._quiet_until_s: dict[str, float] = {}

    def warn(self, topic: str, message: str) -> None:
        """Logs a warning, unless its topic was logged lately. Each topic is remembered, so keep them few."""
        if (now_s := time.monotonic()) >= self._quiet_until_s.get(topic, 0.0):
            self._quiet_until_s[topic] = now_s + _QUIET_S
            self._logger.warning(message)
