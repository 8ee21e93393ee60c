"""Tells which tokens spell a response's text, since its logprobs leave out reasoning and calls."""

from collections.abc import Iterator, Sequence

from msgspec import Raw
from msgspec.json import encode

from kvrelay_router.api.protocol import token_name, top_logprobs
from kvrelay_router.api.responses.bodies import Json
from kvrelay_router.outputs.message import EventKind, ParserEvent
from kvrelay_router.outputs.output_processor import Delta, OutputProcessor
from kvrelay_router.reply import Reply
from kvrelay_router.vocabulary import Vocabulary


class TextScorer:
    """Parses the answer again, a token at a time. A delta does not say which token gave which event."""

    def __init__(self, reply: Reply, vocabulary: Vocabulary) -> None:
        self._log = reply.job.requests[0].logs[0]
        self._options = reply.job.text_options[0]
        self._processor = OutputProcessor(0, self._log, self._options)
        self._vocabulary = vocabulary
        self._held: list[int] = []  # the positions of the tokens that the parser has given nothing for
        self._follows_text = False

    def events(self, delta: Delta) -> Iterator[tuple[ParserEvent, Sequence[Raw]]]:
        """The delta's events, each with its tokens' logprobs."""
        for _ in range(len(delta.token_ids) + bool(delta.finish)):
            if (step := self._processor.advance(1)) is None:
                return
            is_end = (
                self._options.stop_token_ids.intersection(step.token_ids) and not self._options.include_stop
            )
            if step.token_ids and not is_end:
                self._held.append(self._processor.num_tokens - 1)
            events = step.all_events()
            text = "".join(event.text for event in events if event.kind is EventKind.TEXT)
            scored = self._take(text, precedes_call=events[-1].kind is not EventKind.TEXT) if text else []
            for event in events:
                self._follows_text = event.kind is EventKind.TEXT
                yield event, scored if self._follows_text else ()
                scored = [] if self._follows_text else scored
            if events and not self._follows_text:
                self._held.clear()

    def _take(self, text: str, *, precedes_call: bool) -> list[Raw]:
        """The logprobs of the held tokens that spell the text. Markup may come before or after them."""
        spellings = [self._bytes(self._log.token_ids[position]) for position in self._held]
        spelled, data = b"".join(spellings), text.encode()
        start = spelled.find(data) if precedes_call or self._follows_text else spelled.rfind(data)
        if start < 0:  # it began in a token that was already taken, or has bytes that are no character
            start, data = 0, spelled
        taken, offset, later = [], 0, []
        for position, spelling in zip(self._held, spellings, strict=True):
            if offset >= start + len(data):
                later.append(position)
            elif offset + len(spelling) > start:
                taken.append(self._scored(position))
            offset += len(spelling)
        self._held = later
        return taken

    def _scored(self, position: int) -> Raw:
        """It is encoded once, here, since every later event about its item repeats it."""
        entry = self._log.logprobs[position]
        assert entry is not None
        top = [self._token(*alternative) for alternative in top_logprobs(entry)]
        return Raw(encode(self._token(self._log.token_ids[position], entry.logprob) | {"top_logprobs": top}))

    def _token(self, token_id: int, logprob: float) -> Json:
        name = token_name(token_id, self._vocabulary)
        return {"token": name, "logprob": logprob, "bytes": list(self._bytes(token_id))}

    def _bytes(self, token_id: int) -> bytes:
        spelling = self._vocabulary.spellings()[token_id]
        return spelling if isinstance(spelling, bytes) else spelling.encode()
