"""What turns a reply's deltas into an endpoint's bytes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.json import encode

from kvrelay_router.api import shapes
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import StreamOptions
from kvrelay_router.outputs.choice import Delta
from kvrelay_router.outputs.pieces import Kind, Piece
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel

_PLAIN_KINDS = (None, Kind.TEXT, Kind.REASONING)
_PLACEHOLDER = "\0"


class Encoder(ABC):
    def __init__(self, reply: Reply, model: ServedModel) -> None:
        self._reply = reply
        self._model = model
        self._created = int(time.time())

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """Server-sent events; possibly none."""

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes: ...

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Any:
        """The unstreamed reply, from each choice's deltas joined."""


class ChunkEncoder(Encoder):
    """For chat and completions, whose chunks have the shape of their whole replies."""

    def __init__(self, reply: Reply, model: ServedModel) -> None:
        super().__init__(reply, model)
        body = reply.job.body
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = bool(options.include_usage)
        self._always_has_usage = bool(options.include_usage and options.continuous_usage_stats)
        has_logprobs = reply.job.prompts[0].request.params.logprobs is not None
        self._is_plain = not (has_logprobs or body.return_token_ids or self._always_has_usage)
        self._around_text: dict[tuple[int, Kind | None], list[bytes]] = {}  # by choice and kind

    def events(self, delta: Delta) -> bytes:
        # Nearly every chunk differs from the one before only in its text, so the rest is encoded once.
        if self._is_plain and not (delta.is_first or delta.finish) and len(delta.pieces) < 2:
            kind, text = delta.pieces[0] if delta.pieces else (None, delta.text)
            if kind in _PLAIN_KINDS:
                around = self._around_text.get((delta.index, kind)) or self._encode_around(delta.index, kind)
                return encode(text).join(around) if text else b""
        usage: shapes.TokenUsage | UnsetType | None = None if self._ends_with_usage else UNSET
        if self._always_has_usage:
            usage = shapes.TokenUsage.of(self._reply.usage())
        return _event(self._chunk([delta], usage))

    def last_events(self) -> bytes:
        usage = shapes.TokenUsage.of(self._reply.usage())
        return (_event(self._chunk([], usage)) if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def error_events(self, error: RequestError) -> bytes:
        """No [DONE] follows, because that would say that the stream is complete."""
        return _event(shapes.ErrorReply.of(error))

    @abstractmethod
    def _chunk(self, deltas: Sequence[Delta], usage: shapes.TokenUsage | UnsetType | None) -> Any: ...

    def _encode_around(self, index: int, kind: Kind | None) -> list[bytes]:
        """A chunk's bytes, split at each place where its text goes."""
        text, pieces = ("", [Piece(kind, _PLACEHOLDER)]) if kind else (_PLACEHOLDER, [])
        sample = Delta(index, [], [], text, pieces, None, False)
        event = _event(self._chunk([sample], None if self._ends_with_usage else UNSET))
        around = self._around_text[index, kind] = event.split(encode(_PLACEHOLDER))
        return around


def _event(data: Any) -> bytes:
    return b"data: " + encode(data) + b"\n\n"
