"""OpenAI's Responses API. A reply is a list of items, each of which is added, grows and is done."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from msgspec.json import encode

from kvrelay_router.api.delivery import generate
from kvrelay_router.api.protocol import Encoder
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.errors import RequestError
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.bodies import ChatBody
from kvrelay_router.inputs.decoding import decode_body
from kvrelay_router.inputs.responses import ResponsesBody, as_chat
from kvrelay_router.outputs.message import EventKind, MessageBuilder, ParserEvent, is_whole_call
from kvrelay_router.outputs.output_processor import Delta
from kvrelay_router.reply import Reply
from kvrelay_router.served_model import ServedModel

Json = dict[str, Any]


_ID_PREFIXES = {EventKind.TEXT: "msg", EventKind.REASONING: "rs", EventKind.ARGUMENTS: "fc"}


_TEXT_EVENTS = {
    EventKind.TEXT: "response.output_text",
    EventKind.REASONING: "response.reasoning_text",
    EventKind.ARGUMENTS: "response.function_call_arguments",
}


async def respond(request: web.Request, gateway: Gateway) -> web.StreamResponse:
    """Answer in the shape of OpenAI's Responses API. Nothing is stored."""
    body: ResponsesBody

    def read(raw: bytes) -> ChatBody:
        nonlocal body
        body = decode_body(raw, ResponsesBody)
        return as_chat(body)

    return await generate(
        request, gateway, "resp_", read, lambda reply, model: ResponseEncoder(reply, model, body)
    )


ROUTES = (HttpRoute("POST", "/v1/responses", respond, ResponsesBody, Json),)


@dataclass(slots=True)
class _Item:
    kind: EventKind
    id: str
    call: Json  # a function call's id and name
    parts: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def content(self) -> Json:
        if self.kind is EventKind.REASONING:
            return {"type": "reasoning_text", "text": "".join(self.parts)}
        return {"type": "output_text", "text": "".join(self.parts), "annotations": [], "logprobs": []}

    def as_json(self) -> Json:
        common = {"id": self.id, "status": self.status}
        if self.kind is EventKind.ARGUMENTS:
            return {"type": "function_call", **common, **self.call, "arguments": "".join(self.parts)}
        content = [self.content()] if self.parts or self.status != "in_progress" else []
        if self.kind is EventKind.REASONING:
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class ResponseEncoder(Encoder):
    def __init__(self, reply: Reply, model: ServedModel, body: ResponsesBody) -> None:
        super().__init__(reply, model)
        self._body = body
        self._message = MessageBuilder(reply.job.id, 0)
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._unsent: list[Json] = []
        self._emit("response.created", response=self._response())
        self._emit("response.in_progress", response=self._response())

    def events(self, delta: Delta) -> bytes:
        self._apply(delta)
        return self._flush()

    def last_events(self) -> bytes:
        self._emit(f"response.{self._status}", response=self._response())
        return self._flush()

    def error_events(self, error: RequestError) -> bytes:
        self._status = "failed"
        failure = {"code": "server_error", "message": error.message}
        self._emit("response.failed", response=self._response() | {"error": failure})
        return self._flush()

    def whole(self, choices: Sequence[Delta]) -> Json:
        self._apply(choices[0])
        return self._response()

    def _apply(self, delta: Delta) -> None:
        for event in delta.all_events():
            kind = EventKind.ARGUMENTS if event.kind is EventKind.CALL else event.kind
            if event.kind is EventKind.CALL or not self._items or self._items[-1].kind is not kind:
                self._close_item("completed")
                self._open_item(kind, event)
            if event.kind is not EventKind.CALL:
                self._items[-1].parts.append(event.text)
                self._emit_text("delta", delta=event.text)
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            if not self._items:
                self._open_item(EventKind.TEXT, ParserEvent(EventKind.TEXT, ""))
            self._close_item(self._status)

    def _open_item(self, kind: EventKind, event: ParserEvent) -> None:
        calls = self._message.gather([event]).calls
        call = {"call_id": calls[0].id, "name": calls[0].name} if calls else {}
        item_id = f"{_ID_PREFIXES[kind]}_{self._reply.job.id.removeprefix('resp_')}_{len(self._items)}"
        self._items.append(item := _Item(kind, item_id, call))
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=item.as_json())
        if kind is not EventKind.ARGUMENTS:
            self._emit("response.content_part.added", **self._place(), part=item.content())

    def _close_item(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        if item.kind is EventKind.ARGUMENTS:
            item.status = "completed" if is_whole_call("".join(item.parts)) else "incomplete"
            self._emit_text("done", name=item.call["name"], arguments="".join(item.parts))
        else:
            self._emit_text("done", text="".join(item.parts))
            self._emit("response.content_part.done", **self._place(), part=item.content())
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item.as_json())

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": len(self._items) - 1}
        return place if item.kind is EventKind.ARGUMENTS else place | {"content_index": 0}

    def _emit_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1].kind
        extra: Json = {"logprobs": []} if kind is EventKind.TEXT else {}
        self._emit(f"{_TEXT_EVENTS[kind]}.{stage}", **self._place(), **fields, **extra)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._body.stream:
            self._unsent.append({"type": name, "sequence_number": next(self._numbers), **fields})

    def _flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events)

    def _response(self) -> Json:
        body, params = self._body, self._reply.job.requests[0].params
        return {
            "id": self._reply.job.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model.name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.as_json() for item in self._items],
            "usage": None if self._status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": None,
            "store": False,
            "temperature": params.temperature,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    def _usage(self) -> Json:
        usage = self._reply.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
