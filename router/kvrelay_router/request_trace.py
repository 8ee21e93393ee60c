"""The router's spans for one request. None of this runs for a request that is not traced."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from kvrelay_router.errors import RequestError

if TYPE_CHECKING:
    from kvrelay_rpc.tracing import Span


class RequestTrace:
    """Keeps the open spans by name and subject, so that however the request ends, none is left open."""

    def __init__(self, root: Span) -> None:
        self.root = root
        self.error: RequestError | None = None  # a stream's, which is sent rather than raised
        self._open: dict[tuple[str, Hashable], Span] = {}

    def begin(self, name: str, subject: Hashable = None, **attributes: str | int) -> Span:
        """Begins a span, unless it is open already."""
        if (name, subject) not in self._open:
            self._open[name, subject] = self.root.child(name, **attributes)
        return self._open[name, subject]

    def end(self, name: str, subject: Hashable = None, error: str | None = None) -> None:
        if (span := self._open.pop((name, subject), None)) is not None:
            span.end(error)

    def close(self, error: str | None) -> None:
        while self._open:
            self._open.popitem()[1].end()
        self.root.end(error)


@contextlib.contextmanager
def traced(root: Span) -> Iterator[RequestTrace]:
    trace, code = RequestTrace(root), None
    trace.begin("intake")
    try:
        yield trace
    except RequestError as error:
        trace.error = error
        raise
    except Exception:
        code = "internal"
        raise
    finally:
        trace.close(trace.error.code or str(trace.error.status) if trace.error else code)
