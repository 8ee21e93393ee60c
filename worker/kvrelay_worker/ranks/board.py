"""Where ranks leave notes for each other while they start."""

import threading
from collections.abc import Callable

from kvrelay_core.errors import StartupError


class SharedBoard:
    """Each rank has a copy of all of it. Any thread may call it."""

    def __init__(self, share: Callable[[str, bytes], None]) -> None:
        self._share = share
        self._posts: dict[str, bytes] = {}
        self._refusal: str | None = None
        self._changed = threading.Condition()

    def __contains__(self, key: str) -> bool:
        return key in self._posts

    def post(self, key: str, value: bytes) -> None:
        self.note(key, value)
        self._share(key, value)

    def note(self, key: str, value: bytes) -> None:
        """Another rank has posted this."""
        with self._changed:
            self._posts[key] = value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._posts or self._refusal is not None)
            if self._refusal is not None:
                raise StartupError(self._refusal)
            return self._posts[key]

    def raise_if_refused(self, timeout_s: float) -> None:
        with self._changed:
            if reason := self._changed.wait_for(lambda: self._refusal, timeout_s):
                raise StartupError(reason)

    def refuse(self, reason: str) -> None:
        with self._changed:
            self._refusal = reason
            self._changed.notify_all()
